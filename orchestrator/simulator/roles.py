"""Changes of role in a replay. Dynamo's simulator knows only starts, which all take the same time.

So it is given the time of a change as its start-up, and each real start is held back here for the rest of its own.
A worker that changes its role is a new one to the simulator. It arrives with an empty cache, and its old self is billed
until its last answer ends, which stands for the time in which one GPU does both kinds of work.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from orchestrator.pools import ROLE_CHANGE_S, Role, WorkerCounts, move_towards
from orchestrator.scaling.observation import TICK_S, ModelObservation
from orchestrator.simulator.dynamo import Controller


@dataclass
class _Pool:
    ready: int
    due_s: list[float] = field(default_factory=list)  # when each starting worker will be ready, soonest first
    left_behind: int = 0  # old selves that the simulator still drains
    held_back_s: float = 0  # worker-seconds of start-ups that the simulator has not seen


class MovableWorkers:
    """Stands between the simulator and a controller, which sees what a backend would show it."""

    def __init__(self, controller: Controller, sizes: Mapping[Role, int], startup_s: float) -> None:
        self.pools = {role: _Pool(size) for role, size in sizes.items()}
        self._controller, self._startup_s = controller, max(startup_s, ROLE_CHANGE_S)

    def __call__(self, time_s: float, seen: ModelObservation) -> Mapping[Role, int]:
        counts = {role: self._count(role, time_s, seen.pools[role].workers.draining) for role in self.pools}
        pools = {
            role: replace(pool, workers=counts[role], first_startup_s=self._startup_s)
            for role, pool in seen.pools.items()
        }
        sizes = self._controller(time_s, replace(seen, pools=pools))
        if move := move_towards(sizes, counts):
            source, target = self.pools[move.source], self.pools[move.target]
            source.ready, target.ready = source.ready - move.ready, target.ready + move.ready
            source.left_behind += move.ready
            target.due_s = sorted([*target.due_s, *(source.due_s.pop() for _ in range(move.unready))])
        return {role: self._resize(pool, sizes[role], time_s) for role, pool in self.pools.items()}

    def _count(self, role: Role, time_s: float, draining: int) -> WorkerCounts:
        pool = self.pools[role]
        pool.ready += sum(due_s <= time_s for due_s in pool.due_s)
        pool.due_s = [due_s for due_s in pool.due_s if due_s > time_s]
        pool.left_behind = min(pool.left_behind, draining)
        return WorkerCounts(pool.ready, len(pool.due_s), draining=draining - pool.left_behind)

    def _resize(self, pool: _Pool, size: int, time_s: float) -> int:
        """Returns the simulator's size for the pool."""
        pool.ready = min(pool.ready, size)
        pool.due_s = [*pool.due_s, *[time_s + self._startup_s] * size][: size - pool.ready]
        held_back = sum(due_s > time_s + ROLE_CHANGE_S for due_s in pool.due_s)
        pool.held_back_s += held_back * TICK_S
        return size - held_back
