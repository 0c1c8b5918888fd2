"""Envoy's routes: who may ask, how often, and which variant of which model answers."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode

from router.gateway import (
    AUTH,
    BUCKET,
    BUFFER,
    CLIENT_HEADER,
    CLIENTS,
    FIELDS,
    HOLD,
    LIMIT,
    METADATA,
    PARSE,
    ROUTES,
    Config,
    filter_config,
)
from router.queue import SHARED_CLASS

MODEL_HEADER, VARIANT_HEADER = "x-model", "x-variant"
_STICKY_HEADERS = ("x-user-id", "x-dynamo-session-id")
_INFERENCE = {"safe_regex": {"regex": "/v1/(chat/completions|completions|responses|messages|messages/count_tokens)"}}
_TOTAL_WEIGHT = 10_000  # constant, so that a growing variant keeps the users that it has
_MOCK_ANSWER_TOKENS = 64  # where a request states no limit, since a mock worker never ends an answer by itself
_LONGEST_CONTEXT = 2**20  # where a model's own is not known
_OFF = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "disabled": True}
_OTHER_HOST = {
    "name": "previous_hosts",
    "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate"
    },
}
_OTHER_PRIORITY = {
    "name": "previous_priorities",
    "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig",
        "update_frequency": 2,
    },
}
_RETRIES = {
    "retry_on": "connect-failure,reset",  # Envoy retries nothing once the client has had a byte
    "retriable_status_codes": [500, 503],  # for the requests that `request_fields.lua` picks
    "num_retries": 3,
    "retry_host_predicate": [_OTHER_HOST],
    "retry_priority": _OTHER_PRIORITY,
    "host_selection_retry_max_attempts": 20,
}


@dataclass(frozen=True)
class Access:
    keys: Mapping[str, str | Sequence[str]] | None  # one or several, by client; None lets everyone in
    requests_per_minute: Mapping[str, int]  # by client
    most_body_bytes: int
    separate_caches: bool
    classes: Mapping[str, str] = field(default_factory=dict)  # in the router's queue, by client
    limits: Mapping[str, Config] = field(default_factory=dict)  # of the clients that the sidecar is asked about
    models: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of the clients that may not use all

    @property
    def salts_caches(self) -> bool:
        return self.separate_caches and self.keys is not None


@dataclass(frozen=True)
class Traits:
    """What the gateway must know of a variant's workers."""

    is_mock: bool = False
    moves_requests: bool = True  # from a worker that is lost
    context_tokens: int | None = None
    public_name: str = ""


@dataclass(frozen=True)
class Health:
    is_serving: bool = True
    cluster: str | None = None  # whose frontends must answer too, which holds while no controller runs


def batch_cluster(variant: str) -> str:
    return f"{variant} batch"


