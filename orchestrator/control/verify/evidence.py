"""Sends one prompt twice, and reads every process's metrics before and after. It changes nothing else."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import aiohttp

from orchestrator.pools import Serving
from orchestrator.signals.pages import fetch, total
from orchestrator.spec.model import Model
from orchestrator.traffic.driver import drive
from orchestrator.traffic.prompts import one_message
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Outcome, Request

FRONTEND, CACHE = "frontend", "cache"
_ANSWER_TOKENS = 8
_LEAST_PROMPT = 256
_SETTLE_S = 2  # for KV events to reach the router, and KV the tiers
_PATIENCE_S = 120

Pages = Mapping[str, Mapping[str, str]]  # by role, FRONTEND or CACHE, and then by process


@dataclass(frozen=True)
class Evidence:
    model: Model
    before: Pages
    after: Pages
    cold: Outcome
    texts: Sequence[str | None]  # of two repeats

    def grown(self, kind: str, name: str, **labels: str) -> float:
        earlier, later = self.before.get(kind, {}), self.after.get(kind, {})
        return sum(
            total(later[p], name, **labels) - total(earlier[p], name, **labels)
            for p in earlier
            if earlier[p] and later[p]
        )


async def gather_evidence(session: aiohttp.ClientSession, model: Model, serving: Serving) -> Evidence:
    url, name = serving.frontends[0], serving.served_names[0]
    places = {role.value: {worker.name: worker.url for worker in workers} for role, workers in serving.workers.items()}
    places[CACHE] = {w.name: w.cache_url for workers in serving.workers.values() for w in workers if w.cache_url}
    places[FRONTEND] = {FRONTEND: url}

    async def pages() -> Pages:
        return {
            kind: dict(zip(urls, await asyncio.gather(*(fetch(session, at) for at in urls.values())), strict=True))
            for kind, urls in places.items()
        }

    tokens = min(max(3 * model.engine.block_size, _LEAST_PROMPT), (model.engine.max_model_len or 10**9) * 3 // 4)
    blocks = tuple(random.getrandbits(60) for _ in range(tokens // TRACE_BLOCK_TOKENS + 1))
    request, outcomes, before = Request(0, tokens, _ANSWER_TOKENS, blocks), list[Outcome](), await pages()
    await drive(url, name, [request], outcomes.append, silence_s=_PATIENCE_S)
    body = {"model": name, "messages": one_message(request), "max_tokens": _ANSWER_TOKENS, "temperature": 0}
    texts = []
    for _ in range(0 if outcomes[0].error else 2):
        await asyncio.sleep(_SETTLE_S)
        texts.append(await _answer(session, url, body))
    return Evidence(model, before, await pages(), outcomes[0], texts)


async def _answer(session: aiohttp.ClientSession, url: str, body: object) -> str | None:
    try:
        options = {"timeout": aiohttp.ClientTimeout(total=_PATIENCE_S), "raise_for_status": True}
        async with session.post(f"{url}/v1/chat/completions", json=body, **options) as response:  # type: ignore[arg-type]
            return str((await response.json())["choices"][0]["message"]["content"])
    except (aiohttp.ClientError, TimeoutError):
        return None
