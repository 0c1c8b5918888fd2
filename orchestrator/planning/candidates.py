"""Lists every way to serve a trace on the given GPU types, and ranks them by arithmetic before any is replayed."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from orchestrator.errors import InputError
from orchestrator.launch.simulated import ranks_of, simulated_engine
from orchestrator.planning.designs import AGGREGATED, DISAGGREGATED, Design, Designer, Layout, Sizes
from orchestrator.planning.trials import Trial, safest_of_the_cheapest
from orchestrator.pools import Role
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.simulator.replay import longest_request
from orchestrator.simulator.subject import Subject
from orchestrator.sizing.profile import Profile, Values, read_profile
from orchestrator.sizing.speculation import accept_rates, tokens_per_step
from orchestrator.spec.gpus import GPUS
from orchestrator.traffic.trace import Trace

_WINDOW_S = 30  # shorter bursts pass within the targets, or are the few misses that they allow
_BATCHED_TOKENS, _MAX_REQUESTS, _USABLE_KV = 1280, 256, 0.9
_CACHE_HITS = 0.6  # of the tokens that a cache without a limit would have
# Fits to replays: the workers beyond the load, for each root of it, and for aggregated ones a share of it.
_FIXED_SLACK, _SCALED_SLACK, _INTERFERENCE = 0.35, 0.65, 1.1
_TENSOR_PARALLELISMS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Need:
    """In workers."""

    fixed: float
    scaled: Values  # in each window of time


class Unfit(Exception):
    """No number of these workers meets the targets."""


class Arithmetic:
    def __init__(self, trace: Trace, headroom: float = 0) -> None:
        self._headroom = headroom
        due_s, self._prompts, self._answers = np.array([request[:3] for request in trace.requests]).T
        self._shared = np.array(trace.shared_tokens)
        self._window_s = min(_WINDOW_S, max(due_s[-1], 1))
        self._windows = (due_s // self._window_s).astype(int)
        self._contexts = self._prompts + self._answers / 2

    def need(self, subject: Subject, role: Role) -> Need:
        """`subject` has disaggregated pools of that kind of worker, whichever `role` is asked about."""
        profile, targets = _profile_per_token(subject), subject.targets
        engine = simulated_engine(subject.model, Role.DECODE if role.decodes else Role.PREFILL, subject.shape)
        self._rule_out(profile, role, targets, longest_request(subject))
        uncached = self._prompts - _CACHE_HITS * self._shared
        batched = np.maximum(uncached, _BATCHED_TOKENS)
        read_s = uncached / batched * _prefill_s(profile, batched)
        if role is Role.PREFILL:
            worker_s, lumpiness = read_s, min(4 * read_s.mean() / targets.ttft_s, 4)
        else:
            room = _USABLE_KV * engine["num_gpu_blocks"] * engine["block_size"]
            worker_s, lumpiness = self._decoding(profile, targets.itl_s, room, read_s * role.prefills)
        loads = np.bincount(self._windows, worker_s) / self._window_s / ranks_of(engine)
        peak = np.quantile(loads[self._windows], 1 - 2 * (1 - targets.attainment) if targets.attainment > 0.5 else 0)
        peak *= 1 + self._headroom
        width = min(max(round(subject.startup_s / self._window_s), 2), len(loads))
        smooth = np.convolve(loads, np.ones(width) / width, "same")
        fixed = peak + _FIXED_SLACK * np.sqrt(peak * lumpiness)
        return Need(float(fixed), smooth + _SCALED_SLACK * np.sqrt(smooth))

    def why_out_of_reach(self, subject: Subject) -> str | None:
        """Why no number of the subject's own workers meets its targets, if its timings show that."""
        try:
            if subject.model.simulated.profile:
                self._rule_out(_profile_per_token(subject), Role.AGGREGATED, subject.targets, longest_request(subject))
        except Unfit as cause:
            return str(cause)
        return None

    def _rule_out(self, profile: Profile, role: Role, targets: LatencyTargets, longest: int) -> None:
        late_s = _prefill_s(profile, self._prompts - self._shared) * role.prefills
        lone_ms = np.array([_steps_ms(profile, tokens, np.array([tokens]))[0] for tokens in profile.context_tokens])
        slow_s = np.interp(self._contexts, profile.context_tokens, lone_ms) / 1000 * role.decodes * (self._answers > 1)
        if (share := np.mean(self._prompts >= longest)) > 1 - targets.attainment:
            raise Unfit(f"{share:.0%} of the prompts are longer than the {longest:,} tokens that a worker takes")
        for what, seconds, target_s in (("TTFT", late_s, targets.ttft_s), ("ITL", slow_s, targets.itl_s)):
            if (share := np.mean(seconds > target_s)) > 1 - targets.attainment:
                takes = f"up to {1000 * np.quantile(seconds, targets.attainment):,.0f} ms"
                raise Unfit(
                    f"{share:.0%} of the requests miss their {what} even on an idle worker, which takes {takes}"
                )

    def _decoding(self, profile: Profile, itl_s: float, room: float, read_s: Values) -> tuple[Values, float]:
        """Each request's worker-seconds, at the best amount of KV to hold. Prompts take time from the steps."""
        reads = self._answers * self._contexts
        context = reads.sum() / self._answers.sum()
        held = np.linspace(min(context, room), min(room, _MAX_REQUESTS * context), 64)
        step_s = _steps_ms(profile, context, held) / 1000
        spare = np.maximum(1 - step_s / itl_s, 1e-9)
        if read_s.any():
            # The steps are stretched at least by the prompts, and at most to the target.
            totals = np.maximum(read_s.sum() / spare, read_s.sum() + reads.sum() * step_s / held) * _INTERFERENCE
        else:
            totals = np.where((step_s <= itl_s) | (held == held[0]), reads.sum() * step_s / held, np.inf)
        best = totals.argmin()
        work = read_s + reads * step_s[best] / held[best]
        return work * totals[best] / work.sum(), 1 if read_s.any() else 4 * context / held[best]


