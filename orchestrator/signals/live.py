"""One observation of a running deployment."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import aiohttp

from orchestrator.pools import Role, Serving
from orchestrator.scaling.observation import ModelObservation, Observation, PoolObservation
from orchestrator.shared.prometheus import total
from orchestrator.signals.frontend import FrontendSignals
from orchestrator.signals.worker_metrics import EncoderSignals, fetch
from orchestrator.signals.workers import HybridCapacity, WorkerSignals, as_paid_for
from orchestrator.spec.model import Model, Spec


class LiveSignals:
    def __init__(self, runtime: Any, session: aiohttp.ClientSession) -> None:
        self._runtime, self._session = runtime, session
        self._frontends: dict[str, FrontendSignals] = {}
        self._encoders: dict[str, EncoderSignals] = {}
        self._workers: dict[str, WorkerSignals] = {}
        self._hybrids: dict[str, HybridCapacity] = {}

    async def observe(self, fleet: Mapping[str, Serving], spec: Spec, now_s: float) -> Observation:
        await self._follow(fleet)
        models = await asyncio.gather(*(self._observe(name, fleet[name], spec.models[name], now_s) for name in fleet))
        return Observation(now_s, dict(zip(fleet, models, strict=True)))

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()

    async def _follow(self, fleet: Mapping[str, Serving]) -> None:
        self._frontends = {name: self._frontends.get(name) or FrontendSignals(self._session) for name in fleet}
        self._encoders = {name: self._encoders.get(name) or EncoderSignals(self._session) for name in fleet}
        self._hybrids = {name: hybrid for name, hybrid in self._hybrids.items() if name in fleet}
        paths = {
            role.endpoint(space)
            for model in fleet.values()
            for space in model.namespaces
            for role in model.pools.keys() - {Role.ENCODE}
        }
        for path in self._workers.keys() - paths:
            self._workers.pop(path).close()
        for path in paths - self._workers.keys():
            self._workers[path] = await WorkerSignals.subscribe(self._runtime.endpoint(path))

    async def _observe(self, name: str, serving: Serving, model: Model, now_s: float) -> ModelObservation:
        counts_batch = bool(model.batch and model.batch.grows_pools)
        counted = [*serving.frontends, *(serving.batch_frontends if counts_batch else ())]
        traffic, backlog = await self._frontends[name].read(counted, serving.served_names, now_s)
        pages = await asyncio.gather(
            *(fetch(self._session, url) for url in serving.batch_frontends if not counts_batch)
        )
        if traffic and any(total(page, "dynamo_frontend_inflight_requests") for page in pages):
            traffic = replace(traffic, shares_workers=True)
        if name not in self._hybrids or self._hybrids[name].model != model:
            self._hybrids[name] = HybridCapacity(model)
        pools = {}
        for role, workers in serving.pools.items():
            pool = PoolObservation(workers, router_backlog=backlog[role], first_startup_s=serving.first_startup_s)
            if role is Role.ENCODE:
                pool = await self._encoders[name].added_to(pool, serving.workers[role])
            else:
                for namespace in serving.namespaces:
                    pool = self._workers[role.endpoint(namespace)].added_to(pool)
                if (stated := model.pools.by_role()[role]).nodes > 1:  # each node tells only of its own ranks
                    pool = replace(pool, ranks=stated.data_parallel)
            pools[role] = self._hybrids[name].corrected(role, as_paid_for(pool, role, model.engine.kind))
        return ModelObservation(pools, traffic)
