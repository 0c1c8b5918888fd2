"""Takes running rollouts forward, from tick to tick."""

from collections.abc import Callable, Mapping

from orchestrator.control.rollout import steps
from orchestrator.control.rollout.steps import Phase, Rollout
from orchestrator.control.slis import Counts, Slis
from orchestrator.pools import PoolKey, Serving
from orchestrator.scaling.goal import Goal
from orchestrator.spec.model import Spec


class Progress:
    def __init__(self, load_of: Callable[[PoolKey], float]) -> None:
        self._load_of = load_of
        # A new controller watches the step in hand from its beginning.
        self._began: dict[Rollout, tuple[float, Counts]] = {}

    def floors(self, rollout: Rollout, spec: Spec, goal: Goal) -> dict[PoolKey, int]:
        family = [key for key in goal.bounds if spec.public_name(key.model) == spec.public_name(rollout.variant)]
        return steps.sizes_for_step(rollout, goal, {key: self._load_of(key) for key in family})

    def advance(
        self, rollout: Rollout, now_s: float, spec: Spec, goal: Goal, serving: Serving, slis: Mapping[str, Slis]
    ) -> Rollout:
        if rollout.phase is Phase.SIZING:
            is_sized = all(
                serving.pools[key.role].ready >= size for key, size in self.floors(rollout, spec, goal).items()
            )
            return steps.after_sizing(rollout, now_s, is_ready=is_sized and bool(serving.frontends))
        counts = slis[rollout.variant].counts
        began_s, before = self._began.setdefault(rollout, (now_s, counts))
        later = steps.after_watching(
            rollout, now_s, now_s - began_s, counts.since(before), goal.targets[rollout.variant]
        )
        if later != rollout:
            del self._began[rollout]
        return later
