"""The words for pools that every layer shares."""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    ENCODE = "encode"
    PREFILL = "prefill"
    DECODE = "decode"
    AGGREGATED = "aggregated"

    @property
    def prefills(self) -> bool:
        return self in (Role.PREFILL, Role.AGGREGATED)

    @property
    def decodes(self) -> bool:
        return self in (Role.DECODE, Role.AGGREGATED)

    def endpoint(self, namespace: str) -> str:
        """Where workers of this role register with Dynamo."""
        return f"{namespace}.{'backend' if self.decodes else self.value}.generate"


MOVABLE = (Role.PREFILL, Role.DECODE)  # between which `roleChange` moves workers
ROLE_CHANGE_S = 3.0  # until a worker serves its new role, as `benchmarks.role_change` measures it, rounded up


class PoolKey(NamedTuple):
    model: str
    role: Role

    def __str__(self) -> str:
        return f"{self.model}/{self.role}"


@dataclass(frozen=True)
class WorkerCounts:
    ready: int = 0
    starting: int = 0
    pending: int = 0  # wanted, but there is no GPU or memory for it yet
    draining: int = 0

    @property
    def desired(self) -> int:
        return self.ready + self.starting + self.pending

    @property
    def running(self) -> int:
        """The workers that occupy GPUs."""
        return self.ready + self.starting + self.draining

    def __add__(self, other: "WorkerCounts") -> "WorkerCounts":
        return WorkerCounts(*map(operator.add, vars(self).values(), vars(other).values()))


class Move(NamedTuple):
    """Workers that change their role."""

    source: Role
    target: Role
    ready: int
    unready: int


def move_towards(sizes: Mapping[Role, int], counts: Mapping[Role, WorkerCounts]) -> Move | None:
    """How every backend brings pools with `roleChange` to their sizes, before it starts or drains a worker.

    A ready worker that one pool gives up goes to the other if that lacks one, even in place of one that is starting.
    """
    for source, target in itertools.permutations(MOVABLE):
        ready = max(min(counts[source].ready - sizes[source], sizes[target] - counts[target].ready), 0)
        in_all = min(counts[source].desired - sizes[source], sizes[target] - counts[target].desired)
        if ready or in_all > 0:
            return Move(source, target, ready, max(in_all - ready, 0))
    return None


class Worker(NamedTuple):
    name: str
    url: str  # of its /health and /metrics
    cache_url: str | None = None


@dataclass(frozen=True)
class Serving:
    """What a backend runs for one model."""

    namespaces: list[str]  # Dynamo's, one for each revision
    frontends: list[str]  # base URLs
    pools: dict[Role, WorkerCounts]
    workers: dict[Role, list[Worker]]  # the ready ones
    served_names: list[str]  # under which its frontends count requests
    batch_frontends: list[str]
    first_startup_s: float | None = None  # of the workers that started before any controller did
    versions: dict[str, str] = field(default_factory=dict)  # what the newest revision took each moving source to mean
    context_tokens: int | None = None  # the model's own limit, where the backend has read it
    # URLs that lead to its ready frontends of each kind even while no controller runs, where the backend has such.
    frontend_service: str | None = None
    batch_service: str | None = None
    waits_for: dict[Role, str] = field(
        default_factory=dict
    )  # what keeps a pool's workers from starting, if it is known
