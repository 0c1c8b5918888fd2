"""One observation of a running deployment."""

import asyncio
from collections.abc import Mapping
from typing import Any

import aiohttp

from orchestrator.pools import Serving
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.observation import ModelObservation, Observation
from orchestrator.signals.frontend import FrontendSignals
from orchestrator.signals.workers import WorkerSignals


class LiveSignals:
    def __init__(self, runtime: Any, session: aiohttp.ClientSession, targets: Mapping[str, LatencyTargets]) -> None:
        self._runtime = runtime
        self._frontends = {model: FrontendSignals(session, model, wanted) for model, wanted in targets.items()}
        self._workers: dict[str, WorkerSignals] = {}

    async def observe(self, fleet: Mapping[str, Serving], now_s: float) -> Observation:
        models = await asyncio.gather(*(self._observe_model(name, fleet[name], now_s) for name in self._frontends))
        return Observation(now_s, dict(zip(self._frontends, models, strict=True)))

    async def _observe_model(self, name: str, serving: Serving, now_s: float) -> ModelObservation:
        traffic, backlog = await self._frontends[name].read(serving.frontends, now_s)
        pools = {}
        for role, workers in serving.pools.items():
            path = role.endpoint(serving.namespace)
            if path not in self._workers:
                self._workers[path] = await WorkerSignals.subscribe(self._runtime.endpoint(path))
            pools[role] = self._workers[path].read(workers, backlog[role])
        return ModelObservation(pools, traffic)

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()
