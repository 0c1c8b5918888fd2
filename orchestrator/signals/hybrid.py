"""Corrects the KV capacity that workers report for a model with sliding-window or recurrent layers.

They report blocks times block size, but each request also takes blocks for its windows and states.
"""

import asyncio
from dataclasses import replace

from orchestrator.pools import Role
from orchestrator.scaling.observation import PoolObservation
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.footprint import Footprint
from orchestrator.spec.model import Model
from orchestrator.spec.shape import find_shape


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
