"""Shares a minute's GPU time among the requests that ended in it."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from orchestrator.accounting.record import Record
from orchestrator.accounting.totals import Totals, row_key
from orchestrator.pools import PoolKey, Role
from orchestrator.spec.model import Spec

IDLE = "(idle)"


class _Held(Struct, array_like=True):
    gpu_s: float = 0
    priced_gpu_s: float = 0
    cost: float = 0


class _Side(Struct):
    """A variant's time for reading prompts, or for writing answers, and the tokens that it goes by."""

    held: _Held
    tokens: dict[str, int] = {}  # by row


class GpuTime(Struct):
    reading: dict[str, _Side] = {}  # by variant
    writing: dict[str, _Side] = {}

    def hold(self, gpus: Mapping[PoolKey, int], seconds: float, spec: Spec) -> None:
        """An aggregated worker's time is taken to be half of each kind."""
        for key, count in gpus.items():
            sides = {Role.AGGREGATED: (self.reading, self.writing), Role.DECODE: (self.writing,)}.get(
                key.role, (self.reading,)
            )
            gpu_s, price = count * seconds / len(sides), spec.price(key)
            for held in (side.setdefault(key.model, _Side(_Held())).held for side in sides if count):
                held.gpu_s += gpu_s
                held.priced_gpu_s += 0 if price is None else gpu_s
                held.cost += gpu_s * (price or 0) / 3600

    def use(self, record: Record) -> None:
        key, uncached = row_key(record.client, record.model), max(record.prompt_tokens - record.cached_tokens, 1)
        for side, tokens in ((self.reading, uncached), (self.writing, record.output_tokens)):
            if record.output_tokens:
                used = side.setdefault(record.variant, _Side(_Held())).tokens
                used[key] = used.get(key, 0) + tokens

    def shares(self, spec: Spec) -> Iterator[tuple[str, Totals]]:
        for variant, side in (*self.reading.items(), *self.writing.items()):
            tokens = side.tokens or {row_key(IDLE, spec.public_name(variant) if variant in spec.models else variant): 1}
            total, held = sum(tokens.values()), side.held
            for key, count in tokens.items():
                gpu_ms, priced_ms, cost = (
                    round(x * count / total * 1000) for x in (held.gpu_s, held.priced_gpu_s, held.cost * 1000)
                )
                yield key, Totals(gpu_ms=gpu_ms, priced_gpu_ms=priced_ms, cost_millionths=cost)
