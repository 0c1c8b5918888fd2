"""Sizes the pools of one model, as if GPUs were plentiful."""

from collections import defaultdict
from collections.abc import Mapping

from orchestrator.pools import Role
from orchestrator.scaling.allocation import Options, cheapest
from orchestrator.scaling.averages import kept
from orchestrator.scaling.decision import PoolDecision, Reason
from orchestrator.scaling.demand import Moment, share_ttft
from orchestrator.scaling.goal import Bounds, LatencyTargets
from orchestrator.scaling.misses import itl_misses, ttft_misses
from orchestrator.scaling.observation import ModelObservation
from orchestrator.scaling.pool import PoolModel
from orchestrator.scaling.requests import RecentRequests
from orchestrator.scaling.shrinking import Shrinking
from orchestrator.scaling.trust import trusted_traffic

_WAIT_PER_MISS = 0.3  # of the TTFT target
_USUAL_STARTUP_S = 90.0  # until one has been seen
_LEAST_PACE_S = 10.0
_PLANS_PER_PACE = 15
_AIM = 0.8  # of the misses that the target allows; the rest is for what nobody foresees
_LEDGER_MEMORY, _LEDGER_PAYBACK = 40, 8  # paces
_ALLOWANCE_RANGE = (1.0, 3.0)
_USUAL_ALLOWANCE = 1.4
_SHRINK_STRICTNESS = 0.85


