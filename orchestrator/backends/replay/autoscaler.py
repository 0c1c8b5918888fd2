"""The policy as the simulator's controller."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from orchestrator.pools import PoolKey, Role
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import ModelObservation, Observation
from orchestrator.scaling.policy import Policy
from orchestrator.scaling.tuning import Tuning
from orchestrator.timeline import EventRecorder, History

USUAL_START = datetime(2024, 1, 1, tzinfo=UTC)  # a Monday


class Autoscaler:
    def __init__(
        self,
        goal: Goal,
        sizes: Mapping[Role, int],
        progress: Callable[[float], None] | None = None,
        start_s: float = USUAL_START.timestamp(),
        tuning: Tuning | None = None,
    ) -> None:
        """`start_s` is the trace's first moment on the wall clock, for schedules."""
        (self._name,) = goal.targets
        self._policy, self._progress, self._start_s = Policy(goal, tuning), progress, start_s
        self._recorder = EventRecorder({PoolKey(self._name, role): size for role, size in sizes.items()})
        self._recorder.begin(0)

    @property
    def history(self) -> History:
        return self._recorder.history

    def __call__(self, time_s: float, seen: ModelObservation) -> Mapping[Role, int]:
        decision = self._policy.decide(Observation(self._start_s + time_s, {self._name: seen}))
        self._recorder.decided(time_s, decision)
        self._recorder.counted(time_s, {key: seen.pools[key.role].workers.ready for key in decision})
        if self._progress:
            self._progress(time_s)
        return {key.role: pool.desired for key, pool in decision.items()}
