"""The spec's `tracing` section."""

from urllib.parse import urlsplit

from pydantic import field_validator

from orchestrator.spec.section import Section
from orchestrator.worker.addresses import http_url

_OTLP_GRPC_PORT, _OTLP_HTTP_PORT = 4317, 4318


class Tracing(Section):
    endpoint: str
    """An OpenTelemetry collector's OTLP/gRPC address, such as `http://collector:4317`. No TLS."""

    @field_validator("endpoint")
    @classmethod
    def _plain_grpc(cls, endpoint: str) -> str:
        url = urlsplit(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
        if url.scheme not in ("http", "grpc") or not url.hostname or url.path.strip("/") or url.username:
            raise ValueError("write it as http://HOST:4317; for TLS or credentials, put a collector in between")
        if url.port == _OTLP_HTTP_PORT:
            raise ValueError(f"that is OTLP's port for HTTP; spans are sent over gRPC, usually to {_OTLP_GRPC_PORT}")
        return http_url(url.hostname, url.port or _OTLP_GRPC_PORT)