def _profile_per_token(subject: Subject) -> Profile:
    """With speculation, a step writes several tokens."""
    assert subject.model.simulated.profile
    profile = read_profile(subject.model.simulated.profile)
    return replace(profile, step_ms=profile.step_ms / tokens_per_step(accept_rates(subject.model)))


def _prefill_s(profile: Profile, tokens: Values) -> Values:
    longest = profile.prompt_tokens[-1]
    seconds: Values = np.interp(tokens, profile.prompt_tokens, profile.prefill_ms) * np.maximum(tokens / longest, 1)
    return seconds / 1000


def _steps_ms(profile: Profile, context: float, held: Values) -> Values:
    column = abs(profile.context_tokens - context).argmin()
    return np.asarray(np.interp(held, profile.held_tokens, profile.step_ms[:, column]))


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
        return safest_of_the_cheapest(self.trials)


@dataclass(frozen=True)
class RuledOut:
    layout: Layout
    roles: list[Role]
    reason: str


def ranked(designer: Designer, arithmetic: Arithmetic) -> tuple[list[Candidate], list[RuledOut]]:
    needs: dict[Role, dict[Layout, Need]] = {role: {} for role in (*DISAGGREGATED, *AGGREGATED)}
    reasons: dict[tuple[Layout, str], list[Role]] = {}
    for layout, role in itertools.product(_layouts(designer), needs):
        try:
            needs[role][layout] = arithmetic.need(designer.subject(Design(DISAGGREGATED, (layout, layout))), role)
        except (InputError, Unfit) as refusal:
            reasons.setdefault((layout, cause_of(refusal)), []).append(role)
    candidates = []
    for roles in (DISAGGREGATED, AGGREGATED):
        for layouts in itertools.product(*(needs[role] for role in roles)):
            chosen = {role: needs[role][layout] for role, layout in zip(roles, layouts, strict=True)}
            candidates += _fixed_and_autoscaled(designer, Design(roles, layouts), chosen)
    ruled_out = [RuledOut(layout, roles, reason) for (layout, reason), roles in reasons.items()]
    return sorted(candidates, key=lambda candidate: candidate.estimate), ruled_out


def in_both_forms(designer: Designer) -> list[Candidate]:
    """On the spec's own hardware: the autoscaled ones, and then the fixed ones."""
    candidates = [
        Candidate(Design(roles), is_scaled) for is_scaled in (True, False) for roles in (DISAGGREGATED, AGGREGATED)
    ]
    stated = designer.spec(designer.own)["models"][designer.base.name].get("simulated") or {}
    if stated.get("profile") and len({str(pool.layout) for pool in designer.base.model.pools.by_role().values()}) > 1:
        for candidate in candidates[1::2]:
            candidate.obstacle = "the profile times prompts on workers of another size"
    return candidates


def cause_of(refusal: Exception) -> str:
    """The first of a check's messages, without the key that it names."""
    message = str(refusal).partition("\n")[0].removeprefix(": ")
    return message.partition(": ")[2] if message.startswith("models.") else message


def worker_costs(subject: Subject, hours: float) -> dict[Role, float]:
    """In the unit of a trial's objective. `hours` is the trace's duration."""
    pools = subject.model.pools.by_role()
    return {role: pool.gpus * (subject.prices[role] if subject.prices else hours) for role, pool in pools.items()}


def _layouts(designer: Designer) -> Iterator[Layout]:
    """Tensor parallelism across nodes is slow, so it is tried only until the model fits."""
    for gpu in designer.prices:
        fits = False
        for layout in (Layout(gpu, ways) for ways in _TENSOR_PARALLELISMS):
            if fits and layout.tensor_parallel > GPUS[gpu].per_node:
                break
            yield layout
            with suppress(InputError):
                fits = fits or bool(designer.subject(Design(DISAGGREGATED, (layout, layout))))


def _fixed_and_autoscaled(designer: Designer, design: Design, needs: Mapping[Role, Need]) -> list[Candidate]:
    pools = designer.subject(Design(design.roles, design.layouts[:1] * len(design.roles))).model.pools.by_role()
    fixed = scaled = floor = 0.0
    first = {}
    for (role, need), layout in zip(needs.items(), design.layouts, strict=True):
        pool = pools[role]
        gpus = layout.tensor_parallel * pool.data_parallel * pool.pipeline_parallel
        price, least = designer.prices[layout.gpu] * gpus, max(pool.min, 1)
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
