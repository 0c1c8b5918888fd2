"""Envoy's routes: who may ask, how often, and which variant of which model answers."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from router.gateway import AUTH, BUFFER, HOLD, LIMIT, METADATA, PARSE, ROUTES, Config, filter_config

MODEL_HEADER, VARIANT_HEADER = "x-model", "x-variant"
_CLIENT_HEADER = "x-trimtab-client"
_STICKY_HEADERS = ("x-user-id", "x-dynamo-session-id")
_INFERENCE = {"safe_regex": {"regex": "/v1/(chat/completions|completions|responses)"}}
_TOTAL_WEIGHT = 10_000  # constant, so that a growing variant keeps the users that it has
_OFF = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "disabled": True}
_ALWAYS = {"default_value": {"numerator": 100}}


@dataclass(frozen=True)
class Access:
    keys: Mapping[str, str] | None  # by client; None lets everyone in
    requests_per_minute: Mapping[str, int]  # by client
    most_body_bytes: int
    separate_caches: bool


def batch_cluster(variant: str) -> str:
    return f"{variant} batch"


def routes(
    shares: Mapping[str, Mapping[str, float]],
    live_targets: Mapping[str, tuple[float, float]],
    access: Access,
    idle: Mapping[str, float] | None = None,
) -> Config:
    """`shares` has each public name's variants. `live_targets` has TTFT and ITL for those with a batch frontend.

    The controller is asked about each request for an `idle` variant, and may hold it for that many seconds.
    """

    def forward(match: Config, variants: Mapping[str, float]) -> Iterator[Config]:
        if targets := [live_targets[name] for name in variants if name in live_targets]:
            is_batch = {"headers": [*match.get("headers", ()), {"name": "x-batch", "present_match": True}]}
            route = _forward(match | is_batch, variants, access, idle or {})
            for cluster in route["route"]["weighted_clusters"]["clusters"]:
                cluster["name"] = batch_cluster(cluster["name"]) if cluster["name"] in live_targets else cluster["name"]
            yield route | {"response_headers_to_add": [_header("x-live-targets", json.dumps(min(targets)))]}
        yield _forward(match, variants, access, idle or {})

    listed = {name: {"id": name, "object": "model", "created": 0, "owned_by": "trimtab"} for name in shares}
    reading = [{"name": ":method", "string_match": {"exact": "GET"}}]
    entries = [
        _answer({"path": "/health"}, 200, "{}") | {"typed_per_filter_config": {AUTH: _OFF, LIMIT: _OFF}},
        _answer(
            {"path": "/v1/models", "headers": reading}, 200, json.dumps({"object": "list", "data": [*listed.values()]})
        ),
        *(
            _answer({"path": f"/v1/models/{name}", "headers": reading}, 200, json.dumps(model))
            for name, model in listed.items()
        ),
    ]
    for name, variants in shares.items():
        by_header = _INFERENCE | {"headers": [{"name": MODEL_HEADER, "string_match": {"exact": name}}]}
        entries += [route | {"typed_per_filter_config": {PARSE: _OFF}} for route in forward(by_header, variants)]
    unknown = "There is no such model. /v1/models lists them."
    entries += [
        _answer(_INFERENCE | {"headers": [{"name": MODEL_HEADER, "present_match": True}]}, 404, unknown),
        *(
            route
            for name, variants in shares.items()
            for route in forward(_in_body({"string_match": {"exact": name}}), variants)
        ),
        _answer(_in_body({"present_match": True}), 404, unknown),
        _answer(_INFERENCE, 400, "The body must be a JSON object with a `model`."),
        _answer({"prefix": "/"}, 404, "There is no such path."),
    ]
    host = {"name": "all", "domains": ["*"], "routes": entries, "typed_per_filter_config": _guards(access)}
    return {"name": ROUTES, "virtual_hosts": [host], "max_direct_response_body_size_bytes": 1_000_000}


def _in_body(model: Config) -> Config:
    return _INFERENCE | {"dynamic_metadata": [{"filter": METADATA, "path": [{"key": "model"}], "value": model}]}


def _answer(match: Config, status: int, body: str) -> Config:
    answer = {"match": match, "direct_response": {"status": status, "body": {"inline_string": body}}}
    return answer | {"response_headers_to_add": [_header("content-type", "application/json")]}


def _forward(match: Config, variants: Mapping[str, float], access: Access, idle: Mapping[str, float]) -> Config:
    weights = {name: math.floor(share * _TOTAL_WEIGHT + 1e-6) for name, share in variants.items()}
    weights[max(weights, key=weights.__getitem__)] += _TOTAL_WEIGHT - sum(weights.values())
    clusters = [
        {"name": name, "weight": weight, "response_headers_to_add": [_header(VARIANT_HEADER, name)]}
        | ({"typed_per_filter_config": {HOLD: _held(name, idle[name])}} if name in idle else {})
        for name, weight in weights.items()
    ]
    action = {
        "weighted_clusters": {"clusters": clusters, "use_hash_policy": True},
        "hash_policy": [{"header": {"header_name": header}, "terminal": True} for header in _STICKY_HEADERS],
        "timeout": "0s",  # the default would cut streams after 15 s
        "retry_policy": {"retry_on": "connect-failure,reset-before-request", "num_retries": 3},
    }
    # Dynamo salts the cache with this header, whatever the body says.
    salt = [_header("x-tenant-id", f"%REQ({_CLIENT_HEADER})%")] if access.separate_caches else []
    return {"match": match, "route": action, "request_headers_to_add": salt}


def _held(variant: str, timeout_s: float) -> Config:
    about = {"model": variant, "timeout_s": str(timeout_s)}
    return filter_config(HOLD, "ExtAuthzPerRoute", check_settings={"context_extensions": about})


def _header(name: str, value: str) -> Config:
    return {"header": {"key": name, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}


def _guards(access: Access) -> Config:
    guards = {
        BUFFER: filter_config(BUFFER, "BufferPerRoute", buffer={"max_request_bytes": access.most_body_bytes}),
        AUTH: _OFF,
        HOLD: filter_config(HOLD, "ExtAuthzPerRoute", disabled=True),
    }
    if access.keys is not None:
        guards[AUTH] = filter_config(
            AUTH,
            "ApiKeyAuthPerRoute",
            credentials=[{"client": client, "key": key} for client, key in sorted(access.keys.items())],
            key_sources=[{"header": "Authorization"}],
            forwarding={"header": _CLIENT_HEADER, "hide_credentials": True},
        )
    if access.requests_per_minute:
        guards[LIMIT] = filter_config(
            LIMIT,
            "LocalRateLimit",
            stat_prefix="keys",
            filter_enabled=_ALWAYS,
            filter_enforced=_ALWAYS,
            token_bucket=_bucket(2**31),
            always_consume_default_token_bucket=False,
            rate_limits=[
                {"actions": [{"request_headers": {"header_name": _CLIENT_HEADER, "descriptor_key": "client"}}]}
            ],
            descriptors=[
                {"entries": [{"key": "client", "value": client}], "token_bucket": _bucket(limit)}
                for client, limit in sorted(access.requests_per_minute.items())
            ],
        )
    return guards


def _bucket(per_minute: int) -> Config:
    return {"max_tokens": per_minute, "tokens_per_fill": per_minute, "fill_interval": "60s"}
