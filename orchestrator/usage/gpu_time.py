"""Shares each minute's GPU time among the requests that ended in that minute."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from orchestrator.pools import PoolKey, Role
from orchestrator.spec.model import Spec
from orchestrator.usage.schema import MINUTE_S
from orchestrator.usage.totals import Account, Totals

IDLE = "(idle)"


class Held(Struct, array_like=True):
    gpu_s: float = 0
    priced_gpu_s: float = 0
    cost: float = 0

    def add(self, gpu_s: float, price: float | None) -> None:
        self.gpu_s += gpu_s
        if price is not None:
            self.priced_gpu_s += gpu_s
            self.cost += gpu_s * price / 3600

    def share(self, part: float) -> Totals:
        gpu_ms, priced_ms = round(1000 * self.gpu_s * part), round(1000 * self.priced_gpu_s * part)
        return Totals(gpu_ms=gpu_ms, priced_gpu_ms=priced_ms, cost_millionths=round(10**6 * self.cost * part))


class VariantTime(Struct, array_like=True):
    """The GPU time of one variant in one minute."""

    model: str  # its public name
    prefill: Held
    decode: Held


GpuTime = dict[int, dict[str, VariantTime]]  # by the start of the minute, and then by variant


class Holding(NamedTuple):
    """A stretch of time in which each pool held a constant number of GPUs."""

    start_s: float
    end_s: float
    gpus: Mapping[PoolKey, int]
    spec: Spec
    seen_s: float  # from when a controller watched it; before that it is presumed


def add_time(time: GpuTime, holding: Holding) -> None:
    """An aggregated worker's time is taken to be half of each kind."""
    start_s, end_s, gpus, spec, _ = holding
    for minute_s in range(int(start_s // MINUTE_S) * MINUTE_S, math.ceil(end_s), MINUTE_S):
        seconds = min(end_s, minute_s + MINUTE_S) - max(start_s, minute_s)
        for key in (key for key, count in gpus.items() if count):
            blank = VariantTime(spec.public_name(key.model), Held(), Held())
            variant = time.setdefault(minute_s, {}).setdefault(key.model, blank)
            by_role = {Role.AGGREGATED: [variant.prefill, variant.decode], Role.DECODE: [variant.decode]}
            sides = by_role.get(key.role, [variant.prefill])
            for side in sides:
                side.add(gpus[key] * seconds / len(sides), spec.price(key))


def shares(variants: Mapping[str, VariantTime], used: Mapping[Account, Totals]) -> Iterator[tuple[Account, Totals]]:
    """Prefill's time goes by uncached prompt tokens, and decode's by output tokens. `used` is the minute's usage."""
    for name, time in variants.items():
        own = {account: totals for account, totals in used.items() if account.variant == name and totals.tokens > 0}
        prefill = {account: max(totals.prompt_tokens - totals.cached_tokens, 1) for account, totals in own.items()}
        decode = {account: totals.output_tokens for account, totals in own.items() if totals.output_tokens}
        for held, tokens in ((time.prefill, prefill), (time.decode, decode)):
            weights = tokens or {Account(IDLE, time.model, name): 1}
            whole = sum(weights.values())
            for account, weight in weights.items() if held.gpu_s else ():
                yield account, held.share(weight / whole)