class ModelScaler:
    def __init__(self, targets: LatencyTargets, roles: list[Role]) -> None:
        self.options: dict[Role, Options] = {}
        self.targets, self.roles = targets, roles
        self._planned_for: Mapping[Role, Bounds] = {}
        self._pools = {role: PoolModel(role, targets) for role in roles}
        self._requests = RecentRequests()
        self._misses: dict[Role, float] = defaultdict(float)  # since the last plan
        self._credit = self._served = 0.0
        self._unplanned_s = self._unbroken_s = 0.0
        self._waited_s = 0.0
        self._shrinking: dict[Role, Shrinking] = {}
        self._grow_to: dict[Role, int] = {}
        self._shrink_to: dict[Role, int] = {}

    def decide(self, time_s: float, seen: ModelObservation, bounds: Mapping[Role, Bounds]) -> dict[Role, PoolDecision]:
        for role, pool in self._pools.items():
            pool.startup.observe(time_s, seen.pools[role].workers)
            if role not in self._shrinking:
                self._shrinking[role] = Shrinking(seen.pools[role].workers.desired)
        if not (traffic := trusted_traffic(seen)):
            self._unbroken_s = 0
            detail = "" if any(pool.workers.ready for pool in seen.pools.values()) else "no worker is ready yet"
            return {
                role: PoolDecision(pool.workers.desired, Reason.NO_METRICS, detail) for role, pool in seen.pools.items()
            }
        now = Moment(time_s, max(*map(self._startup_s, self._pools), _LEAST_PACE_S), traffic, self._requests)
        self._learn(seen, now)
        if bounds != self._planned_for or self._unplanned_s >= now.pace_s / _PLANS_PER_PACE:
            self._plan(seen, now, bounds)
        return {role: self._size(role, seen, now, bounds[role]) for role in self._pools}

    def expected_load(self, role: Role) -> float:
        return self._pools[role].outlook.expected if role in self._pools else 0

    def _startup_s(self, role: Role) -> float:
        learned = (pool.startup.learned_s for pool in (self._pools[role], *self._pools.values()))
        return next((seconds for seconds in learned if seconds is not None), _USUAL_STARTUP_S)

    def _learn(self, seen: ModelObservation, now: Moment) -> None:
        elapsed_s = now.traffic.duration_s
        self._unplanned_s += elapsed_s
        self._unbroken_s += elapsed_s
        self._requests.learn(now.traffic, sum(pool.backlog for pool in seen.pools.values()), now.pace_s)
        for role, pool in self._pools.items():
            pool.observe(seen.pools[role], now)
            pool.backlog = 0
        share_ttft((pool.demand for pool in self._pools.values()), self.targets.ttft_s)
        reader = next(role for role in self._pools if role.prefills)
        writer = next(role for role in self._pools if role.decodes)
        # When decode is full, prefill cannot hand its KV over, and the queue forms in front of the wrong pool.
        culprit = writer if self._pools[writer].demand.is_full else reader
        for role, pool_seen in seen.pools.items():
            self._pools[culprit if role is reader else role].backlog += (
                pool_seen.router_backlog if now.traffic.shares_workers else pool_seen.backlog
            )
        backlog = sum(pool.backlog for pool in self._pools.values())
        late = ttft_misses(now.traffic, self.targets.ttft_s, self._pools[reader].demand.seconds_per_request)
        slow = itl_misses(now.traffic, self.targets.itl_s, seen.pools[writer].steps)
        # More workers do nothing for a request that did not wait, so only so many misses count as waiting explains.
        self._waited_s = self._waited_s * kept(elapsed_s, now.pace_s) + backlog * elapsed_s
        explained = min(late, self._waited_s / (_WAIT_PER_MISS * self.targets.ttft_s))
        self._waited_s -= explained * _WAIT_PER_MISS * self.targets.ttft_s
        self._misses[max([culprit, *self._pools], key=lambda role: self._pools[role].backlog)] += explained
        self._misses[writer] += slow
        keep = kept(elapsed_s, _LEDGER_MEMORY * now.pace_s)
        allowed = _AIM * (1 - self.targets.attainment) * now.traffic.measured
        self._credit = self._credit * keep + allowed - min(late + slow, now.traffic.measured)

    def _allowed_share(self, pace_s: float) -> float:
        """Misses saved so far may be spent, and misses overspent are saved up again."""
        limit = 1 - self.targets.attainment
        if any(pool.demand.out_of_reach for pool in self._pools.values()):
            self._credit = 0
        coming = max(self._requests.per_s * _LEDGER_PAYBACK * pace_s, 100)
        return limit * min(
            max(_USUAL_ALLOWANCE + self._credit / coming / limit, _ALLOWANCE_RANGE[0]), _ALLOWANCE_RANGE[1]
        )

    def _plan(self, seen: ModelObservation, now: Moment, bounds: Mapping[Role, Bounds]) -> None:
        for role, pool in self._pools.items():
            ahead_s = self._startup_s(role) + now.pace_s / _PLANS_PER_PACE
            pool.plan(now, self._unplanned_s, self._misses.pop(role, 0), ahead_s)
            self.options[role] = pool.options(bounds[role], self._requests.per_s)
        allowed = self._allowed_share(now.pace_s)
        self._grow_to = cheapest(self.options, allowed)
        for role, needed in cheapest(self.options, allowed * _SHRINK_STRICTNESS).items():
            size = seen.pools[role].workers.desired
            self._shrink_to[role] = self._shrinking[role].least_size(
                now.time_s, self._unplanned_s, now.pace_s, self._pools[role].outlook.expected, needed, size
            )
        self._unplanned_s, self._planned_for = 0, bounds
        self._answer_a_surge(seen, now, bounds)

    def _answer_a_surge(self, seen: ModelObservation, now: Moment, bounds: Mapping[Role, Bounds]) -> None:
        waiting = sum(pool.backlog for pool in self._pools.values())
        rate = self._requests.latest_per_s
        # A queue that is longer than the target overrides the outlook, for every pool that its requests will pass.
        # It is not remembered: if it clears before the new workers are ready, they are called off.
        if waiting > max(rate * self.targets.ttft_s / 2, 3):
            for role, pool in self._pools.items():
                size = pool.surge_size(rate, waiting, seen.pools[role].workers.ready, self._startup_s(role), now.pace_s)
                self._grow_to[role] = min(max(self._grow_to[role], size), bounds[role].most)

    def _size(self, role: Role, seen: ModelObservation, now: Moment, bounds: Bounds) -> PoolDecision:
        pool, workers = self._pools[role], seen.pools[role].workers
        current, wanted = workers.desired, self._grow_to[role]
        if wanted > current:
            missing = pool.missing.mean > 1 - self.targets.attainment
            return PoolDecision(wanted, Reason.MISSED_TARGET if missing else Reason.LOAD, pool.describe())
        keep = max(wanted, self._shrink_to[role])
        is_calm = not any(pool.backlog for pool in self._pools.values()) and self._unbroken_s >= now.pace_s / 3
        # A worker that has not reported may be the busiest.
        all_reported = len(seen.pools[role].steps) >= workers.ready * seen.pools[role].ranks
        has_room = all_reported and pool.load <= min(keep, workers.ready)
        if keep < current and is_calm and has_room:
            return PoolDecision(keep, Reason.SPARE, pool.describe_outlook())
        if pool.demand.out_of_reach:
            return PoolDecision(current, Reason.OUT_OF_REACH, pool.demand.out_of_reach)
        if current >= bounds.most and self.options[role].miss_share_at(current) > 1 - self.targets.attainment:
            return PoolDecision(current, Reason.AT_MAX, pool.describe())
        return PoolDecision(current, Reason.STEADY)
