"""Reads what only the workers' own Prometheus pages tell: encode load, cache hits, failed KV handoffs and their ids."""

import asyncio
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import aiohttp

from orchestrator.pools import Role, Serving, Worker
from orchestrator.scaling.observation import PoolObservation, Step
from orchestrator.shared.prometheus import PROMPT_TOKENS, RUNNING_REQUESTS, samples, total
from orchestrator.shared.worker_api import SHARED_CACHE_FAULT
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.model import Model

TIER_HITS = {"RAM": "lmcache_mp_lookup_hit_l1_tokens_total", "disk": "lmcache_mp_lookup_hit_l2_tokens_total"}
_MAX_ASKED = 50
READS, FAILED_READS = "vllm:nixl_bytes_transferred_count", "vllm:nixl_num_failed_transfers_total"
_ANSWERS, _REQUESTS = "vllm:request_success_total", "dynamo_component_requests_total"
_DRAFTED, _WRITTEN = "vllm:spec_decode_num_draft_tokens_total", "vllm:generation_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
_ANSWERS_WITHOUT_KV = 3  # one or two can have outwaited their leases
_ASKED_AT_ONCE = 8


async def fetch(session: aiohttp.ClientSession, url: str | None) -> str:
    """Empty if it cannot be had."""
    if not url:
        return ""
    try:
        async with session.get(f"{url}/metrics", raise_for_status=True) as response:
            return await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""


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


async def cache_hit_shares(session: aiohttp.ClientSession, model: Model, workers: Sequence[Worker]) -> dict[str, float]:
    tokens: Counter[str] = Counter()
    # LMCache counts the tiers below RAM together.
    below_ram = "disk" if not model.shared_cache else "disk or shared" if model.cache and model.cache.disk else "shared"

    async def ask(worker: Worker) -> None:
        engine, cache = await asyncio.gather(fetch(session, worker.url), fetch(session, worker.cache_url))
        tokens["all"] += round(total(engine, PROMPT_TOKENS))
        tokens["engine"] += round(total(engine, PROMPT_TOKENS, source="local_cache_hit"))
        if cache:
            # LMCache also counts a hit for what the engine holds, which is then not loaded.
            loaded = total(engine, PROMPT_TOKENS, source="external_kv_transfer")
            from_below = min(total(cache, TIER_HITS["disk"]), loaded)
            tokens.update({"RAM": round(loaded - from_below), below_ram: round(from_below)})

    await asyncio.gather(*map(ask, workers[:_MAX_ASKED]))
    return {tier: count / all_tokens for tier, count in tokens.items()} if (all_tokens := tokens.pop("all", 0)) else {}


class Acceptance(NamedTuple):
    """Of speculation, since the workers started."""

    share: float  # of the drafted tokens
    rates: list[float]  # as `simulated.acceptRates` has them. The first counts the steps that had no draft too


async def acceptance(session: aiohttp.ClientSession, serving: Serving) -> Acceptance | None:
    workers = [worker for role, pool in serving.workers.items() if role.decodes for worker in pool]
    return acceptance_in(await asyncio.gather(*(fetch(session, worker.url) for worker in workers[:_MAX_ASKED])))


def acceptance_in(pages: Sequence[str]) -> Acceptance | None:
    drafted, written = (sum(total(page, name) for page in pages) for name in (_DRAFTED, _WRITTEN))
    if not drafted:
        return None
    by_position: Counter[int] = Counter()
    for sample in (sample for page in pages for sample in samples(page, _ACCEPTED)):
        by_position[int(sample.labels["position"])] += round(sample.value)
    steps = written - by_position.total()  # each writes one token of its own
    reached = [steps, *(by_position[position] for position in sorted(by_position))]
    rates = [min(accepted / tried, 1) if tried > 0 else 0 for tried, accepted in itertools.pairwise(reached)]
    return Acceptance(by_position.total() / drafted, rates)


def shared_cache_faults(pages: Iterable[str]) -> list[str]:
    """From the pages of workers' cache servers."""
    found = (sample.labels for page in pages for sample in samples(page, SHARED_CACHE_FAULT))
    return sorted({f"{labels['store']}: {labels['cause']}" for labels in found})


async def shared_cache_problem(session: aiohttp.ClientSession, model: Model, serving: Serving) -> str | None:
    """Only the workers can reach the store, so a few of them are asked."""
    urls = [worker.cache_url for pool in serving.workers.values() for worker in pool if worker.cache_url]
    pages = await asyncio.gather(*(fetch(session, url) for url in urls[:_ASKED_AT_ONCE] if model.shared_cache))
    return next(iter(shared_cache_faults(pages)), None)


class Counts(NamedTuple):
    reads: float = 0
    failed_reads: float = 0
    answers: float = 0


class HandoffWatch:
    def __init__(self) -> None:
        self._at_last_read: dict[Worker, Counts] = {}
        self._starved: set[Worker] = set()

    async def problem(self, session: aiohttp.ClientSession, model: Model, serving: Serving) -> str | None:
        workers = [] if model.engine.kind is EngineKind.MOCK else serving.workers.get(Role.DECODE, [])
        self._at_last_read = {worker: self._at_last_read.get(worker, Counts()) for worker in workers}
        self._starved &= set(workers)
        asked = sorted(workers, key=lambda worker: (worker not in self._starved, random.random()))[:_ASKED_AT_ONCE]
        pages = await asyncio.gather(*(fetch(session, worker.url) for worker in asked))
        for worker, page in zip(asked, pages, strict=True):
            if page:
                as_prefill = total(page, _REQUESTS, dynamo_component="prefill")  # before it changed its role
                now = Counts(total(page, READS), total(page, FAILED_READS), total(page, _ANSWERS) - as_prefill)
                self._judge(worker, now, model)
        if not self._starved:
            return None
        return (
            f"{min(self._starved).name} gets no KV from prefill, so each prompt is computed twice. "
            "Look for NIXL's errors in its log, and compare the pools' images, GPUs and `args`"
        )

    def _judge(self, worker: Worker, now: Counts, model: Model) -> None:
        then = self._at_last_read[worker]
        if now.reads != then.reads or now.answers < then.answers:
            self._at_last_read[worker] = now
            self._starved.discard(worker)
            return
        was_meant_to_read = model.router.local_prefill is LocalPrefill.NEVER or now.failed_reads > then.failed_reads
        if was_meant_to_read and now.answers - then.answers >= _ANSWERS_WITHOUT_KV:
            self._starved.add(worker)


async def worker_names(session: aiohttp.ClientSession, workers: Iterable[Worker]) -> dict[int, str]:
    async def numbered(worker: Worker) -> tuple[int, str] | None:
        found = re.search(r'worker_id="([0-9a-f]+)"', await fetch(session, worker.url))
        return (int(found[1], 16), worker.name) if found else None

    return dict(filter(None, await asyncio.gather(*map(numbered, workers))))
