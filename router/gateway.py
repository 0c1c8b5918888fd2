"""Envoy's listener and clusters, and the bootstrap that makes it ask for them. All as Envoy's JSON."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from router import telemetry

Config = dict[str, Any]
METADATA, ROUTES = "trimtab", "routes"
AUTH, LIMIT, BUFFER, PARSE = "api_key_auth", "local_ratelimit", "buffer", "json_to_metadata"
HOLD, CLIENTS, FIELDS = "ext_authz", "clients", "request_fields"
CLIENT_HEADER = "x-trimtab-client"
# Each client has a bucket of this size, and its limit sets what a request takes from it. Buckets that were sized by
# the limits would be made anew, and full, at any change.
BUCKET = 1_000_000_000
MAX_WAKE_S = 600
# At each change of the routes, `misc` would warn for every key that its filter is work in progress.
ENVOY_FLAGS = ("--disable-hot-restart", "--concurrency", "2", "--component-log-level", "misc:error")
_MAX_HELD = 10_000
_UNLIMITED = {
    "thresholds": [dict.fromkeys(("max_connections", "max_pending_requests", "max_requests", "max_retries"), 1_000_000)]
}
_MAX_BUCKETS = 20_000
_MAX_CONNECTIONS, _MAX_HEAP_BYTES = 50_000, 1536 * 2**20
_SHED_POINTS = ("http1_server_abort_dispatch", "http2_server_go_away_and_close_on_dispatch")
_HEADERS_S, _BODY_S = 30, 300
_FILTER_TYPES = "type.googleapis.com/envoy.extensions.filters"
_ADS = {"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": "0s"}
_HTTP_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
_ALWAYS = {"default_value": {"numerator": 100}}
_MANAGER = f"{_FILTER_TYPES}.network.http_connection_manager.v3.HttpConnectionManager"


class Identity(NamedTuple):
    """The paths of what one end of mutual TLS needs."""

    authority: str
    certificate: str
    key: str


class SidecarSockets(NamedTuple):
    """Where the gateway's sidecar listens. A name that begins with @ is open to the whole network namespace."""

    questions: str
    log: str

    @classmethod
    def beginning_with(cls, prefix: str) -> "SidecarSockets":
        return cls(f"{prefix}questions.sock", f"{prefix}log.sock")


def filter_config(name: str, message: str, **fields: Any) -> Config:
    return {"@type": f"{_FILTER_TYPES}.http.{name}.v3.{message}", **fields}


def socket_address(host: str, port: int) -> Config:
    return {"socket_address": {"address": host, "port_value": port}}


def _tls(identity: Identity, peer: str) -> Config:
    names = [{"san_type": "DNS", "matcher": {"exact": peer}}]
    own = {"certificate_chain": {"filename": identity.certificate}, "private_key": {"filename": identity.key}}
    context = {
        "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
        "tls_certificates": [own],
        "validation_context": {"trusted_ca": {"filename": identity.authority}, "match_typed_subject_alt_names": names},
    }
    kind = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
    return {"name": "tls", "typed_config": {"@type": kind, "common_tls_context": context}}


def _controller(token: str | None) -> Config:
    credentials = {"initial_metadata": [{"key": "authorization", "value": f"Bearer {token}"}]} if token else {}
    return {"envoy_grpc": {"cluster_name": "controller"}, **credentials}


