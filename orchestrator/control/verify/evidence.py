"""Sends the requests of `verify`, and gathers their answers and every process's metrics as evidence.

The first answer is computed, the second finds the prompt in RAM, and the third on the disk. Then another worker
finds it in the shared tier.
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
from orchestrator.pools import Role, Serving
from orchestrator.shared.prometheus import KV_IN_USE, RUNNING_REQUESTS, total
from orchestrator.shared.worker_api import SHARED_CACHE_CHUNKS
from orchestrator.signals.worker_metrics import fetch
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.traffic.endpoint import join_stream
from orchestrator.traffic.prompts import one_message
from orchestrator.traffic.request import Request

TIMEOUT = aiohttp.ClientTimeout(total=120)
_ANSWER_TOKENS = 8
_FAILURES = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError)
_CHOICES = (6, 1, 1)  # of each prompt
_CHOICE_TOKENS = 2
_ENDED = "dynamo_component_request_duration_seconds_count"
_RELEASE_S, _POLL_S = 10, 0.25  # well within a lease, whose end frees blocks too
FRONTEND, CACHE = "frontend", "cache"
_MIN_PROMPT = 256
_GREETING = [{"role": "user", "content": "Hello"}]
_SESSIONS_TRIED = 12  # of two workers, all would begin on the same one once in 4,096 times
_SETTLE_S = 2  # for KV events to reach the router, and KV the tiers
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


def question(model: Model, name: str, prompt_tokens: int) -> dict[str, Any]:
    """With a prompt that no cache has seen."""
    tokens = min(prompt_tokens, 0.75 * (model.engine.max_model_len or math.inf))
    return {
        "model": name,
        "messages": one_message(Request(0, int(tokens), _ANSWER_TOKENS)),
        "max_tokens": _ANSWER_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        **({} if model.engine.kind is EngineKind.MOCK else {"logprobs": True, "top_logprobs": 5}),
    }


async def ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any], headers: Mapping[str, str]) -> Answer:
    """As a stream, to time it."""
    began_s, streamed = time.monotonic(), body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        async with await _post(session, url, streamed, headers) as response:
            joined = await join_stream(response, began_s)
    except _FAILURES as error:
        return _failed(error)
    (choice,) = joined.completion["choices"]
    prompt_tokens = joined.completion.get("usage", {}).get("prompt_tokens", 0)
    return Answer(_tokens(choice), prompt_tokens, joined.ttft_s, joined.itl_s or 0)


async def ask_for_choices(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], headers: Mapping[str, str]
) -> list[Answer]:
    try:
        async with await _post(session, url, body, headers) as response:
            choices = msgspec.json.decode(await response.read())["choices"]
    except _FAILURES as error:
        return [_failed(error)]
    if len(choices) != body["n"]:
        return [Answer(error=f"{len(choices)} of {body['n']} choices came")]
    return [Answer(_tokens(choice)) for choice in choices]


async def _post(
    session: aiohttp.ClientSession, url: str, body: object, headers: Mapping[str, str]
) -> aiohttp.ClientResponse:
    response = await session.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=TIMEOUT)
    if not response.ok:
        raise aiohttp.ClientError(f"HTTP {response.status}: {await response.text()}")
    return response


def _failed(error: Exception) -> Answer:
    return Answer(error=str(error)[:200] or "no answer came")


def _tokens(choice: Mapping[str, Any]) -> list[Token]:
    text, places = choice["message"]["content"], (choice.get("logprobs") or {}).get("content") or ()
    return [_token(place) for place in places] or [Token(text, {text: 0})]


def _token(place: Mapping[str, Any]) -> Token:
    rivals = [*(place.get("top_logprobs") or ()), place]
    return Token(place["token"], {rival["token"]: rival["logprob"] for rival in rivals})


@dataclass(frozen=True)
class Differential:
    pairs: Sequence[tuple[Answer, Answer]]  # alone, and among the others
    holds_blocks: bool | None  # whether prefill still does; None if they may be for other requests


async def compare_under_concurrency(session: aiohttp.ClientSession, model: Model, serving: Serving) -> Differential:
    prefill = serving.workers.get(Role.PREFILL, ())

    async def on_prefill(name: str, **labels: str) -> float:
        pages = await asyncio.gather(*(fetch(session, worker.url) for worker in prefill))
        return sum(total(page, name, **labels) for page in pages)

    async def requests_begun() -> float:
        return sum([await on_prefill(name, dynamo_endpoint="generate") for name in (RUNNING_REQUESTS, _ENDED)])

    async def ask(body: dict[str, Any], choices: int) -> list[Answer]:
        # Dynamo salts its caches with the tenant, so that no answer is made from the KV of its twin.
        headers = {"x-tenant-id": uuid.uuid4().hex}
        # Several choices need a temperature, and `top_k` keeps each of them the greedy one.
        sampling = {"n": choices, "temperature": 1, "top_k": 1, "max_tokens": _CHOICE_TOKENS}
        return await ask_for_choices(session, serving.frontends[0], body | sampling, headers)

    held_before, begun_before = await on_prefill(KV_IN_USE), await requests_begun()
    bodies = [question(model, serving.served_names[0], model.engine.block_size) for _ in _CHOICES]
    alone = [(await ask(body, 1))[0] for body in bodies]
    together = await asyncio.gather(*map(ask, bodies, _CHOICES))
    deadline_s = time.monotonic() + _RELEASE_S
    while (is_held := await on_prefill(KV_IN_USE) > 0) and time.monotonic() < deadline_s:
        await asyncio.sleep(_POLL_S)
    has_company = held_before or await requests_begun() - begun_before > 2 * len(bodies)
    pairs = [(first, choice) for first, choices in zip(alone, together, strict=True) for choice in choices]
    return Differential(pairs, None if is_held and has_company else is_held)


@dataclass(frozen=True)
class Evidence:
    model: Model
    before: Pages
    after: Pages
    answers: Sequence[Answer]  # they end at the first that failed
    differential: Differential | None = None  # mock workers answer at random
    elsewhere: Answer | None = None  # from another worker, which loaded the prompt from the shared tier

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
    greeting = await ask(session, url, body | {"messages": _GREETING}, headers)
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
    has_a_peer = model.shared_cache and len(places[CACHE]) > 1
    elsewhere = await _ask_another_worker(session, url, body, list(places[CACHE].values())) if has_a_peer else None
    return Evidence(model, before, after, answers, await compare_under_concurrency(session, model, serving), elsewhere)


async def _ask_another_worker(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], cache_urls: Sequence[str]
) -> Answer | None:
    """The router would send the prompt where it is cached. But a session stays on the worker that it began on."""

    async def chunks_loaded() -> float:
        pages = await asyncio.gather(*(fetch(session, at) for at in cache_urls))
        return sum(total(page, SHARED_CACHE_CHUNKS, call="load") for page in pages)

    for _ in range(_SESSIONS_TRIED):
        headers = {SESSION_HEADER: uuid.uuid4().hex}
        await ask(session, url, body | {"messages": _GREETING, "max_tokens": 1}, headers)
        before, answer = await chunks_loaded(), await ask(session, url, body, headers)
        if answer.error or await chunks_loaded() > before:
            return answer
    return None


async def _leave_to_disk(session: aiohttp.ClientSession, cache_url: str, since_s: float) -> None:
    query = {"newer_s": time.monotonic() - since_s + _SETTLE_S}
    with suppress(aiohttp.ClientError, TimeoutError):  # the disk's check then fails
        async with session.post(f"{cache_url}/leave-to-disk", params=query, timeout=TIMEOUT):
            pass
