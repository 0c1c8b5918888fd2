"""A weighted mean whose samples fade."""

import math
from typing import NamedTuple


class Ewma(NamedTuple):
    mean: float = 0.0  # it stays through a time without samples
    weight: float = 0.0

    def added(self, value: float | None, weight: float, keep: float) -> "Ewma":
        """`keep` is the share of the older samples' weight that stays."""
        if value is None or weight <= 0:
            return Ewma(self.mean, self.weight * keep)
        total = self.weight * keep + weight
        return Ewma(self.mean + (value - self.mean) * weight / total, total)

    def followed(self, value: float, elapsed_s: float, memory_s: float) -> "Ewma":
        """For a value that has held for `elapsed_s`."""
        return self.added(value, elapsed_s, kept(elapsed_s, memory_s))


def kept(elapsed: float, memory: float) -> float:
    return math.exp(-elapsed / memory)