def bootstrap(
    controller: Config,
    token: str | None,
    admin_port: int | None,
    sidecar: SidecarSockets | None = None,
    identity: Identity | None = None,
) -> Config:
    """Envoy's admin API shows the keys, so it is on loopback, and only where loopback is Envoy's alone."""
    service = _controller(token)
    service["envoy_grpc"]["retry_policy"] = {"retry_back_off": {"base_interval": "0.2s", "max_interval": "2s"}}
    held = {"thresholds": [dict.fromkeys(("max_pending_requests", "max_requests"), _MAX_HELD)]}
    clusters = [_grpc_cluster("controller", controller) | {"circuit_breakers": held}]
    if identity:
        # Where DNS leaves a question for IPv6 unanswered, Envoy would start a minute late.
        tls = _tls(identity, controller["socket_address"]["address"])
        clusters[0] |= {"transport_socket": tls, "dns_lookup_family": "V4_ONLY"}
    if sidecar:
        clusters.append(_one_host(telemetry.RECORDS, {"pipe": {"path": sidecar.log}}))
        clusters.append(_one_host("sidecar", {"pipe": {"path": sidecar.questions}}) | {"circuit_breakers": _UNLIMITED})
    return {
        "node": {"id": "gateway", "cluster": "trimtab"},
        "dynamic_resources": {
            "ads_config": {"api_type": "GRPC", "grpc_services": [service]},
            "cds_config": _ADS,
            "lds_config": _ADS,
        },
        "static_resources": {"clusters": clusters},
        "overload_manager": _overload_manager(),
        **({"admin": {"address": socket_address("127.0.0.1", admin_port)}} if admin_port else {}),
    }


def with_metrics(config: Config, metrics_port: int) -> Config:
    """Offers two harmless pages of a bootstrap's admin API to the network."""
    pages = {"/metrics": "/stats/prometheus", "/live": "/ready"}
    entries = [
        {"match": {"path": path}, "route": {"cluster": "admin", "prefix_rewrite": page}} for path, page in pages.items()
    ]
    manager = {
        "@type": _MANAGER,
        "stat_prefix": "metrics",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": entries}]},
        "http_filters": [{"name": "router", "typed_config": filter_config("router", "Router")}],
    }
    # A gateway that sheds load is alive.
    metrics = _listener("metrics", "0.0.0.0", metrics_port, manager) | {"bypass_overload_manager": True}
    clusters = [*config["static_resources"]["clusters"], _one_host("admin", config["admin"]["address"])]
    return config | {"static_resources": {"clusters": clusters, "listeners": [metrics]}}


def _overload_manager() -> Config:
    def monitor(name: str, message: str, **fields: int) -> Config:
        kind = f"type.googleapis.com/envoy.extensions.resource_monitors.{message}"
        return {"name": f"envoy.resource_monitors.{name}", "typed_config": {"@type": kind, **fields}}

    heap = monitor("fixed_heap", "fixed_heap.v3.FixedHeapConfig", max_heap_size_bytes=_MAX_HEAP_BYTES)
    connections = monitor(
        "global_downstream_max_connections",
        "downstream_connections.v3.DownstreamConnectionsConfig",
        max_active_downstream_connections=_MAX_CONNECTIONS,
    )

    def at(share: float, name: str) -> Config:
        return {"name": f"envoy.{name}", "triggers": [{"name": heap["name"], "threshold": {"value": share}}]}

    return {
        "refresh_interval": "0.05s",
        "resource_monitors": [heap, connections],
        "actions": [at(0.7, "overload_actions.shrink_heap"), at(0.8, "overload_actions.stop_accepting_requests")],
        # These end uploads that have begun, too.
        "loadshed_points": [at(0.95, f"load_shed_points.{point}") for point in _SHED_POINTS],
    }


