"""The words for pools that every layer shares."""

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
