"""Keeps the gateway's configuration in step with the spec, the frontends, the keys and the weights."""

from collections.abc import Mapping
from pathlib import Path

from orchestrator.backends.base import ObservedState
from orchestrator.control import xds
from orchestrator.control.keys import read_keys
from orchestrator.errors import InputError
from router import gateway
from router.routes import Access, batch_cluster, routes


class GatewayFeed:
    def __init__(self, discovery: xds.Discovery, host: str, port: int, keys: Path | None) -> None:
        self._discovery, self._listener, self._keys_path = discovery, gateway.listener(host, port), keys
        self._keys: Mapping[str, str] | None = None

    def update(self, observed: ObservedState, shares: Mapping[str, Mapping[str, float]]) -> str | None:
        """Returns what is wrong, if anything."""
        if not (settings := observed.spec.gateway):
            return None
        problem = self._read_keys() if settings.has_keys else None
        if problem and self._keys is None:  # a running gateway keeps the keys that the last controller gave it
            return problem
        keys = self._keys if settings.has_keys else None
        limits = {
            client: settings.client_requests_per_minute.get(client, settings.requests_per_minute)
            for client in keys or ()
        }
        access = Access(
            keys,
            {client: limit for client, limit in limits.items() if limit},
            settings.max_body,
            settings.separate_caches,
        )
        models = observed.spec.models
        live_targets = {name: (model.targets.ttft, model.targets.itl) for name, model in models.items() if model.batch}
        frontends = {name: serving.frontends for name, serving in observed.fleet.items()}
        frontends |= {batch_cluster(name): observed.fleet[name].batch_frontends for name in live_targets}
        adapters = {adapter: variants for name, variants in shares.items() for adapter in models[name].adapters}
        self._discovery.publish(
            {
                xds.CLUSTERS: [gateway.cluster(name) for name in frontends],
                xds.ENDPOINTS: gateway.endpoints(frontends),
                xds.LISTENERS: [self._listener],
                xds.ROUTES: [routes({**shares, **adapters}, live_targets, access)],
            }
        )
        return problem or self._discovery.refusal

    def _read_keys(self) -> str | None:
        if not self._keys_path:
            return "The API keys are not mounted yet"
        try:
            self._keys = read_keys(self._keys_path)
        except InputError as error:
            return f"The API keys stay as they were: {error}"
        return None