def listener(
    host: str, port: int, token: str | None = None, *, keeps_records: bool = False, traces: bool = False
) -> Config:
    """A change to it would cut streams, so all that can change is in the routes."""
    rules = {
        "rules": [{"selectors": [{"key": "model"}], "on_present": {"metadata_namespace": METADATA, "key": "model"}}],
        "allow_empty_content_type": True,
        "allow_content_types_regex": {"regex": ".*"},
    }
    filters = {
        "headers": _lua("headers"),
        AUTH: filter_config(AUTH, "ApiKeyAuth"),
        BUFFER: filter_config(BUFFER, "Buffer", max_request_bytes=1),
        PARSE: filter_config(PARSE, "JsonToMetadata", request_rules=rules),
        CLIENTS: _lua(CLIENTS),
        LIMIT: _request_limit(),
        FIELDS: _lua(
            "json", "admission", FIELDS, "events", "corrections", "answers"
        ),  # each further filter costs every request
        # Serving outlives the controller: without it, a request goes on, and finds the model up or gets a 503.
        HOLD: filter_config(
            HOLD,
            "ExtAuthz",
            grpc_service=_controller(token) | {"timeout": f"{MAX_WAKE_S + 10}s"},
            failure_mode_allow=True,
            allowed_headers={"patterns": [{"exact": ":path"}]},
        ),
        "router": filter_config("router", "Router", suppress_envoy_headers=True),
    }
    # Envoy would otherwise write into an id that looks like a UUID.
    ids = {"@type": "type.googleapis.com/envoy.extensions.request_id.uuid.v3.UuidRequestIdConfig"}
    manager = {
        "@type": _MANAGER,
        "stat_prefix": "gateway",
        "rds": {"route_config_name": ROUTES, "config_source": _ADS},
        "http_filters": [{"name": name, "typed_config": config} for name, config in filters.items()],
        "local_reply_config": {"mappers": _error_shapes()},
        "request_headers_timeout": f"{_HEADERS_S}s",
        "request_timeout": f"{_BODY_S}s",
        "stream_idle_timeout": "900s",  # an answer that is not streamed is silent until its end
        "normalize_path": True,
        "use_remote_address": True,  # so that Envoy obeys none of a client's x-envoy headers
        "preserve_external_request_id": True,
        "always_set_request_id_in_response": True,
        "request_id_extension": {
            "typed_config": ids | {"pack_trace_reason": False, "use_request_id_for_trace_sampling": False}
        },
        **({"access_log": [telemetry.access_log()]} if keeps_records else {}),
        **({"tracing": telemetry.tracing()} if traces else {}),
    }
    return _listener("gateway", host, port, manager)


def _listener(name: str, host: str, port: int, manager: Config) -> Config:
    chain = {"filters": [{"name": "http", "typed_config": manager}]}
    return {"name": name, "address": socket_address(host, port), "filter_chains": [chain]}


@cache
def _lua(*names: str) -> Config:
    """One filter of these files in turn, since a script cannot load another."""
    script = "\n".join(files("router").joinpath("lua", f"{name}.lua").read_text() for name in names)
    return filter_config("lua", "Lua", default_source_code={"inline_string": script})


def _request_limit() -> Config:
    bucket = {"max_tokens": BUCKET, "tokens_per_fill": BUCKET, "fill_interval": "60s"}
    by_client = {"request_headers": {"header_name": CLIENT_HEADER, "descriptor_key": "client"}}
    return filter_config(
        LIMIT,
        "LocalRateLimit",
        stat_prefix="keys",
        filter_enabled=_ALWAYS,
        filter_enforced=_ALWAYS,
        token_bucket=bucket,
        always_consume_default_token_bucket=False,
        rate_limits=[{"actions": [by_client], "hits_addend": {"format": f"%DYNAMIC_METADATA({METADATA}:cost)%"}}],
        descriptors=[{"entries": [{"key": "client"}], "token_bucket": bucket}],
        max_dynamic_descriptors=_MAX_BUCKETS,
        response_headers_to_add=[
            {"header": {"key": "retry-after", "value": f"%DYNAMIC_METADATA({METADATA}:retry_s)%"}}
        ],
    )


