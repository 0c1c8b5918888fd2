"""Notices decode workers that get no KV from prefill. They compute each prompt again, and nothing else shows it."""

import asyncio
import random
from typing import NamedTuple

import aiohttp

from orchestrator.pools import Role, Serving, Worker
from orchestrator.signals.pages import fetch
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.model import Model
from orchestrator.worker.prometheus import total

READS, FAILED_READS = "vllm:nixl_bytes_transferred_count", "vllm:nixl_num_failed_transfers_total"
_ANSWERS = "vllm:request_success_total"
_ANSWERS_WITHOUT_KV = 3  # one or two can have outwaited their leases
_ASKED_AT_ONCE = 8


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
                self._judge(worker, Counts(*(total(page, name) for name in (READS, FAILED_READS, _ANSWERS))), model)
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
