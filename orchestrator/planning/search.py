"""The cheapest fixed pools that hold, in few replays. It takes it that more workers seldom do harm."""

import itertools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from orchestrator.planning.trials import Trial
from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds
from orchestrator.timeline import History

Try = Callable[[Mapping[Role, int]], Trial]
_AMPLE = 1.5
_LEAST_COVER, _GROWTH, _WORTH_TRYING, _MAX_FAILURES = 0.7, 1.15, 0.985, 4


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
    aim, failures = 1.0, 0
    while failures < _MAX_FAILURES and (cells := [cell for cell in cells if total(cell, costs) < ceiling]):
        tried = max(cells, key=lambda cell: (min(cover(cell), aim), -total(cell, costs)))
        if attempt(tried).holds:
            ceiling = total(tried, costs) * _WORTH_TRYING
        else:
            cells = [cell for cell in cells if any(size > tried[role] for role, size in cell.items())]
            aim, failures = max(aim, cover(tried) * _GROWTH), failures + 1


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
        best = max(holding, key=lambda trial: trial.attainment)
        # An ample prefill pool can flood decode, which then looks larger than it must be beside a tight one.
        while holding := [trial for trial in threads.map(attempt, _one_fewer(best.pools, bounds)) if trial.holds]:
            best = min(holding, key=lambda trial: (cost(trial.pools), -trial.attainment))
    return best


def _one_fewer(sizes: Mapping[Role, int], bounds: Mapping[Role, Bounds]) -> list[dict[Role, int]]:
    return [{**sizes, role: size - 1} for role, size in sizes.items() if size > bounds[role].least]
