"""Moves a model from its old revisions to the new one, without ever leaving a frontend short of a pool. No I/O.

A Service spreads connections evenly over its pods, so each revision gets frontends in proportion to its workers. An old
revision's workers outlast its frontends, which may still hold requests.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.pools import WorkerCounts

_STEPS = 8
Sizes = dict[str, int]


@dataclass(frozen=True)
class Side:
    """One revision."""

    frontends: WorkerCounts
    pools: Mapping[str, WorkerCounts]
    gpus: Mapping[str, int]  # per worker
    wanted: Mapping[str, int]  # if it served all traffic


@dataclass
class Move:
    frontends: int
    pools: Sizes


@dataclass(frozen=True)
class Step:
    new: Move
    old: list[Move]
    free_gpus: float
    is_stuck: bool = False


def next_step(new: Side, olds: Sequence[Side], frontends: int, free_gpus: float) -> Step:
    if not olds:
        return Step(Move(frontends, dict(new.wanted)), [], free_gpus)
    pools, free_gpus = _grow(new, new.wanted, free_gpus)
    moved = min(min(new.pools[role].ready / size for role, size in new.wanted.items()), 1)
    served = moved if new.frontends.ready else 0
    lacks_gpus = pools != new.wanted
    # Only one old revision is kept up. Any other is a failed upgrade, or one that was overtaken.
    old = max(olds, key=lambda side: (side.frontends.desired > 0, min(pool.ready for pool in side.pools.values())))
    is_short = lacks_gpus or any(pool.pending for pool in new.pools.values())
    keep = {
        role: max(math.ceil(size * (1 - served)) - is_short * math.ceil(size / _STEPS), 1)
        for role, size in old.wanted.items()
    }
    if lacks_gpus:  # the GPUs that it frees are the new revision's
        keep = {role: min(size, old.pools[role].desired) for role, size in keep.items()}
    kept, free_gpus = _grow(old, keep, free_gpus)
    on_their_way = [pool.starting + pool.pending + pool.draining for pool in new.pools.values()]
    on_their_way += [pool.draining + side.frontends.draining for side in olds for pool in side.pools.values()]
    is_unchanged = (pools, kept) == (_desired(new), _desired(old))
    is_idle = is_unchanged and not any(on_their_way) and not new.frontends.starting
    is_least = all(size <= 1 for size in kept.values())
    if lacks_gpus and is_idle and not is_least:
        kept[max(kept, key=kept.__getitem__)] -= 1
    never_served = not old.frontends.ready and not all(pool.ready for pool in old.pools.values())
    waits_for_last = is_least and (is_idle if lacks_gpus else is_short)
    is_done = served == 1 or (served > 0 and waits_for_last) or never_served or not old.frontends.desired
    shares = max(frontends, min(_STEPS, *new.wanted.values()))
    new_frontends = frontends if is_done or moved == 1 else math.ceil(shares * moved)
    old_frontends = max(shares - new.frontends.ready, 1) if served else old.frontends.desired
    moves = [Move(old_frontends, kept) if side is old and not is_done else retire(side) for side in olds]
    return Step(Move(new_frontends, pools), moves, free_gpus, lacks_gpus and is_idle and is_least and not is_done)


def retire(side: Side) -> Move:
    holds_requests = side.frontends.desired or side.frontends.draining
    return Move(0, {role: pool.desired if holds_requests else 0 for role, pool in side.pools.items()})


def _desired(side: Side) -> Sizes:
    return {role: side.pools[role].desired for role in side.wanted}


def _grow(side: Side, wanted: Mapping[str, int], free_gpus: float) -> tuple[Sizes, float]:
    """As near to `wanted` as the GPUs allow, with the pools in step."""
    sizes = {role: min(side.pools[role].desired, size) for role, size in wanted.items()}
    while short := [role for role in wanted if sizes[role] < wanted[role]]:
        role = min(short, key=lambda role: sizes[role] / wanted[role])
        if side.gpus[role] > free_gpus:
            break
        sizes[role] += 1
        free_gpus -= side.gpus[role]
    return sizes, free_gpus
