"""Every way to serve a trace on the given GPU types: those that cannot work, and the rest in order of likely cost."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from orchestrator.backends.replay.subject import Subject
from orchestrator.errors import InputError
from orchestrator.planning.arithmetic import Arithmetic, Need, Unfit
from orchestrator.planning.designs import SPLIT, WHOLE, Design, Designer, Layout, Sizes
from orchestrator.planning.trials import Trial
from orchestrator.pools import Role
from orchestrator.spec.gpus import GPUS

_TENSOR_PARALLELISMS = (1, 2, 4, 8)


@dataclass(eq=False)
class Candidate:
    design: Design
    is_autoscaled: bool
    needs: Mapping[Role, float] = field(default_factory=dict)  # workers, if the pools are fixed
    first: Sizes | None = None  # of autoscaled pools; the spec's if absent
    estimate: float = math.nan  # of its cost for an hour
    floor: float = 0  # the cost of its smallest pools
    trials: list[Trial] = field(default_factory=list)
    obstacle: str | None = None

    @property
    def kind(self) -> str:
        return f"{'autoscaled' if self.is_autoscaled else 'fixed'} {self.design.form}"

    @property
    def best(self) -> Trial | None:
        holding = (trial for trial in self.trials if trial.holds)
        return min(holding, key=lambda trial: (trial.outlay, -trial.attainment), default=None)


@dataclass(frozen=True)
class RuledOut:
    layout: Layout
    roles: list[Role]
    reason: str


def ranked(designer: Designer, arithmetic: Arithmetic) -> tuple[list[Candidate], list[RuledOut]]:
    needs: dict[Role, dict[Layout, Need]] = {role: {} for role in (*SPLIT, *WHOLE)}
    reasons: dict[tuple[Layout, str], list[Role]] = {}
    for layout, role in itertools.product(_layouts(designer), needs):
        try:
            needs[role][layout] = arithmetic.need(designer.subject(Design(SPLIT, (layout, layout))), role)
        except (InputError, Unfit) as refusal:
            reasons.setdefault((layout, cause_of(refusal)), []).append(role)
    candidates = []
    for roles in (SPLIT, WHOLE):
        for layouts in itertools.product(*(needs[role] for role in roles)):
            chosen = {role: needs[role][layout] for role, layout in zip(roles, layouts, strict=True)}
            candidates += _fixed_and_autoscaled(designer, Design(roles, layouts), chosen)
    ruled_out = [RuledOut(layout, roles, reason) for (layout, reason), roles in reasons.items()]
    return sorted(candidates, key=lambda candidate: candidate.estimate), ruled_out


def cause_of(refusal: Exception) -> str:
    """The first of a check's messages, without the key that it names."""
    message = str(refusal).partition("\n")[0].removeprefix(": ")
    return message.partition(": ")[2] if message.startswith("models.") else message


def worker_costs(subject: Subject, hours: float) -> dict[Role, float]:
    """In the unit of a trial's outlay. `hours` is the trace's duration."""
    pools = subject.model.pools.by_role()
    return {role: pool.gpus * (subject.prices[role] if subject.prices else hours) for role, pool in pools.items()}


def _layouts(designer: Designer) -> Iterator[Layout]:
    for gpu in designer.prices:
        yield from (Layout(gpu, ways) for ways in _TENSOR_PARALLELISMS if ways <= GPUS[gpu].per_node)


def _fixed_and_autoscaled(designer: Designer, design: Design, needs: Mapping[Role, Need]) -> list[Candidate]:
    pools = designer.subject(Design(design.roles, design.layouts[:1] * len(design.roles))).model.pools.by_role()
    fixed = scaled = floor = 0.0
    first = {}
    for (role, need), layout in zip(needs.items(), design.layouts, strict=True):
        pool = pools[role]
        price, least = designer.prices[layout.gpu] * layout.tensor_parallel * pool.data_parallel, max(pool.min, 1)
        sizes = np.clip(np.ceil(need.scaled), least, pool.max)
        # Half way to the next whole worker, since the need is rough.
        fixed += price * max((need.fixed + math.ceil(need.fixed)) / 2, least)
        scaled, floor = scaled + price * sizes.mean(), floor + price * pool.min
        first[role] = int(sizes[:3].max())
    peaks = {role: need.fixed for role, need in needs.items()}
    short = next((role for role, need in peaks.items() if need > 1.5 * pools[role].max), None)
    obstacle = short and f"it needs about {peaks[short]:.0f} {short} workers, and the pool's max is {pools[short].max}"
    return [
        Candidate(design, False, peaks, None, fixed, floor, obstacle=obstacle),
        Candidate(design, True, peaks, first, scaled, floor, obstacle=obstacle),
    ]
