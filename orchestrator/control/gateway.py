"""Keeps the gateway's configuration in step with the spec, the frontends, the keys and the weights."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
from envoy.service.auth.v3 import external_auth_pb2_grpc
from envoy.service.discovery.v3 import ads_pb2_grpc

from orchestrator.accounting.accounts import Accounts
from orchestrator.backends.base import ObservedState
from orchestrator.control import xds
from orchestrator.control.admission import Admission
from orchestrator.control.api.server import GatewayPlace, TokenCheck
from orchestrator.control.keys import not_replaced, read_keys
from orchestrator.control.loop import FeedGateway
from orchestrator.control.waking import Waker
from orchestrator.errors import InputError
from orchestrator.spec.choices import EngineKind
from router import gateway
from router.routes import Access, Traits, batch_cluster, routes

# Only the leader knows of budgets and wakes models. A gateway that is still connected to a former one must move on.
_FIND_LEADER_S = 15


@asynccontextmanager
async def serve_gateway(place: GatewayPlace, waker: Waker) -> AsyncIterator[FeedGateway]:
    """The configuration holds the API keys, so it needs either a token or a socket that only we can open."""
    assert place.token or place.discovery.startswith("unix:")
    options = [
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ("grpc.max_connection_age_ms", 1000 * _FIND_LEADER_S),
    ]
    server = grpc.aio.server(interceptors=[TokenCheck(place.token)] if place.token else [], options=options)
    discovery = xds.Discovery()
    ads_pb2_grpc.add_AggregatedDiscoveryServiceServicer_to_server(discovery, server)
    external_auth_pb2_grpc.add_AuthorizationServicer_to_server(Admission(waker), server)
    server.add_insecure_port(place.discovery)
    await server.start()
    try:
        yield GatewayFeed(discovery, place, waker).update
    finally:
        await server.stop(0)


class GatewayFeed:
    def __init__(self, discovery: xds.Discovery, place: GatewayPlace, waker: Waker) -> None:
        self._discovery, self._place, self._waker = discovery, place, waker
        self._keys: Mapping[str, str] | None = None
        self._kept_s = time.monotonic()  # since when a follower has kept its gateways

    def update(
        self, observed: ObservedState, shares: Mapping[str, Mapping[str, float]], accounts: Accounts
    ) -> str | None:
        """Returns what is wrong, if anything."""
        if not (settings := observed.spec.gateway):
            return None
        if observed.is_leader:
            self._kept_s = time.monotonic()
        elif time.monotonic() - self._kept_s > _FIND_LEADER_S:
            self._kept_s = time.monotonic()
            self._discovery.hang_up()
        problem = self._read_keys(self._place.keys(settings)) if settings.has_keys else None
        if problem and self._keys is None:  # a running gateway keeps the keys that the last controller gave it
            return problem
        keys = self._keys if settings.has_keys else None
        access = Access(
            keys,
            {client: limit for client in keys or () if (limit := settings.request_limit(client))},
            settings.max_body,
            settings.separate_caches,
            accounts.lanes.classes(keys or (), settings, accounts.recent_tokens),
            accounts.books.budgets.blocked_until_s(settings, time.time()),
        )
        place, tracing = self._place, observed.spec.tracing
        listener = gateway.listener(place.host, place.port, place.token, keeps_records=True, traces=bool(tracing))
        collectors = [gateway.collector_cluster(tracing.endpoint)] if tracing else []
        models = observed.spec.models
        live_targets = {name: (model.targets.ttft, model.targets.itl) for name, model in models.items() if model.batch}
        frontends = {name: serving.frontends for name, serving in observed.fleet.items()}
        frontends |= {batch_cluster(name): observed.fleet[name].batch_frontends for name in live_targets}
        adapters = {adapter: variants for name, variants in shares.items() for adapter in models[name].adapters}
        idle = {n: m.wake_timeout for n, m in models.items() if m.scales_to_zero and n not in self._waker.in_use}
        traits = {
            name: Traits(model.engine.kind is EngineKind.MOCK, model.router.migration_limit > 0)
            for name, model in models.items()
        }
        self._discovery.publish(
            {
                xds.CLUSTERS: [*map(gateway.cluster, frontends), *collectors],
                xds.ENDPOINTS: gateway.endpoints(frontends),
                xds.LISTENERS: [listener],
                xds.ROUTES: [routes({**shares, **adapters}, live_targets, access, idle, traits)],
            }
        )
        return problem or self._discovery.refusal

    def _read_keys(self, path: Path | None) -> str | None:
        if not path:
            return "The API keys are not mounted yet"
        try:
            self._keys = read_keys(path)
        except InputError as error:
            self._keys = self._keys and not_replaced(self._keys, path)
            return f"The API keys stay as they were, but for any that were overwritten: {error}"
        return None
