"""What the controller remembers of a model's recent behaviour: its SLIs, and a sample of its engine steps."""

import operator
from collections import defaultdict, deque
from typing import NamedTuple

from orchestrator.pools import Role
from orchestrator.scaling.averages import Ewma, kept
from orchestrator.scaling.capacity import reads_a_prompt
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.misses import late, slow
from orchestrator.scaling.observation import TICK_S, ModelObservation, Step
from orchestrator.scaling.tuning import Tuning

_MEMORY_S = 20
_TUNING = Tuning()
_STALE_WEIGHT = 0.05  # what one request weighs after a minute
_STEPS_KEPT, _STEPS_A_TICK = 4000, 4  # so a large pool's sample still spans a quarter of an hour


class Counts(NamedTuple):
    arrived: float = 0
    answered: float = 0
    missed: float = 0  # an estimate
    failed: float = 0

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*map(operator.sub, self, earlier))


class Slis:
    def __init__(self) -> None:
        self.counts = Counts()  # since this controller began
        self._means: dict[str, Ewma] = defaultdict(Ewma)

    def add(self, seen: ModelObservation, targets: LatencyTargets, unreached: int = 0) -> None:
        """`unreached` requests failed at the gateway, and no frontend has counted them."""
        if not (traffic := seen.trusted_traffic):
            if unreached:
                self.counts = self.counts._replace(failed=self.counts.failed + unreached)
                self._average("attainment_estimate", 0, unreached, TICK_S)
            return
        failed = traffic.failed + unreached
        # A frontend's histogram knows the TTFT misses exactly, and bounds those of ITL.
        share, bound = traffic.ttft_miss_share, 1 if traffic.itl_miss_share is None else traffic.itl_miss_share
        misses = late(traffic, targets.ttft_s, 0, _TUNING) if share is None else share * traffic.measured
        is_mean_slow = (traffic.mean_itl_s or 0) > targets.itl_s
        misses += min(slow(seen, traffic, targets, _TUNING), traffic.measured * max(bound, is_mean_slow))
        misses = min(misses, traffic.measured)
        self.counts = Counts(*map(operator.add, self.counts, (traffic.arrivals, traffic.measured, misses, failed)))
        ended = traffic.measured + failed
        samples = {
            "requests_per_s": (traffic.arrivals / traffic.duration_s, traffic.duration_s),
            "ttft_s": (traffic.mean_ttft_s, traffic.measured),
            "itl_s": (traffic.mean_itl_s, max(traffic.measured, 1)),
            "cached_share": (traffic.cached_share, max(traffic.measured, 1)),
            "attainment_estimate": ((traffic.measured - misses) / ended if ended else None, ended),
        }
        for name, (value, weight) in samples.items():
            self._average(name, value, weight, traffic.duration_s)

    def _average(self, name: str, value: float | None, weight: float, duration_s: float) -> None:
        self._means[name] = self._means[name].added(value, weight, kept(duration_s, _MEMORY_S))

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
        prefill = [step for step, role in new if role.prefills and reads_a_prompt(step) and not step.decode_requests]
        self.prefill += prefill[:_STEPS_A_TICK]
        decoding = [step for step, role in new if role.decodes and step.decode_requests and not step.prefill_tokens]
        self.decoding += decoding[:_STEPS_A_TICK]
        self._last = set(steps)
