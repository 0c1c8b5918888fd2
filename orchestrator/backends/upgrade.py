"""Moves a model from its old revisions to the new one, without ever leaving a frontend short of a pool. No I/O.

A Service or the gateway spreads connections evenly over frontends, so each revision gets them in proportion to its
workers. An old revision's workers outlast its frontends, which may still hold requests.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.pools import WorkerCounts

STUCK = "the upgrade needs room for one more worker in each pool; raise gpuBudget, or lower a pool's min"
_STEPS = 8
Sizes = dict[str, int]


@dataclass(frozen=True)
class RevisionState:
    frontends: WorkerCounts
    pools: Mapping[str, WorkerCounts]
    gpus: Mapping[str, int]  # per worker
    wanted: Mapping[str, int]  # if it served all traffic
    minimums: Mapping[str, int]

    @property
    def serves(self) -> bool:
        return bool(self.frontends.ready) and all(pool.ready for pool in self.pools.values())


@dataclass
class ReplicaPlan:
    frontends: int
    pools: Sizes


@dataclass(frozen=True)
class Step:
    new: ReplicaPlan
    old: list[ReplicaPlan]
    free_gpus: float
    is_stuck: bool = False


def next_step(new: RevisionState, olds: Sequence[RevisionState], frontends: int, free_gpus: float) -> Step:
    if not olds:
        return Step(ReplicaPlan(frontends, dict(new.wanted)), [], free_gpus)
    pools, free_gpus = _grow(new, new.wanted, free_gpus)
    moved = min(min(new.pools[role].ready / size for role, size in new.wanted.items()), 1)
    served = moved if new.frontends.ready else 0
    lacks_gpus = pools != new.wanted
    old = _kept_up(olds)
    is_short = lacks_gpus or any(pool.pending for pool in new.pools.values())
    # Until the new revision has shown that it can serve, nothing says that the old one's workers will be replaced.
    floors = {role: min(size, 1 if served else max(old.minimums[role], 1)) for role, size in old.wanted.items()}
    keep = {
        role: max(math.ceil(size * (1 - served)) - is_short * math.ceil(size / _STEPS), floors[role])
        for role, size in old.wanted.items()
    }
    if lacks_gpus:  # the GPUs that it frees are the new revision's
        keep = {role: min(size, old.pools[role].desired) for role, size in keep.items()}
    kept, free_gpus = _grow(old, keep, free_gpus)
    on_their_way = [pool.starting + pool.pending + pool.draining for pool in new.pools.values()]
    on_their_way += [pool.draining + state.frontends.draining for state in olds for pool in state.pools.values()]
    is_unchanged = (pools, kept) == (_desired(new), _desired(old))
    is_idle = is_unchanged and not any(on_their_way) and not new.frontends.starting
    is_at_floor = all(size <= floors[role] for role, size in kept.items())
    if lacks_gpus and is_idle and not is_at_floor:
        kept[max(kept, key=lambda role: kept[role] - floors[role])] -= 1
    never_served = not old.frontends.ready and not all(pool.ready for pool in old.pools.values())
    waits_for_last = is_at_floor and (is_idle if lacks_gpus else is_short)
    is_done = served == 1 or (served > 0 and waits_for_last) or never_served or not old.frontends.desired
    shares = max(frontends, min(_STEPS, *new.wanted.values()))
    new_frontends = frontends if is_done or moved == 1 else math.ceil(shares * moved)
    old_frontends = max(shares - new.frontends.ready, 1) if served else old.frontends.desired
    plans = [ReplicaPlan(old_frontends, kept) if state is old and not is_done else retire(state) for state in olds]
    return Step(
        ReplicaPlan(new_frontends, pools), plans, free_gpus, lacks_gpus and is_idle and is_at_floor and not is_done
    )


def roll_back(new: RevisionState, olds: Sequence[RevisionState], frontends: int, free_gpus: float) -> Step:
    old = _kept_up(olds)
    pools, free_gpus = _grow(old, old.wanted, free_gpus)
    plans = [ReplicaPlan(frontends, pools) if state is old else retire(state) for state in olds]
    return Step(retire(new), plans, free_gpus)


def replacing(pool: WorkerCounts, wanted: int, minimum: int, outdated: int, spare: float) -> int | None:
    """A pool's next size while its `outdated` workers, which leave first, are replaced within their revision.

    There are GPUs for `spare` more workers. None means that there is no room to begin.
    """
    batch = min(outdated, math.ceil(wanted / _STEPS))
    making_way = max(wanted - batch, minimum, 1)
    if pool.desired > wanted:  # successors have been started
        if pool.pending and making_way < wanted:
            return making_way
        return wanted if pool.ready == pool.desired else min(pool.desired, wanted + batch)
    if pool.draining or pool.ready < wanted or not batch:
        return int(min(wanted, pool.desired + spare)) if pool.draining else wanted
    if spare >= 1:
        return wanted + int(min(batch, spare))
    return making_way if making_way < wanted else None


def retire(state: RevisionState) -> ReplicaPlan:
    holds_requests = state.frontends.desired or state.frontends.draining
    return ReplicaPlan(0, {role: pool.desired if holds_requests else 0 for role, pool in state.pools.items()})


def as_one_pool(counts: Sequence[WorkerCounts], wanted: int) -> WorkerCounts:
    """The policy sees one pool per role. What an upgrade runs beyond its size counts as draining."""
    ready = min(sum(count.ready for count in counts), wanted)
    surplus = max(sum(count.running for count in counts) - wanted, 0)
    pending = min(sum(count.pending for count in counts), wanted - ready)
    return WorkerCounts(ready, wanted - ready - pending, pending, surplus)


def _kept_up(olds: Sequence[RevisionState]) -> RevisionState:
    """Any other is a failed upgrade, or one that was overtaken."""
    return max(
        olds, key=lambda old: (old.frontends.desired > 0, min((pool.ready for pool in old.pools.values()), default=0))
    )


def _desired(state: RevisionState) -> Sizes:
    return {role: state.pools[role].desired for role in state.wanted}


def _grow(state: RevisionState, wanted: Mapping[str, int], free_gpus: float) -> tuple[Sizes, float]:
    """As near to `wanted` as the GPUs allow, with the pools in step."""
    sizes = {role: min(state.pools[role].desired, size) for role, size in wanted.items()}
    while short := [role for role in wanted if sizes[role] < wanted[role]]:
        role = min(short, key=lambda role: sizes[role] / wanted[role])
        if state.gpus[role] > free_gpus:
            break
        sizes[role] += 1
        free_gpus -= state.gpus[role]
    return sizes, free_gpus
