"""Follows each data-parallel rank's latest engine step and its true KV capacity, on Dynamo's event plane.

They report blocks times block size, but each request also takes blocks for its windows and states.
"""

import asyncio
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import msgspec
from dynamo.llm import FpmEventSubscriber

from orchestrator.pools import Role
from orchestrator.scaling.observation import PoolObservation, Step
from orchestrator.sizing.footprint import Footprint
from orchestrator.sizing.shape import find_shape
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model


def decode_step(payload: bytes) -> Step:
    metrics = msgspec.msgpack.decode(payload)
    scheduled, queued = metrics["scheduled_requests"], metrics["queued_requests"]
    return Step(
        duration_s=metrics["wall_time"],
        prefill_tokens=scheduled["sum_prefill_tokens"],
        decode_requests=scheduled["num_decode_requests"],
        kv_tokens=scheduled["sum_decode_kv_tokens"],
        queued_prefills=queued["num_prefill_requests"],
        queued_decodes=queued["num_decode_requests"],
        queued_kv_tokens=queued["sum_decode_kv_tokens"],
    )


def serving_steps(latest: Mapping[tuple[str, int], bytes], serving_ids: Collection[int]) -> list[Step]:
    """A worker that drains or has died leaves its last step behind, and that is not demand."""
    serving = set(map(str, serving_ids))
    return [decode_step(payload) for (worker, _), payload in latest.items() if worker in serving]


def as_paid_for(pool: PoolObservation, role: Role, engine: EngineKind) -> PoolObservation:
    """Each engine reports some of a decode worker's requests as prefill, although their prompts are read elsewhere."""
    if role is not Role.DECODE:
        return pool

    def corrected(step: Step) -> Step:
        if engine is EngineKind.MOCK:  # each prompt that it is handed counts as read, in no time
            return step._replace(prefill_tokens=0)
        # To vLLM, a request that waits for a slot is a prefill until it has asked for its KV.
        return step._replace(queued_prefills=0, queued_decodes=step.queued_prefills + step.queued_decodes)

    return replace(pool, steps=[corrected(step) for step in pool.steps])


class WorkerSignals:
    def __init__(self, subscriber: FpmEventSubscriber, client: Any) -> None:
        self._subscriber, self._client = subscriber, client
        self._card: dict[str, Any] | None = None

    @classmethod
    async def subscribe(cls, endpoint: Any) -> Self:
        subscriber = FpmEventSubscriber(endpoint)
        subscriber.start_tracking()
        return cls(subscriber, await endpoint.client())

    def added_to(self, pool: PoolObservation) -> PoolObservation:
        steps = [*pool.steps, *serving_steps(self._subscriber.get_recent_stats(), self._client.instance_ids())]
        if self._card is None and (cards := self._subscriber.get_model_cards()):
            self._card = json.loads(next(iter(cards.values())))  # the workers of a pool are alike
        if self._card is None:
            return replace(pool, steps=steps)
        limits = self._card["runtime_config"]
        capacity = (limits["total_kv_blocks"] or 0) * self._card["kv_cache_block_size"]
        return replace(
            pool,
            steps=steps,
            kv_capacity_tokens=capacity or None,
            most_requests=limits["max_num_seqs"],
            ranks=limits["data_parallel_size"],
        )

    def close(self) -> None:
        self._subscriber.shutdown()


class HybridCapacity:
    def __init__(self, model: Model) -> None:
        self.model = model
        # In the background, since it may ask the hub.
        is_real = model.engine.kind is not EngineKind.MOCK
        self.shape = asyncio.create_task(asyncio.to_thread(lambda: find_shape(model) if is_real else None))

    def corrected(self, role: Role, seen: PoolObservation) -> PoolObservation:
        shape, pool = self.shape.done() and self.shape.result(), self.model.pools.by_role().get(role)
        running = sum(step.decode_requests for step in seen.steps)
        if not (shape and pool and running and seen.kv_capacity_tokens):
            return seen
        context = max(sum(step.kv_tokens for step in seen.steps) // running, 1)
        share = Footprint(self.model, pool, shape).full_attention_share(context) or 1
        return replace(seen, kv_capacity_tokens=round(seen.kv_capacity_tokens * share))
