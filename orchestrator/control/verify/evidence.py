"""Sends a new prompt three times, and reads every process's metrics before and after.

The first answer is computed, the second finds the prompt in RAM, and the third on the disk.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import msgspec

from orchestrator.client import SESSION_HEADER
from orchestrator.pools import Serving
from orchestrator.signals.pages import fetch
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.traffic.joined import join_stream
from orchestrator.traffic.prompts import one_message
from orchestrator.traffic.request import Request
from orchestrator.worker.prometheus import total

FRONTEND, CACHE = "frontend", "cache"
_ANSWER_TOKENS = 8
_LEAST_PROMPT = 256
_SETTLE_S = 2  # for KV events to reach the router, and KV the tiers
_PATIENCE = aiohttp.ClientTimeout(total=120)

Pages = Mapping[str, Mapping[str, str]]  # by role, FRONTEND or CACHE, and then by process


class Token(NamedTuple):
    text: str
    logprobs: Mapping[str, float]  # of the likeliest tokens in its place, itself included


@dataclass(frozen=True)
class Answer:
    tokens: Sequence[Token] = ()
    prompt_tokens: int = 0
    ttft_s: float = 0
    itl_s: float = 0
    error: str | None = None


@dataclass(frozen=True)
class Evidence:
    model: Model
    before: Pages
    after: Pages
    answers: Sequence[Answer]  # they end at the first that failed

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

    body = _question(model, serving.served_names[0])
    headers = {SESSION_HEADER: uuid.uuid4().hex}  # however it is routed, a repeat must reach the same worker's tiers
    # A new worker's first request takes seconds longer, which says nothing about the targets.
    greeting = await _ask(session, url, body | {"messages": [{"role": "user", "content": "Hello"}]}, headers)
    before, began_s = await pages(), time.monotonic()
    answers = [greeting if greeting.error else await _ask(session, url, body, headers)]
    for from_disk in (False, True):
        if answers[-1].error:
            break
        await asyncio.sleep(_SETTLE_S)
        if from_disk and model.cache and model.cache.disk:
            await asyncio.gather(*(_leave_to_disk(session, at, began_s) for at in places[CACHE].values()))
        answers.append(await _ask(session, url, body, headers))
    return Evidence(model, before, await pages(), answers)


def _question(model: Model, name: str) -> dict[str, Any]:
    tokens = min(max(3 * model.engine.block_size, _LEAST_PROMPT), 0.75 * (model.engine.max_model_len or math.inf))
    return {
        "model": name,
        "messages": one_message(Request(0, int(tokens), _ANSWER_TOKENS)),
        "max_tokens": _ANSWER_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({} if model.engine.kind is EngineKind.MOCK else {"logprobs": True, "top_logprobs": 5}),
    }


async def _ask(session: aiohttp.ClientSession, url: str, body: object, headers: Mapping[str, str]) -> Answer:
    began_s = time.monotonic()
    try:
        async with session.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=_PATIENCE) as sent:
            if not sent.ok:
                return Answer(error=f"HTTP {sent.status}: {(await sent.text())[:200]}")
            joined = await join_stream(sent, began_s)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        return Answer(error=str(error)[:200] or "no answer came")
    (choice,) = joined.completion["choices"]
    text, places = choice["message"]["content"], choice.get("logprobs", {}).get("content", ())
    tokens = [_token(place) for place in places] or [Token(text, {text: 0})]
    prompt_tokens = joined.completion.get("usage", {}).get("prompt_tokens", 0)
    return Answer(tokens, prompt_tokens, joined.ttft_s, joined.itl_s or 0)


def _token(place: Mapping[str, Any]) -> Token:
    rivals = [*(place.get("top_logprobs") or ()), place]
    return Token(place["token"], {rival["token"]: rival["logprob"] for rival in rivals})


async def _leave_to_disk(session: aiohttp.ClientSession, cache_url: str, since_s: float) -> None:
    query = {"newer_s": time.monotonic() - since_s + _SETTLE_S}
    with suppress(aiohttp.ClientError, TimeoutError):  # the disk's check then fails
        async with session.post(f"{cache_url}/leave-to-disk", params=query, timeout=_PATIENCE):
            pass
