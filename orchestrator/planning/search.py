"""Finds the cheapest candidate that holds, in few replays. It assumes that more workers seldom do harm."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.errors import InputError
from orchestrator.planning.candidates import Candidate, cause_of, worker_costs
from orchestrator.planning.designs import Designer, Sizes
from orchestrator.planning.trials import SAME_COST, FixedTrials, Trial, run_with_headroom
from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds
from orchestrator.scaling.timeline import History
from orchestrator.simulator.replay import Replay, Replays
from orchestrator.simulator.subject import Subject

Try = Callable[[Mapping[Role, int]], Trial]
_AMPLE = 1.5
_LEAST_COVER, _GROWTH, _WORTH_TRYING, _MAX_FAILURES = 0.7, 1.15, 0.985, 4
_DOUBT = 1.2  # by which an estimate may be too high
_MAX_CHALLENGERS, _TRIES_FOR_EACH = 16, 2
_AT_ONCE = 2  # more would be replayed against a ceiling that is about to fall


def typical_sizes(history: History) -> dict[Role, int]:
    """The autoscaler's sizes, averaged over time: a good first guess for fixed ones."""
    changes = list(history.changes)
    spans_s = [later.time_s - earlier.time_s for earlier, later in itertools.pairwise(changes)]
    if not sum(spans_s):
        return {key.role: size for key, size in changes[-1].desired.items()}
    return {
        key.role: round(sum(c.desired[key] * span for c, span in zip(changes, spans_s, strict=False)) / sum(spans_s))
        for key in changes[0].desired
    }


