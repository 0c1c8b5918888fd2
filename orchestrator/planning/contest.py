"""Replays candidates, and knows the cheapest that has held so far."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace

from orchestrator.backends.replay.replay import Replay, Replays
from orchestrator.backends.replay.subject import Subject
from orchestrator.errors import InputError
from orchestrator.planning.candidates import Candidate, cause_of, worker_costs
from orchestrator.planning.designs import Designer, Sizes
from orchestrator.planning.search import cheaper_than, cheapest_split, smallest, typical_sizes
from orchestrator.planning.trials import FixedTrials, Trial, run_autoscaled
from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds

_DOUBT = 1.2  # by which an estimate may be too high
_AT_ONCE = 2  # more would be replayed against a ceiling that is about to fall


def cheapest(candidates: Iterable[Candidate]) -> Candidate | None:
    outlays = {candidate: best.outlay for candidate in candidates if (best := candidate.best)}
    return min(outlays, key=outlays.__getitem__, default=None)


def outlay_of(candidate: Candidate | None) -> float:
    return candidate.best.outlay if candidate and candidate.best else math.inf


@dataclass(frozen=True)
class Contest:
    designer: Designer
    replays: Replays
    cores: ProcessPoolExecutor
    hours: float  # of the trace
    report: Callable[[Candidate, Trial], None]

    def replay(self, candidate: Candidate, sizes: Sizes | None = None) -> Replay:
        replay = self.replays.of(self.designer.subject(candidate.design))
        return replace(replay, cluster=replace(replay.cluster, sizes=sizes)) if sizes else replay

    def enter(self, candidate: Candidate, ceiling: float = math.inf) -> None:
        """Fixed pools are tried only at sizes that cost less than the ceiling."""
        if not (subject := self._subject(candidate)):
            return
        budget = subject.goal.gpu_budget or math.inf
        if not candidate.is_autoscaled:
            costs = worker_costs(subject, self.hours)
            cheaper_than(ceiling, self._attempt(candidate), candidate.needs, _bounds(subject), costs, budget)
            return
        if candidate.first and _gpus(subject, candidate.first) > budget:
            candidate.first = None
        trial, history = self.cores.submit(
            run_autoscaled, self.replay(candidate, candidate.first), subject.goal
        ).result()
        candidate.needs = candidate.needs or {role: max(size, 1) for role, size in typical_sizes(history).items()}
        self._note(candidate, trial)

    def search_in_full(self, candidate: Candidate, guess: Sizes) -> None:
        """For fixed pools of which no need is known."""
        if not (subject := self._subject(candidate)):
            return
        attempt, bounds = self._attempt(candidate), _bounds(subject)
        if Role.AGGREGATED in bounds:
            (role,) = bounds
            smallest(lambda size: attempt({role: size}).holds, guess[role], bounds[role])
        else:
            cheapest_split(attempt, guess, bounds, worker_costs(subject, self.hours))
        candidate.needs = candidate.best.pools if candidate.best else guess

    def challenge(self, candidates: Sequence[Candidate], ceiling: float, most: int) -> None:
        """Replays the untried ones, best first, for as long as one might be cheaper than all that have held."""

        def turn(candidate: Candidate) -> None:
            bar = min(outlay_of(cheapest(candidates)), ceiling)
            is_hopeless = candidate.estimate > _DOUBT * bar or candidate.floor >= bar
            if not is_hopeless and sum(bool(other.trials) for other in waiting) < most:
                self.enter(candidate, bar)

        waiting = [candidate for candidate in candidates if not candidate.trials]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(turn, waiting))

    def _subject(self, candidate: Candidate) -> Subject | None:
        try:
            return None if candidate.obstacle else self.designer.subject(candidate.design)
        except InputError as refusal:
            candidate.obstacle = cause_of(refusal)
            return None

    def _attempt(self, candidate: Candidate) -> Callable[[Sizes], Trial]:
        subject = self.designer.subject(candidate.design)

        def note(trial: Trial) -> None:
            is_allowed = _gpus(subject, trial.pools) <= (subject.goal.gpu_budget or math.inf)
            self._note(candidate, trial if is_allowed else replace(trial, holds=False))

        return FixedTrials(self.replay(candidate), subject.targets, self.cores, note)

    def _note(self, candidate: Candidate, trial: Trial) -> None:
        candidate.trials.append(trial)
        self.report(candidate, trial)


def _bounds(subject: Subject) -> dict[Role, Bounds]:
    budget = subject.goal.gpu_budget
    return {
        role: Bounds(floor, max(min(pool.max, budget // pool.gpus), floor) if budget else pool.max, pool.gpus)
        for role, pool in subject.model.pools.by_role().items()
        for floor in [max(pool.min, 1)]
    }


def _gpus(subject: Subject, sizes: Sizes) -> int:
    return sum(sizes[role] * pool.gpus for role, pool in subject.model.pools.by_role().items())
