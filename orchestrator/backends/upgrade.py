"""Decides the sizes of a model's revisions, so that an upgrade loses no request and stays within the GPU budget.

Both backends call `plan_revisions` on every pass, with what runs, and carry out the sizes that it gives. It has no I/O
and no clock. The gateway spreads connections evenly over frontends, so each revision gets frontends in proportion to
its ready workers. An old revision's workers outlast its frontends, which may still hold requests.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.pools import WorkerCounts

STUCK = "the upgrade needs room for one more worker in each pool; raise gpuBudget, or lower a pool's min"
_STEPS = 8  # without room for both revisions, this share of the old workers is unavailable at a time
Sizes = dict[str, int]  # by role


@dataclass(frozen=True)
class RevisionState:
    frontends: WorkerCounts
    pools: Mapping[str, WorkerCounts]
    gpus: Mapping[str, int]  # per worker
    wanted: Mapping[str, int]  # if it served all traffic
    minimums: Mapping[str, int]
    # By role, in the pools that are replacing workers within this revision: how many are still to be replaced.
    outdated: Mapping[str, int] = field(default_factory=dict)

    @property
    def serves(self) -> bool:
        return bool(self.frontends.ready) and all(pool.ready for pool in self.pools.values())


@dataclass(frozen=True)
class Attempt:
    """A new revision that has yet to serve. The backend keeps this from one pass to the next."""

    spec: str  # its digest: any change, such as a larger budget, earns another try
    since_s: float
    given_up_for: str | None = None


@dataclass(frozen=True)
class Deadline:
    """What decides whether a new revision is given up."""

    spec: str  # its digest
    timeout_s: float
    now_s: float
    attempt: Attempt | None = None  # as of the last pass
    failure: str | None = None  # why its workers do not start, if that is known


@dataclass
class ReplicaPlan:
    frontends: int
    pools: Sizes


@dataclass(frozen=True)
class Plan:
    new: ReplicaPlan
    old: list[ReplicaPlan]  # in the order of the old revisions
    free_gpus: float
    is_stuck: bool = False
    attempt: Attempt | None = None


def plan_revisions(
    new: RevisionState, olds: Sequence[RevisionState], frontends: int, free_gpus: float, deadline: Deadline
) -> Plan:
    """`new` is the revision that the spec asks for, and `frontends` is how many it should end with."""
    if not olds:
        return _replace_outdated_workers(new, frontends, free_gpus)
    # A model that has scaled to zero wakes for an upgrade, which must show that the new revision can serve.
    new = replace(new, wanted={role: max(size, 1) for role, size in new.wanted.items()})
    plan = _move_to_the_new_revision(new, olds, frontends, free_gpus)
    if new.serves or not any(old.frontends.desired for old in olds):
        return plan
    attempt = _next_attempt(deadline, STUCK if plan.is_stuck else deadline.failure or "its workers did not turn ready")
    if attempt.given_up_for:
        plan = _roll_back(new, olds, frontends, free_gpus)
    return replace(plan, attempt=attempt)


def retire(state: RevisionState) -> ReplicaPlan:
    """Its frontends go first, and its workers once those have finished their requests."""
    holds_requests = state.frontends.desired or state.frontends.draining
    return ReplicaPlan(0, {role: pool.desired if holds_requests else 0 for role, pool in state.pools.items()})


def given_up_message(model: str, cause: str) -> str:
    return f"The upgrade of {model} is given up, and the old pools serve: {cause}"


def as_one_pool(counts: Sequence[WorkerCounts], wanted: int) -> WorkerCounts:
    """The policy sees one pool per role. What an upgrade runs beyond its size counts as draining."""
    ready = min(sum(count.ready for count in counts), wanted)
    surplus = max(sum(count.running for count in counts) - wanted, 0)
    pending = min(sum(count.pending for count in counts), wanted - ready)
    return WorkerCounts(ready, wanted - ready - pending, pending, surplus)


def _move_to_the_new_revision(
    new: RevisionState, olds: Sequence[RevisionState], frontends: int, free_gpus: float
) -> Plan:
    old = _still_serving(olds)

    # The new revision surges as far as the free GPUs allow.
    new_pools, free_gpus = _grow(new, new.wanted, free_gpus)
    lacks_gpus = new_pools != new.wanted
    lacks_room = lacks_gpus or any(pool.pending for pool in new.pools.values())

    # The old one shrinks by the share of traffic that the new one has taken over, and makes way if room is short.
    ready_share = min(1, *(new.pools[role].ready / size for role, size in new.wanted.items()))
    served_share = ready_share if new.frontends.ready else 0
    floors = _floors(old, new_has_served=served_share > 0)
    old_pools = _old_sizes(old, served_share, floors, makes_way=lacks_room)
    if lacks_gpus:  # the GPUs that it frees are the new revision's
        old_pools = {role: min(size, old.pools[role].desired) for role, size in old_pools.items()}
    old_pools, free_gpus = _grow(old, old_pools, free_gpus)

    # A new worker may need more GPUs than one step frees. Then one more old worker goes.
    is_stalled = (new_pools, old_pools) == (_desired(new), _desired(old)) and not _anything_moves(new, olds)
    is_at_floor = all(size <= floors[role] for role, size in old_pools.items())
    if lacks_gpus and is_stalled and not is_at_floor:
        old_pools[max(old_pools, key=lambda role: old_pools[role] - floors[role])] -= 1

    # The old revision is retired once the new one serves everything, or waits only for the old one's last GPUs.
    waits_for_last_gpus = is_at_floor and (is_stalled if lacks_gpus else lacks_room)
    old_is_useless = not old.frontends.desired or not (
        old.frontends.ready or all(pool.ready for pool in old.pools.values())
    )
    is_done = served_share == 1 or (served_share > 0 and waits_for_last_gpus) or old_is_useless

    # Traffic follows the frontends, so there are enough of them to move it in small steps.
    all_frontends = max(frontends, min(_STEPS, *new.wanted.values()))
    new_frontends = frontends if is_done or ready_share == 1 else math.ceil(all_frontends * ready_share)
    old_frontends = max(all_frontends - new.frontends.ready, 1) if served_share else old.frontends.desired

    old_plans = [ReplicaPlan(old_frontends, old_pools) if one is old and not is_done else retire(one) for one in olds]
    is_stuck = lacks_gpus and is_stalled and is_at_floor and not is_done
    return Plan(ReplicaPlan(new_frontends, new_pools), old_plans, free_gpus, is_stuck)


def _floors(old: RevisionState, *, new_has_served: bool) -> Sizes:
    """Until the new revision has shown that it can serve, nothing says that the old one's workers will be replaced."""
    return {role: min(size, 1 if new_has_served else max(old.minimums[role], 1)) for role, size in old.wanted.items()}


