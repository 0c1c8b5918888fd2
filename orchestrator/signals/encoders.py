"""An encode pool's load. Its workers report no engine steps, so their request counts stand in."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import aiohttp

from orchestrator.pools import Worker
from orchestrator.scaling.observation import PoolObservation, Step
from orchestrator.signals.pages import fetch
from orchestrator.worker.prometheus import RUNNING_REQUESTS, total


class EncoderSignals:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._finished: dict[str, float] = {}

    async def added_to(self, pool: PoolObservation, workers: Sequence[Worker]) -> PoolObservation:
        pages = await asyncio.gather(*(fetch(self._session, worker.url) for worker in workers))
        steps, finished, before = [], {}, self._finished
        for worker, page in zip(workers, pages, strict=True):
            if page:
                running = round(total(page, RUNNING_REQUESTS, dynamo_endpoint="generate"))
                steps.append(Step(prefill_tokens=min(running, 1), queued_prefills=max(running - 1, 0)))
                finished[worker.name] = total(
                    page, "dynamo_component_request_duration_seconds_count", dynamo_endpoint="generate"
                )
        self._finished = finished
        return replace(
            pool, steps=steps, finished=sum(max(count - before.get(name, count), 0) for name, count in finished.items())
        )
