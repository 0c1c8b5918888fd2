"""What the controller remembers of a model's recent behaviour: its SLIs, and a sample of its engine steps."""

import operator
from collections import defaultdict, deque
from typing import NamedTuple

from orchestrator.pools import Role
from orchestrator.scaling.observation import TICK_S, ModelObservation, Outcomes, Step
from orchestrator.scaling.state import Ewma, kept

_MEMORY_S = 20
_STALE_WEIGHT = 0.05  # what one request weighs after a minute
_STEPS_KEPT, _STEPS_A_TICK = 4000, 4  # so a large pool's sample still spans a quarter of an hour


class Counts(NamedTuple):
    arrived: float = 0
    answered: float = 0
    judged: float = 0
    missed: float = 0  # of the judged ones, failed ones included
    failed: float = 0

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*map(operator.sub, self, earlier))


class Slis:
    def __init__(self) -> None:
        self.counts = Counts()  # since this controller began
        self._means: dict[str, Ewma] = defaultdict(Ewma)

    def add(self, seen: ModelObservation) -> None:
        """TTFT and attainment are each request's own, as its client saw them. The rest are the frontends' means."""
        traffic, outcomes = seen.trusted_traffic, seen.outcomes or Outcomes()
        news = traffic.arrivals if traffic else 0, outcomes.answered, outcomes.judged, outcomes.missed, outcomes.failed
        self.counts = Counts(*map(operator.add, self.counts, news))
        samples: dict[str, tuple[float | None, float]] = {
            "ttft_s": (outcomes.total_ttft_s / (outcomes.timed or 1), outcomes.timed),
            "attainment_estimate": (1 - outcomes.missed / (outcomes.judged or 1), outcomes.judged),
        }
        if traffic:
            samples["requests_per_s"] = traffic.arrivals / traffic.duration_s, traffic.duration_s
            samples["itl_s"] = traffic.mean_itl_s, max(traffic.measured, 1)
            samples["cached_share"] = traffic.cached_share, max(traffic.measured, 1)
        keep = kept(traffic.duration_s if traffic else TICK_S, _MEMORY_S)
        for name, (value, weight) in samples.items():
            self._means[name] = self._means[name].added(value, weight, keep)

    def recent(self) -> dict[str, float]:
        return {name: mean.mean for name, mean in self._means.items() if mean.weight > _STALE_WEIGHT}


def skew(seen: ModelObservation, role: Role) -> float | None:
    """The busiest worker's load over the mean, in their latest steps."""
    steps = seen.pools[role].steps
    loads = [step.kv_tokens if role.decodes else bool(step.prefill_tokens) + step.queued_prefills for step in steps]
    return max(loads) * len(loads) / sum(loads) if sum(loads) else None


class StepSample:
    def __init__(self, revisions: list[str]) -> None:
        self.revisions = revisions  # others may run on other GPUs
        self.prefill, self.decoding = deque[Step](maxlen=_STEPS_KEPT), deque[Step](maxlen=_STEPS_KEPT)
        self._last: set[Step] = set()

    def add(self, seen: ModelObservation) -> None:
        """A worker shows its latest step until the next has ended."""
        steps = {step: role for role, pool in seen.pools.items() if role is not Role.ENCODE for step in pool.steps}
        new = [(step, role) for step, role in steps.items() if step.duration_s > 0 and step not in self._last]
        prefill = [step for step, role in new if role.prefills and step.has_prefill and not step.decode_requests]
        self.prefill += prefill[:_STEPS_A_TICK]
        decoding = [step for step, role in new if role.decodes and step.decode_requests and not step.prefill_tokens]
        self.decoding += decoding[:_STEPS_A_TICK]
        self._last = set(steps)
