"""What one worker can do, learned from engine steps."""

import math
from collections.abc import Sequence

from orchestrator.scaling.averages import Fading
from orchestrator.scaling.observation import Step


class PrefillSpeed:
    def __init__(self) -> None:
        self._speed = Fading()

    def learn(self, steps: Sequence[Step], keep: float) -> None:
        speeds = [step.prefill_tokens / step.duration_s for step in steps if step.prefill_tokens and step.duration_s]
        # Steps are sampled by time, so the plain mean of their speeds is the throughput of a busy worker.
        self._speed.add(sum(speeds) / len(speeds) if speeds else 0, len(speeds), keep)

    @property
    def tokens_per_s(self) -> float:
        return self._speed.mean or math.inf


class DecodeCurve:
    """A straight line from the KV tokens that a worker holds to the duration of its step."""

    def __init__(self) -> None:
        self.idle_s = self.per_token_s = 0.0
        self._moments = [Fading() for _ in range(4)]

    def learn(self, steps: Sequence[Step], keep: float) -> None:
        points = [(step.kv_tokens, step.duration_s) for step in steps if step.kv_tokens and step.prefill_tokens <= 1]
        if not points:
            return
        sums = [0.0] * 4
        for x, y in points:
            sums[0] += x
            sums[1] += y
            sums[2] += x * x
            sums[3] += x * y
        for moment, total in zip(self._moments, sums, strict=True):
            moment.add(total / len(points), len(points), keep)
        x_mean, y_mean, xx, xy = (moment.mean for moment in self._moments)
        # Points that lie close together say little of the slope. It then leans to a third of the step being KV.
        doubt = (0.02 * x_mean) ** 2
        slope = (xy - x_mean * y_mean + doubt * y_mean / x_mean / 3) / (xx - x_mean**2 + doubt)
        self.per_token_s = min(max(slope, 0), 0.95 * y_mean / x_mean)
        self.idle_s = y_mean - self.per_token_s * x_mean

    def step_s(self, kv_tokens: float) -> float:
        return self.idle_s + self.per_token_s * kv_tokens

    def kv_tokens_at(self, step_s: float) -> float:
        return (step_s - self.idle_s) / self.per_token_s if self.per_token_s else math.inf
