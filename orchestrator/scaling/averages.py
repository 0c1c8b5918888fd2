"""Averages that forget."""

import math
from typing import Any

from numpy.typing import NDArray

Values = NDArray[Any]


class Fading:
    """A weighted mean whose samples fade. It keeps its value through a time without samples."""

    __slots__ = ("total", "weight")

    def __init__(self) -> None:
        self.total = self.weight = 0.0

    def add(self, value: float, weight: float, keep: float) -> None:
        """`keep` is the share of the older samples' weight that stays."""
        if weight > 0 or self.weight > 1e-9:
            self.total = self.total * keep + value * weight
            self.weight = self.weight * keep + weight

    def follow(self, value: float, elapsed_s: float, memory_s: float) -> float:
        """Add a value that has held for `elapsed_s`, and return the mean over time."""
        self.add(value, elapsed_s, kept(elapsed_s, memory_s))
        return self.mean

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0


def kept(elapsed_s: float, memory_s: float) -> float:
    return math.exp(-elapsed_s / memory_s)