def _error_shapes() -> list[Config]:
    def mapper(operator: str, status: int, kind: str, message: str = "%LOCAL_REPLY_BODY%") -> Config:
        comparison = {"op": operator, "value": {"default_value": status, "runtime_key": "unused"}}
        error = {"message": message, "type": kind, "param": None, "code": "%RESPONSE_CODE%"}
        return {
            "filter": {"status_code_filter": {"comparison": comparison}},
            "body_format_override": {"json_format": {"error": error}},
        }

    soon = {"headers_to_add": [{"header": {"key": "retry-after", "value": "1"}, "append_action": "ADD_IF_ABSENT"}]}
    return [
        mapper("EQ", 401, "authentication_error", "The API key is wrong or missing."),
        mapper("EQ", 403, "permission_error"),
        mapper("EQ", 408, "invalid_request_error", "The request was sent too slowly."),
        mapper("EQ", 413, "invalid_request_error", "The request's body is too large."),
        mapper("EQ", 429, "rate_limit_error", f"This API key has %DYNAMIC_METADATA({METADATA}:excess)%."),
        mapper("GE", 500, "server_error") | soon,
        mapper("GE", 400, "invalid_request_error"),
    ]


def cluster(name: str, identity: Identity | None = None) -> Config:
    """Frontends that ask for an `identity` are on this machine. Any others may vanish without a word."""
    probe = {"timeout": "1s", "interval": "1s", "no_traffic_interval": "5s", "reuse_connection": False}
    probe |= {"unhealthy_threshold": 2, "healthy_threshold": 1, "tcp_health_check": {}}
    probed = {"health_checks": [probe], "ignore_health_on_host_removal": True}
    return {
        "name": name,
        "type": "EDS",
        "eds_cluster_config": {"eds_config": _ADS},
        "connect_timeout": "2s",
        "lb_policy": "LEAST_REQUEST",
        "circuit_breakers": _UNLIMITED,
        # A dead frontend has the fewest requests, so it would get the most. An overloaded one's 503 is no such sign.
        "outlier_detection": {
            "split_external_local_origin_errors": True,
            "consecutive_local_origin_failure": 2,
            "enforcing_consecutive_5xx": 0,
            "enforcing_success_rate": 0,
            "enforcing_local_origin_success_rate": 0,
            "interval": "1s",
            "base_ejection_time": "2s",
            "max_ejection_time": "10s",
            "max_ejection_percent": 100,
        },
        # With every frontend ejected, Envoy tries them all, so one that is back is used at once.
        "common_lb_config": {"healthy_panic_threshold": {"value": 1}},
        **({"transport_socket": _tls(identity, "frontend")} if identity else probed),
    }


def collector_cluster(endpoint: str) -> Config:
    url = urlsplit(endpoint)
    assert url.hostname and url.port
    return _grpc_cluster(telemetry.COLLECTOR, socket_address(url.hostname, url.port), pings=False)


def _grpc_cluster(name: str, address: Config, *, pings: bool = True) -> Config:
    keepalive = {"connection_keepalive": {"interval": "30s", "timeout": "10s"}} if pings else {}
    options = {
        "@type": f"type.googleapis.com/{_HTTP_OPTIONS}",
        "explicit_http_config": {"http2_protocol_options": keepalive},
    }
    return _one_host(name, address) | {"typed_extension_protocol_options": {_HTTP_OPTIONS: options}}


def _one_host(name: str, address: Config) -> Config:
    kind = "STATIC" if "pipe" in address else "STRICT_DNS"
    return {"name": name, "type": kind, "load_assignment": _assignment(name, [address])}


def endpoints(frontends: Mapping[str, Sequence[str]], services: Mapping[str, str | None] | None = None) -> list[Config]:
    """A cluster's Service stands in for frontends that have gone while no controller could name their successors."""

    def addresses(urls: Sequence[str]) -> list[Config]:
        return [socket_address(url.hostname or "", url.port or 80) for url in map(urlsplit, sorted(urls))]

    return [
        _assignment(name, addresses(urls), *([addresses([service])] if (service := (services or {}).get(name)) else []))
        for name, urls in frontends.items()
    ]


def _assignment(name: str, *priorities: Sequence[Config]) -> Config:
    levels = [
        {"priority": priority, "lb_endpoints": [{"endpoint": {"address": address}} for address in addresses]}
        for priority, addresses in enumerate(priorities)
    ]
    return {"cluster_name": name, "endpoints": levels}