def smallest(holds: Callable[[int], bool], guess: int, bounds: Bounds) -> int | None:
    """Steps away from the guess, ever further, and then halves the gap."""
    fails, passes = bounds.least - 1, bounds.most + 1
    size = min(max(guess, bounds.least), bounds.most)
    step = max(size // 8, 1)
    while passes - fails > 1:
        if holds(size):
            passes = size
        else:
            fails = size
        if passes > bounds.most:
            size = min(size + step, bounds.most)
        elif fails < bounds.least:
            size = max(size - step, bounds.least)
        else:
            size = (fails + passes) // 2
        step *= 2
    return passes if passes <= bounds.most else None


def cheaper_than(
    ceiling: float,
    attempt: Try,
    needs: Mapping[Role, float],
    bounds: Mapping[Role, Bounds],
    costs: Mapping[Role, float],
    gpu_budget: float,
) -> None:
    """For rough `needs`: tries the sizes below the ceiling that cover them best, and lowers it whenever one holds."""

    def total(cell: Mapping[Role, int], each: Mapping[Role, float]) -> float:
        return sum(size * each[role] for role, size in cell.items())

    def cover(cell: Mapping[Role, int]) -> float:
        return min(size / needs[role] for role, size in cell.items())

    axes = (
        {bounds[role].clamp(size) for size in range(int(need * _LEAST_COVER), int(2 * need) + 3, 1 + int(need / 40))}
        for role, need in needs.items()
    )
    gpus = {role: pool.gpus for role, pool in bounds.items()}
    cells = [dict(zip(needs, sizes, strict=True)) for sizes in itertools.product(*axes)]
    cells = [cell for cell in cells if cover(cell) >= _LEAST_COVER and total(cell, gpus) <= gpu_budget]
    aim, failures, equals = 1.0, 0, list[dict[Role, int]]()
    while failures < _MAX_FAILURES and (cells := [cell for cell in cells if total(cell, costs) < ceiling]):
        tried = max(cells, key=lambda cell: (min(cover(cell), aim), -total(cell, costs)))
        if attempt(tried).holds:
            ceiling = total(tried, costs) * _WORTH_TRYING
            equals = [one for one in cells if ceiling <= total(one, costs) <= total(tried, costs) and one is not tried]
        else:
            cells = [cell for cell in cells if any(size > tried[role] for role, size in cell.items())]
            aim, failures = max(aim, cover(tried) * _GROWTH), failures + 1
    if equals:  # another split of the same cost may be the safer one
        attempt(max(equals, key=cover))


def cheapest_split(
    attempt: Try, guess: Mapping[Role, int], bounds: Mapping[Role, Bounds], costs: Mapping[Role, float] | None = None
) -> Trial | None:
    """Finds each pool's least size while the others are ample, then walks up from there in order of cost."""

    def holds_with(others: Mapping[Role, int], role: Role, size: int) -> bool:
        return attempt({**others, role: size}).holds

    def min_beside(others: Mapping[Role, int], role: Role) -> int | None:
        return smallest(partial(holds_with, others, role), guess[role], bounds[role])

    def cost(sizes: Mapping[Role, int]) -> float:
        return sum(size * (costs[role] if costs else bounds[role].gpus) for role, size in sizes.items())

    ample = {role: min(math.ceil(guess[role] * _AMPLE) + 1, bounds[role].most) for role in bounds}
    with ThreadPoolExecutor(8) as threads:
        while not attempt(ample).holds:
            if all(size == bounds[role].most for role, size in ample.items()):
                return None
            ample = {role: min(2 * size, bounds[role].most) for role, size in ample.items()}
        found = threads.map(partial(min_beside, ample), bounds)
        minimum = {role: min(size or ample[role], ample[role]) for role, size in zip(bounds, found, strict=True)}
        ranges = (range(minimum[role], ample[role] + 1) for role in bounds)
        cells = sorted((dict(zip(bounds, sizes, strict=True)) for sizes in itertools.product(*ranges)), key=cost)
        for _, equals in itertools.groupby(cells, cost):
            if holding := [trial for trial in threads.map(attempt, equals) if trial.holds]:
                break
        best = max(holding, key=lambda trial: trial.safety)
        # An ample prefill pool can flood decode, which then looks larger than it must be beside a tight one.
        while holding := [trial for trial in threads.map(attempt, _one_fewer(best.pools, bounds)) if trial.holds]:
            best = min(holding, key=lambda trial: (cost(trial.pools), -trial.safety))
    return best


def _one_fewer(sizes: Mapping[Role, int], bounds: Mapping[Role, Bounds]) -> list[dict[Role, int]]:
    return [{**sizes, role: size - 1} for role, size in sizes.items() if size > bounds[role].least]


def cheapest(candidates: Iterable[Candidate]) -> Candidate | None:
    """Of those that cost the same, the safest. At equal safety that is an autoscaled one, which can grow."""
    bests = {one: best for one in candidates if (best := one.best)}
    lowest = min((best.objective for best in bests.values()), default=0)
    equals = (one for one, best in bests.items() if best.objective <= SAME_COST * lowest)
    return max(equals, key=lambda one: (bests[one].safety, one.is_autoscaled, -bests[one].objective), default=None)


def objective_of(candidate: Candidate | None) -> float:
    return candidate.best.objective if candidate and candidate.best else math.inf


@dataclass(frozen=True)
class Search:
    designer: Designer
    replays: Replays
    heavier: Replays | None  # of the traffic with the headroom
    cores: ProcessPoolExecutor
    hours: float  # of the trace
    report: Callable[[Candidate, Trial], None]
    ceiling: float = math.inf  # what costs more is of no interest

    def replay(self, candidate: Candidate, sizes: Sizes | None = None, replays: Replays | None = None) -> Replay:
        replay = (replays or self.replays).of(self.designer.subject(candidate.design))
        return replace(replay, cluster=replace(replay.cluster, sizes=dict(sizes))) if sizes else replay

    def start(self, candidate: Candidate, sizes: Sizes | None) -> Future[tuple[Trial, History]]:
        usual, goal = self.replay(candidate, sizes), self.designer.subject(candidate.design).goal
        heavier = self.replay(candidate, sizes, self.heavier) if self.heavier else None
        return self.cores.submit(run_with_headroom, usual, heavier, goal, candidate.is_autoscaled, self.ceiling)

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
        trial, history = self.start(candidate, candidate.first).result()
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

    def of_sizes(self, candidates: Sequence[Candidate]) -> None:
        """On the spec's own hardware. Each form's autoscaled run gives a first guess for its fixed pools."""

        def search_one(autoscaled: Candidate, fixed: Candidate) -> None:
            self.enter(autoscaled)
            if autoscaled.needs:
                self.search_in_full(fixed, {role: round(need) for role, need in autoscaled.needs.items()})

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(search_one, candidates[:2], candidates[2:]))

    def enter_one_of_each(self, groups: Sequence[Sequence[Candidate]]) -> None:
        """So that each group gets a replayed figure, even if it cannot win."""
        with ThreadPoolExecutor(len(groups)) as threads:
            for _ in range(_TRIES_FOR_EACH):
                open_ones = (
                    [it for it in group if not (it.trials or it.obstacle)] for group in groups if not cheapest(group)
                )
                list(threads.map(self.enter, {group[0] for group in open_ones if group}))

    def challenge(self, candidates: Sequence[Candidate]) -> None:
        """Replays the untried ones, best first, for as long as one might be cheaper than all that have held."""

        def turn(candidate: Candidate) -> None:
            bar = min(objective_of(cheapest(candidates)) * SAME_COST, self.ceiling)
            is_hopeless = candidate.estimate > _DOUBT * bar or candidate.floor >= bar
            if not is_hopeless and sum(bool(other.trials) for other in waiting) < _MAX_CHALLENGERS:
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

        return FixedTrials(partial(self.start, candidate), note)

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
