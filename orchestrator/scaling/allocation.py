"""Shares GPUs out by taking workers away in order of the harm that it does, least first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from orchestrator.scaling.averages import Values

Key = TypeVar("Key")
_INCUMBENCY = 1.0
_QUEUE_GROWTH = 3.0


@dataclass(frozen=True)
class Options:
    """The sizes that a pool could have, from `least` up."""

    least: int
    floor: int  # only a short budget takes it below this
    miss_shares: Values
    gpus: int
    requests_per_s: float
    load: float  # in workers

    @property
    def most(self) -> int:
        return self.least + len(self.miss_shares) - 1

    def cut_to(self, wanted: int, current: int, *, may_take: bool) -> "Options":
        """As a short budget sees them. Moving a GPU costs a start-up, so the workers that run count for more."""
        sizes = np.arange(self.least, wanted + 1)
        shares = self.miss_shares[np.minimum(sizes - self.least, len(self.miss_shares) - 1)]
        # A pool that is far too small misses everything at any nearby size, but its queue grows the slower, the larger.
        shares = shares + _QUEUE_GROWTH * np.maximum(self.load / sizes - 1, 0)
        now = shares[min(max(current - self.least, 0), len(shares) - 1)]
        if not may_take:
            shares = np.maximum(shares, now)
        lost = np.maximum(shares - now, 0)
        return replace(self, miss_shares=shares + _INCUMBENCY * lost)

    def miss_share_at(self, size: int) -> float:
        return float(self.miss_shares[min(max(size - self.least, 0), len(self.miss_shares) - 1)])

    def harms(self, down_to: int) -> Values:
        """The added share of misses for each worker taken away, from the top."""
        return np.maximum(np.diff(self.miss_shares[down_to - self.least :][::-1]), 0)


def cheapest(pools: Mapping[Key, Options], allowed_share: float) -> dict[Key, int]:
    """The fewest GPUs for one model. What a pool misses even at its largest is not the others' to make up for."""
    harms = [pool.harms(pool.floor) for pool in pools.values()]
    order, owners = _least_harm_first([harm / pool.gpus for harm, pool in zip(harms, pools.values(), strict=True)])
    unavoidable = sum(pool.miss_shares[-1] for pool in pools.values())
    affordable = np.cumsum(np.concatenate(harms)[order]) <= max(allowed_share - unavoidable, allowed_share / 3)
    return _after_taking(pools, owners[affordable])


def within_budget(pools: Mapping[Key, Options], gpus: int) -> dict[Key, int]:
    """Cuts each pool from its largest option, where the fewest requests suffer per GPU."""
    losses = [pool.harms(pool.least) * pool.requests_per_s / pool.gpus for pool in pools.values()]
    _, owners = _least_harm_first(losses)
    freed = np.array([pool.gpus for pool in pools.values()])[owners]
    surplus = sum(pool.most * pool.gpus for pool in pools.values()) - gpus
    return _after_taking(pools, owners[np.cumsum(freed) - freed < surplus])


def _least_harm_first(harms: list[Values]) -> tuple[Values, Values]:
    # Once most requests miss, one more worker gone looks harmless. It is not: the queue grows all the faster.
    ranks = np.concatenate([np.maximum.accumulate(harm) for harm in harms])
    order = np.argsort(ranks, kind="stable")
    return order, np.repeat(np.arange(len(harms)), [len(harm) for harm in harms])[order]


def _after_taking(pools: Mapping[Key, Options], owners: Values) -> dict[Key, int]:
    taken = np.bincount(owners, minlength=len(pools))
    return {key: pool.most - int(count) for (key, pool), count in zip(pools.items(), taken, strict=True)}