def routes(
    shares: Mapping[str, Mapping[str, float]],
    live_targets: Mapping[str, tuple[float, float]],
    access: Access,
    idle: Mapping[str, float] | None = None,
    traits: Mapping[str, Traits] | None = None,
    health: Health | None = None,
) -> Config:
    """`shares` has each public name's variants. `live_targets` has TTFT and ITL for those with a batch frontend.

    The controller is asked about each request for an `idle` variant, and may hold it for that many seconds.
    """

    def forward(match: Config, variants: Mapping[str, float]) -> Iterator[Config]:
        notes = _notes_for_the_script([(traits or {}).get(name, Traits()) for name in variants], access)
        if targets := [live_targets[name] for name in variants if name in live_targets]:
            is_batch = {"headers": [*match.get("headers", ()), {"name": "x-batch", "present_match": True}]}
            route = _forward(match | is_batch, variants, access, idle or {}) | notes
            for cluster in route["route"]["weighted_clusters"]["clusters"]:
                cluster["name"] = batch_cluster(cluster["name"]) if cluster["name"] in live_targets else cluster["name"]
            yield route | {"response_headers_to_add": [_header("x-live-targets", json.dumps(min(targets)))]}
        yield _forward(match, variants, access, idle or {}) | notes

    def described(name: str) -> Config:
        limits = [limit for variant in shares[name] if (limit := (traits or {}).get(variant, Traits()).context_tokens)]
        context = {"context_window": min(limits)} if limits else {}
        return {"id": name, "object": "model", "created": 0, "owned_by": "trimtab", **context}

    listed = {name: described(name) for name in shares}
    without_a_key = {"typed_per_filter_config": {AUTH: _OFF, LIMIT: _OFF}}
    reading = [{"name": ":method", "string_match": {"exact": "GET"}}]
    entries = [
        _answer({"path": "/live"}, 200, "{}") | without_a_key,
        _health_route(health or Health()) | without_a_key,
        _answer({"path": "/v1/models", "headers": reading}, 200, _listing(listed.values())),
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
    host: Config = {"name": "all", "domains": ["*"], "routes": entries, "typed_per_filter_config": _guards(access)}
    host["metadata"] = {"filter_metadata": {CLIENTS: _terms(access, listed)}}
    return {"name": ROUTES, "virtual_hosts": [host], "max_direct_response_body_size_bytes": 1_000_000}


def _listing(models: Iterable[Config]) -> str:
    return json.dumps({"object": "list", "data": list(models)})


def _health_route(health: Health) -> Config:
    match = {"path": "/health"}
    if not health.is_serving:
        return _answer(match, 503, "No model can answer just now.")
    if not health.cluster:
        return _answer(match, 200, "{}")
    retries = _RETRIES | {"retry_on": "5xx"}
    return {"match": match, "route": {"cluster": health.cluster, "prefix_rewrite": "/live", "retry_policy": retries}}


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
        "retry_policy": _RETRIES,
    }
    # Dynamo salts the cache with this header, whatever the body says.
    salt = [_header("x-tenant-id", f"%REQ({CLIENT_HEADER})%")] if access.salts_caches else []
    key = _header("x-dynamo-request-id", "%UNIQUE_ID%")  # the engines' name for it, and what joins its two records
    return {"match": match, "route": action, "request_headers_to_add": [key, *salt]}


def _notes_for_the_script(variants: Sequence[Traits], access: Access) -> Config:
    notes: Config = {"runs_again": all(variant.moves_requests for variant in variants)}
    notes["model"] = json.dumps(variants[0].public_name)
    notes["context_tokens"] = max(variant.context_tokens or _LONGEST_CONTEXT for variant in variants)
    if all(variant.is_mock for variant in variants):
        notes |= {"is_mock": True, "max_tokens": _MOCK_ANSWER_TOKENS, "marks_clients": access.salts_caches}
    return {"metadata": {"filter_metadata": {FIELDS: notes}}}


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
        owned = {client: [keys] if isinstance(keys, str) else keys for client, keys in access.keys.items()}
        guards[AUTH] = filter_config(
            AUTH,
            "ApiKeyAuthPerRoute",
            credentials=[{"client": client, "key": key} for client, keys in sorted(owned.items()) for key in keys],
            key_sources=[{"header": "Authorization"}, {"header": "x-api-key"}],
            forwarding={"header": CLIENT_HEADER, "hide_credentials": True},
        )
    else:
        guards[CLIENTS] = _OFF
    if not access.requests_per_minute:
        guards[LIMIT] = _OFF
    return guards


def _terms(access: Access, models: Mapping[str, Config]) -> Config:
    """For `clients.lua`. The terms that most clients have stand once, under `*`."""

    def terms_of(client: str) -> tuple[int, str, str, tuple[str, ...] | None]:
        limit = min(access.requests_per_minute.get(client, BUCKET), BUCKET)
        allowed = tuple(access.models[client]) if client in access.models else None
        members = json.dumps(access.limits.get(client, {}))[1:-1]  # to which the script adds its own
        return limit, access.classes.get(client, SHARED_CLASS), members, allowed

    def limited_to(allowed: Sequence[str]) -> Config:
        listing = _listing(model for name, model in models.items() if name in allowed)
        return {"models": " ".join(["", *allowed, ""]), "listing": listing}

    terms = {client: terms_of(client) for client in sorted(access.keys or ())}
    usual = mode(terms.values()) if terms else terms_of("*")
    listed = {"*": usual} | {client: own for client, own in terms.items() if own != usual}
    return {
        client: {
            "cost": BUCKET // limit,
            "retry_s": str(math.ceil(60 / limit)),
            "class": name,
            **({"limits": members} if members else {}),
            **({} if allowed is None else limited_to(allowed)),
        }
        for client, (limit, name, members, allowed) in listed.items()
    }
