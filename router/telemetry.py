"""What Envoy tells of each request: a record for its sidecar, and spans for a collector. As Envoy's JSON."""

from typing import Any

Config = dict[str, Any]
RECORDS, COLLECTOR = "records", "trace collector"  # clusters
_BUFFER_BYTES = 64 * 2**20  # of records, some 150,000, which wait in Envoy while its sidecar is down
_RECORD = {
    "id": "%REQ(x-request-id):200%",
    "key": "%REQ(x-dynamo-request-id)%",
    "client": "%REQ(x-trimtab-client)%",
    "path": "%REQ(:path):40%",
    "header_model": "%REQ(x-model):200%",
    "body_model": "%DYNAMIC_METADATA(trimtab:model)%",
    "cluster": "%UPSTREAM_CLUSTER_RAW%",
    "body_bytes": "%BYTES_RECEIVED%",
    "status": "%RESPONSE_CODE%",
    "flags": "%RESPONSE_FLAGS%",
    "began_ms": "%START_TIME(%s%3f)%",
    "sent_ms": "%REQUEST_TX_DURATION%",
    "total_ms": "%DURATION%",
    "meter": "%DYNAMIC_METADATA(meter)%",
}


def access_log() -> Config:
    """In Fluentd's protocol, since that is the one network logger that keeps its entries while it reconnects."""
    settings = {
        "@type": "type.googleapis.com/envoy.extensions.access_loggers.fluentd.v3.FluentdAccessLogConfig",
        "cluster": RECORDS,
        "tag": "gateway",
        "stat_prefix": RECORDS,
        "buffer_flush_interval": "0.02s",  # a request counts as open until the sidecar has its entry
        "buffer_size_bytes": _BUFFER_BYTES,
        "retry_options": {"backoff_options": {"base_interval": "0.2s", "max_interval": "1s"}},
        "record": _RECORD,
    }
    posts = {"header_filter": {"header": {"name": ":method", "string_match": {"exact": "POST"}}}}
    return {"name": RECORDS, "filter": posts, "typed_config": settings}


def tracing() -> Config:
    settings = {
        "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
        "grpc_service": {"envoy_grpc": {"cluster_name": COLLECTOR, "authority": "collector"}},
        "service_name": "gateway",
    }
    return {"provider": {"name": "envoy.tracers.opentelemetry", "typed_config": settings}}
