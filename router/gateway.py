"""Envoy's listener and clusters, and the bootstrap that makes it ask for them. All as Envoy's JSON."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

Config = dict[str, Any]
METADATA, ROUTES = "trimtab", "routes"
AUTH, LIMIT, BUFFER, PARSE = "api_key_auth", "local_ratelimit", "buffer", "json_to_metadata"
HOLD = "ext_authz"
MAX_WAKE_S = 600
_MAX_HELD = 10_000
_FILTER_TYPES = "type.googleapis.com/envoy.extensions.filters"
_ADS = {"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": "0s"}
_HTTP_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
_OPENAI_API = files("router").joinpath("openai_api.lua").read_text()


def filter_config(name: str, message: str, **fields: Any) -> Config:
    return {"@type": f"{_FILTER_TYPES}.http.{name}.v3.{message}", **fields}


def socket_address(host: str, port: int) -> Config:
    return {"socket_address": {"address": host, "port_value": port}}


def _controller(token: str | None) -> Config:
    credentials = {"initial_metadata": [{"key": "authorization", "value": f"Bearer {token}"}]} if token else {}
    return {"envoy_grpc": {"cluster_name": "controller"}, **credentials}


def bootstrap(controller: Config, token: str | None, admin_port: int | None) -> Config:
    """Envoy's admin API shows the keys, so it is on loopback, and only where loopback is Envoy's alone."""
    service = _controller(token)
    service["envoy_grpc"]["retry_policy"] = {"retry_back_off": {"base_interval": "0.2s", "max_interval": "2s"}}
    keepalive = {"connection_keepalive": {"interval": "30s", "timeout": "10s"}}
    options = {
        "@type": f"type.googleapis.com/{_HTTP_OPTIONS}",
        "explicit_http_config": {"http2_protocol_options": keepalive},
    }
    cluster = {
        "name": "controller",
        "type": "STATIC" if "pipe" in controller else "STRICT_DNS",
        "typed_extension_protocol_options": {_HTTP_OPTIONS: options},
        "load_assignment": _assignment("controller", [controller]),
        "circuit_breakers": {"thresholds": [dict.fromkeys(("max_pending_requests", "max_requests"), _MAX_HELD)]},
    }
    return {
        "node": {"id": "gateway", "cluster": "trimtab"},
        "dynamic_resources": {
            "ads_config": {"api_type": "GRPC", "grpc_services": [service]},
            "cds_config": _ADS,
            "lds_config": _ADS,
        },
        "static_resources": {"clusters": [cluster]},
        **({"admin": {"address": socket_address("127.0.0.1", admin_port)}} if admin_port else {}),
    }


def listener(host: str, port: int, token: str | None = None) -> Config:
    """A change to it would cut streams, so all that can change is in the routes."""
    rules = {
        "rules": [{"selectors": [{"key": "model"}], "on_present": {"metadata_namespace": METADATA, "key": "model"}}],
        "allow_empty_content_type": True,
        "allow_content_types_regex": {"regex": ".*"},
    }
    filters = {
        AUTH: filter_config(AUTH, "ApiKeyAuth"),
        LIMIT: filter_config(LIMIT, "LocalRateLimit", stat_prefix="keys"),
        BUFFER: filter_config(BUFFER, "Buffer", max_request_bytes=1),
        PARSE: filter_config(PARSE, "JsonToMetadata", request_rules=rules),
        "lua": filter_config("lua", "Lua", default_source_code={"inline_string": _OPENAI_API}),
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
    manager = {
        "@type": f"{_FILTER_TYPES}.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "gateway",
        "rds": {"route_config_name": ROUTES, "config_source": _ADS},
        "http_filters": [{"name": name, "typed_config": config} for name, config in filters.items()],
        "local_reply_config": {"mappers": _error_shapes()},
        "stream_idle_timeout": "900s",  # an answer that is not streamed is silent until its end
        "normalize_path": True,
        "use_remote_address": True,  # so that Envoy obeys none of a client's x-envoy headers
    }
    chain = {"filters": [{"name": "http", "typed_config": manager}]}
    return {"name": "gateway", "address": socket_address(host, port), "filter_chains": [chain]}


def _error_shapes() -> list[Config]:
    def mapper(operator: str, status: int, kind: str, message: str = "%LOCAL_REPLY_BODY%") -> Config:
        comparison = {"op": operator, "value": {"default_value": status, "runtime_key": "unused"}}
        error = {"message": message, "type": kind, "param": None, "code": "%RESPONSE_CODE%"}
        return {
            "filter": {"status_code_filter": {"comparison": comparison}},
            "body_format_override": {"json_format": {"error": error}},
        }

    return [
        mapper("EQ", 401, "authentication_error", "The API key is wrong or missing."),
        mapper("EQ", 413, "invalid_request_error", "The request's body is too large."),
        mapper("EQ", 429, "rate_limit_error", "This API key has sent too many requests."),
        mapper("GE", 500, "server_error"),
        mapper("GE", 400, "invalid_request_error"),
    ]


def cluster(name: str) -> Config:
    unlimited = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests", "max_retries"), 1_000_000)
    return {
        "name": name,
        "type": "EDS",
        "eds_cluster_config": {"eds_config": _ADS},
        "connect_timeout": "2s",
        "lb_policy": "LEAST_REQUEST",
        "circuit_breakers": {"thresholds": [unlimited]},
    }


def endpoints(frontends: Mapping[str, Sequence[str]]) -> list[Config]:
    return [
        _assignment(name, [socket_address(url.hostname or "", url.port or 80) for url in map(urlsplit, sorted(urls))])
        for name, urls in frontends.items()
    ]


def _assignment(name: str, addresses: Sequence[Config]) -> Config:
    return {"cluster_name": name, "endpoints": [{"lb_endpoints": [{"endpoint": {"address": at}} for at in addresses]}]}
