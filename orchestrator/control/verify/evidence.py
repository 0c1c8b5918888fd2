"""Sends a new prompt three times, and reads every process's metrics before and after.

The first answer is computed, the second finds the prompt in RAM, and the third on the disk.
"""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from orchestrator.client import SESSION_HEADER
from orchestrator.control.verify.answers import TIMEOUT, Answer, ask, question
from orchestrator.control.verify.differential import Differential, compare_under_concurrency
from orchestrator.pools import Serving
from orchestrator.signals.pages import fetch
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.worker.prometheus import total

FRONTEND, CACHE = "frontend", "cache"
_MIN_PROMPT = 256
_SETTLE_S = 2  # for KV events to reach the router, and KV the tiers

Pages = Mapping[str, Mapping[str, str]]  # by role, FRONTEND or CACHE, and then by process


@dataclass(frozen=True)
class Evidence:
    model: Model
    before: Pages
    after: Pages
    answers: Sequence[Answer]  # they end at the first that failed
    differential: Differential | None = None  # mock workers answer at random

    def grown(self, kind: str, name: str, **labels: str) -> float:
        earlier, later = self.before.get(kind, {}), self.after.get(kind, {})
        return sum(
            total(later[p], name, **labels) - total(earlier[p], name, **labels)
            for p in earlier
            if earlier[p] and later[p]
        )


async def gather_evidence(session: aiohttp.ClientSession, model: Model, serving: Serving) -> Evidence:
    url = serving.frontends[0]
    places = {role.value: {worker.name: worker.url for worker in workers} for role, workers in serving.workers.items()}
    places[CACHE] = {w.name: w.cache_url for workers in serving.workers.values() for w in workers if w.cache_url}
    places[FRONTEND] = {FRONTEND: url}

    async def pages() -> Pages:
        return {
            kind: dict(zip(urls, await asyncio.gather(*(fetch(session, at) for at in urls.values())), strict=True))
            for kind, urls in places.items()
        }

    body = question(model, serving.served_names[0], max(3 * model.engine.block_size, _MIN_PROMPT))
    headers = {SESSION_HEADER: uuid.uuid4().hex}  # however it is routed, a repeat must reach the same worker's tiers
    # A new worker's first request takes seconds longer, which says nothing about the targets.
    greeting = await ask(session, url, body | {"messages": [{"role": "user", "content": "Hello"}]}, headers)
    before, began_s = await pages(), time.monotonic()
    answers = [greeting if greeting.error else await ask(session, url, body, headers)]
    for from_disk in (False, True):
        if answers[-1].error:
            break
        await asyncio.sleep(_SETTLE_S)
        if from_disk and model.cache and model.cache.disk:
            await asyncio.gather(*(_leave_to_disk(session, at, began_s) for at in places[CACHE].values()))
        answers.append(await ask(session, url, body, headers))
    after = await pages()
    if answers[-1].error or model.engine.kind is EngineKind.MOCK:
        return Evidence(model, before, after, answers)
    return Evidence(model, before, after, answers, await compare_under_concurrency(session, model, serving))


async def _leave_to_disk(session: aiohttp.ClientSession, cache_url: str, since_s: float) -> None:
    query = {"newer_s": time.monotonic() - since_s + _SETTLE_S}
    with suppress(aiohttp.ClientError, TimeoutError):  # the disk's check then fails
        async with session.post(f"{cache_url}/leave-to-disk", params=query, timeout=TIMEOUT):
            pass
