"""Keeps the gateway's configuration in step with the spec, the frontends, the keys and the weights."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from envoy.service.auth.v3 import external_auth_pb2_grpc
from envoy.service.discovery.v3 import ads_pb2_grpc

from orchestrator.backends.base import ObservedState
from orchestrator.backends.key_text import KeyText
from orchestrator.gateway import xds
from orchestrator.gateway.keys import Keyring, read_keys
from orchestrator.gateway.tenants import Tenants
from orchestrator.gateway.waking import Admission, Waker
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.gateway import Gateway
from orchestrator.usage.record import VERIFY
from router import gateway
from router.routes import Access, Health, Traits, batch_cluster, routes

Shares = Mapping[str, Mapping[str, float]]
# Only the leader knows of lanes and wakes models. A gateway that is still connected to a former one must move on.
_FIND_LEADER_S = 15


@dataclass(frozen=True)
class GatewayPlace:
    discovery: str  # the address at which Envoy asks the controller
    credentials: Any  # gRPC's, for that address
    host: str  # on which Envoy listens
    port: int
    frontend_identity: gateway.Identity | None = None  # what Envoy shows the frontends, if they ask


@asynccontextmanager
async def serve_gateway(place: GatewayPlace, waker: Waker) -> AsyncIterator["GatewayFeed"]:
    """The configuration holds the API keys, so it needs either certificates or a socket that only we can open."""
    assert place.credentials or place.discovery.startswith("unix:")
    options = [
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ("grpc.max_connection_age_ms", 1000 * _FIND_LEADER_S),
    ]
    server, discovery = grpc.aio.server(options=options), xds.Discovery(checks_peers=bool(place.credentials))
    ads_pb2_grpc.add_AggregatedDiscoveryServiceServicer_to_server(discovery, server)
    external_auth_pb2_grpc.add_AuthorizationServicer_to_server(Admission(waker), server)
    if place.credentials:
        server.add_secure_port(place.discovery, place.credentials)
    else:
        server.add_insecure_port(place.discovery)
    await server.start()
    try:
        yield GatewayFeed(discovery, place, waker)
    finally:
        await server.stop(0)


class GatewayFeed:
    def __init__(self, discovery: xds.Discovery, place: GatewayPlace, waker: Waker) -> None:
        self.discovery, self.keyring = discovery, Keyring()
        self._place, self._waker = place, waker
        self._key_text: KeyText | None = None
        self._own_keys: set[str] = set()
        self._kept_s = time.monotonic()  # since when a follower has kept its gateways

    @contextmanager
    def own_key(self) -> Iterator[str]:
        """One that the gateways take from the next tick on, and until the block ends."""
        self._own_keys.add(key := secrets.token_urlsafe())
        try:
            yield key
        finally:
            self._own_keys.remove(key)

    def update(self, observed: ObservedState, shares: Shares, tenants: Tenants) -> dict[str, str | None]:
        """Returns what is wrong, by what it is about."""
        if observed.is_leader:
            self._kept_s = time.monotonic()
        elif time.monotonic() - self._kept_s > _FIND_LEADER_S:
            self._kept_s = time.monotonic()
            self.discovery.hang_up()
        place, tracing, models = self._place, observed.spec.tracing, observed.spec.models
        listener = gateway.listener(place.host, place.port, keeps_records=True, traces=bool(tracing))
        collectors = [gateway.collector_cluster(tracing.endpoint)] if tracing else []
        live_targets = {name: (model.targets.ttft, model.targets.itl) for name, model in models.items() if model.batch}
        frontends = {name: serving.frontends for name, serving in observed.fleet.items()}
        frontends |= {batch_cluster(name): observed.fleet[name].batch_frontends for name in live_targets}
        services = {name: serving.frontend_service for name, serving in observed.fleet.items()}
        services |= {batch_cluster(name): observed.fleet[name].batch_service for name in live_targets}
        adapters = {adapter: variants for name, variants in shares.items() for adapter in models[name].adapters}
        idle = {n: m.wake_timeout for n, m in models.items() if m.scales_to_zero and n not in self._waker.in_use}
        traits = {
            name: Traits(
                model.engine.kind is EngineKind.MOCK,
                model.router.migration_limit > 0,
                model.engine.max_model_len or observed.fleet[name].context_tokens,
                observed.spec.public_name(name),
            )
            for name, model in models.items()
        }
        access, health = self._access(observed, tenants), _health(observed, shares, tenants)
        self.discovery.publish(
            {
                xds.CLUSTERS: [*(gateway.cluster(name, place.frontend_identity) for name in frontends), *collectors],
                xds.ENDPOINTS: gateway.endpoints(frontends, services),
                xds.LISTENERS: [listener],
                xds.ROUTES: [routes({**shares, **adapters}, live_targets, access, idle, traits, health)],
            }
        )
        return {"gateway": self.discovery.refusal, "entries of the keys": self.keyring.problem}

    def _access(self, observed: ObservedState, tenants: Tenants) -> Access:
        settings = observed.spec.gateway
        if observed.keys != self._key_text:
            self._key_text = observed.keys
            self.keyring = read_keys(observed.keys, self.keyring, settings.clients) if observed.keys else Keyring()
        clients = self.keyring.keys
        return Access(
            {**clients, VERIFY: sorted(self._own_keys)} if settings.has_keys else None,
            {client: limit for client in clients if (limit := settings.request_limit(client))},
            settings.max_body,
            settings.separate_caches,
            tenants.lanes.classes(clients, settings, tenants.recent_tokens(time.time())),
            {client: limits for client in clients if (limits := _limits_of(client, settings, len(clients)))},
            {client: terms.models for client, terms in settings.clients.items() if terms.models is not None},
        )


def _limits_of(client: str, settings: Gateway, clients: int) -> dict[str, object]:
    """The client's part of a `Question` to the sidecar. It is empty if there is nothing to ask."""
    limits = {
        "tokens_per_minute": settings.token_budget(client),
        "max_concurrent": settings.concurrency_limit(client),
        "has_rivals": clients > 1,
    }
    stated = {name: value for name, value in limits.items() if value}
    return {"priority": settings.priority(client), **stated} if stated else {}


def _health(observed: ObservedState, shares: Shares, tenants: Tenants) -> Health:
    """A load balancer must not turn away from all models for one that is down, so any that answers is enough."""
    failing = tenants.failures.failing(time.time())
    variants = [name for weights in shares.values() for name, share in weights.items() if share and name not in failing]
    for name in variants:
        serving = observed.fleet[name]
        has_workers = all(pool.ready for pool in serving.pools.values())
        if serving.frontends and (has_workers or observed.spec.models[name].scales_to_zero):
            return Health(True, name)
    return Health(False)
