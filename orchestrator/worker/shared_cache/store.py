"""What the shared tier needs of a store. Every call ends by its deadline, which is on the monotonic clock."""

import time
from collections.abc import Sequence
from typing import Protocol

from orchestrator.shared.worker_api import shared_cache_deadline_s


class Refusal(OSError):
    """The store answers, but not as asked. One that is full may still be read."""


class Store(Protocol):
    """Its methods raise an `OSError` if it fails."""

    name: str  # for messages, so without a password

    def find(self, keys: Sequence[str], deadline_s: float) -> list[bool]:
        """Those that are found count as used."""

    def load(self, key: str, into: memoryview, deadline_s: float) -> bool:
        """Nothing is written to `into` after this has returned, since that memory then goes to other requests."""

    def save(self, key: str, value: memoryview, retention_s: float | None, deadline_s: float) -> None: ...

    def tidy(self, cap_bytes: int | None, retention_s: float | None) -> None:
        """Called again and again, by every worker."""

    def purge(self) -> int:
        """Deletes all of this model's KV, whichever weights it came from. Returns the number of chunks."""


def time_left(deadline_s: float) -> float:
    """For one wait. However large a transfer is, it may not stand still for long."""
    if (left_s := deadline_s - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return min(left_s, shared_cache_deadline_s())