def _old_sizes(old: RevisionState, served_share: float, floors: Sizes, *, makes_way: bool) -> Sizes:
    sizes = {}
    for role, wanted in old.wanted.items():
        still_needed = math.ceil(wanted * (1 - served_share))
        max_unavailable = math.ceil(wanted / _STEPS) if makes_way else 0
        sizes[role] = max(still_needed - max_unavailable, floors[role])
    return sizes


def _anything_moves(new: RevisionState, olds: Sequence[RevisionState]) -> bool:
    new_is_changing = new.frontends.starting or any(
        pool.starting or pool.pending or pool.draining for pool in new.pools.values()
    )
    old_is_draining = any(part.draining for old in olds for part in (old.frontends, *old.pools.values()))
    return bool(new_is_changing or old_is_draining)


def _next_attempt(deadline: Deadline, cause: str) -> Attempt:
    last = deadline.attempt
    if not last or last.spec != deadline.spec:
        return Attempt(deadline.spec, deadline.now_s)
    is_overdue = deadline.now_s - last.since_s > deadline.timeout_s
    return replace(last, given_up_for=cause) if is_overdue and not last.given_up_for else last


def _roll_back(new: RevisionState, olds: Sequence[RevisionState], frontends: int, free_gpus: float) -> Plan:
    old = _still_serving(olds)
    pools, free_gpus = _grow(old, old.wanted, free_gpus)
    return Plan(retire(new), [ReplicaPlan(frontends, pools) if one is old else retire(one) for one in olds], free_gpus)


def _replace_outdated_workers(revision: RevisionState, frontends: int, free_gpus: float) -> Plan:
    sizes, is_stuck = dict(revision.wanted), False
    for role, outdated in revision.outdated.items():
        pool, gpus = revision.pools[role], revision.gpus[role]
        max_surge = max(free_gpus // gpus, 0) if free_gpus < math.inf else math.inf
        size = _size_while_replacing(pool, revision.wanted[role], revision.minimums[role], outdated, max_surge)
        if size is None:
            is_stuck = True
        else:
            sizes[role] = size
        free_gpus -= max(sizes[role] - pool.desired, 0) * gpus
    return Plan(ReplicaPlan(frontends, sizes), [], free_gpus, is_stuck)


def _size_while_replacing(pool: WorkerCounts, wanted: int, minimum: int, outdated: int, max_surge: float) -> int | None:
    """Outdated workers leave first when a pool shrinks. None means that there is no room to begin."""
    batch = min(outdated, math.ceil(wanted / _STEPS))
    making_way = max(wanted - batch, minimum, 1)
    if pool.desired > wanted:  # successors have been started
        if pool.pending and making_way < wanted:
            return making_way
        return wanted if pool.ready == pool.desired else min(pool.desired, wanted + batch)
    if pool.draining:  # its GPUs are not free yet
        return int(min(wanted, pool.desired + max_surge))
    if pool.ready < wanted or not batch:
        return wanted
    if max_surge >= 1:
        return wanted + int(min(batch, max_surge))
    return making_way if making_way < wanted else None


def _still_serving(olds: Sequence[RevisionState]) -> RevisionState:
    """Any other is a failed upgrade, or one that was overtaken."""

    def fitness(old: RevisionState) -> tuple[bool, bool, int]:
        ready_workers = min((pool.ready for pool in old.pools.values()), default=0)
        return old.frontends.desired > 0, old.frontends.ready > 0, ready_workers

    return max(olds, key=fitness)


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
