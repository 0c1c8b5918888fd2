"""Asks for several prompts one at a time, and then for all at once with several choices. The answers must agree."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from orchestrator.control.verify.answers import Answer, ask_for_choices, question
from orchestrator.pools import Role, Serving
from orchestrator.signals.pages import fetch
from orchestrator.spec.model import Model
from orchestrator.worker.prometheus import KV_IN_USE, RUNNING_REQUESTS, total

_CHOICES = (6, 1, 1)  # of each prompt
_ANSWER_TOKENS = 2
_ENDED = "dynamo_component_request_duration_seconds_count"
_RELEASE_S, _POLL_S = 10, 0.25  # well within a lease, whose end frees blocks too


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
        sampling = {"n": choices, "temperature": 1, "top_k": 1, "max_tokens": _ANSWER_TOKENS}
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
