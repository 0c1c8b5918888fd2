"""How many workers of one kind a trace needs, in milliseconds of arithmetic. It only ranks; replays decide."""

from dataclasses import dataclass

import numpy as np

from orchestrator.backends.replay.replay import longest_request
from orchestrator.backends.replay.subject import Subject
from orchestrator.launch.simulated import ranks_of, simulated_engine
from orchestrator.pools import Role
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.spec.profile import Profile, Values, read_profile
from orchestrator.traffic.trace import Trace

_WINDOW_S = 30  # shorter bursts pass within the targets, or are the few misses that they allow
_BATCHED_TOKENS, _MAX_REQUESTS, _USABLE_KV = 1280, 256, 0.9
_CACHE_HITS = 0.6  # of the tokens that a cache without a limit would have
# Fits to replays: the workers beyond the load, for each root of it, and for aggregated ones a share of it.
_FIXED_SLACK, _SCALED_SLACK, _INTERFERENCE = 0.35, 0.65, 1.1


@dataclass(frozen=True)
class Need:
    """In workers."""

    fixed: float
    scaled: Values  # in each window of time


class Unfit(Exception):
    """No number of these workers meets the targets."""


class Arithmetic:
    def __init__(self, trace: Trace) -> None:
        due_s, self._prompts, self._answers = np.array([request[:3] for request in trace.requests]).T
        self._shared = np.array(trace.shared_tokens)
        self._window_s = min(_WINDOW_S, max(due_s[-1], 1))
        self._windows = (due_s // self._window_s).astype(int)
        self._contexts = self._prompts + self._answers / 2

    def need(self, subject: Subject, role: Role) -> Need:
        """`subject` has split pools of that kind of worker, whichever `role` is asked about."""
        assert subject.model.simulated.profile
        profile, targets = read_profile(subject.model.simulated.profile), subject.targets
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
        width = min(max(round(subject.startup_s / self._window_s), 2), len(loads))
        smooth = np.convolve(loads, np.ones(width) / width, "same")
        fixed = peak + _FIXED_SLACK * np.sqrt(peak * lumpiness)
        return Need(float(fixed), smooth + _SCALED_SLACK * np.sqrt(smooth))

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


def _prefill_s(profile: Profile, tokens: Values) -> Values:
    longest = profile.prompt_tokens[-1]
    seconds: Values = np.interp(tokens, profile.prompt_tokens, profile.prefill_ms) * np.maximum(tokens / longest, 1)
    return seconds / 1000


def _steps_ms(profile: Profile, context: float, held: Values) -> Values:
    column = abs(profile.context_tokens - context).argmin()
    return np.asarray(np.interp(held, profile.held_tokens, profile.step_ms[:, column]))
