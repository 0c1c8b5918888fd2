"""The spec's `pools` and `schedule` sections."""

from datetime import UTC, datetime
from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from croniter import CroniterError, croniter
from pydantic import AfterValidator, Field, model_validator

from orchestrator.pools import Role
from orchestrator.spec.gpus import GpuName
from orchestrator.spec.kubernetes import Pod
from orchestrator.spec.section import Count, Environment, Section, Text, Whole
from orchestrator.spec.units import Bytes, PositiveSeconds

MAX_WORKERS, MAX_NODES = 10_000, 64
_LAYOUT = {"gpu", "gpus", "nodes", "data_parallel", "pipeline_parallel", "expert_parallel"}
_MAX_DURATION_S = 31 * 86_400


class Pool(Section):
    min: Annotated[Whole, Field(le=MAX_WORKERS)] = 1
    """Fewest workers. With 0, the pool is emptied after `idleAfter` without a request."""
    max: Annotated[Count, Field(le=MAX_WORKERS)] = 8
    """Most workers. 2 on `cpu`."""
    initial: Annotated[Whole, Field(le=MAX_WORKERS)] | None = None
    """Workers at the start. `min` if absent."""
    gpu: GpuName | None = None
    """The GPU type, such as `l40s`, `h100` or `b200`, or its memory, such as `40Gi`. It sizes the model, picks
    the simulated timings and selects the nodes. If absent, `simulated.gpu`, or else 80 GB is assumed."""
    gpus: Count = 1
    """GPUs per worker, over all its nodes. Tensor parallelism is `gpus` / `dataParallel` / `pipelineParallel`."""
    nodes: Annotated[Count, Field(le=MAX_NODES)] = 1
    """Nodes that one worker spans, as a pod on each. Under `up`, all its GPUs are on this machine."""
    pipeline_parallel: Count = 1
    """Stages that the model's layers are cut into. For an aggregated pool on GPUs."""
    data_parallel: Count = 1
    """Ranks per worker. Each has its own requests, KV cache and copy of the weights, but they share the experts."""
    expert_parallel: bool = False
    """Give each GPU whole experts, instead of a slice of every expert."""
    memory: Bytes | None = None
    """Host memory per worker, on each of its nodes. If absent, what the engine, the RAM tier and `sharedMemory`
    need."""
    shared_memory: Bytes | None = None
    """Size of `/dev/shm` per worker, on each of its nodes. 2Gi per GPU if absent."""
    args: list[Text] = Field(default_factory=list)
    """Extra vLLM arguments for this pool."""
    env: Environment = Field(default_factory=dict)
    """Extra environment for this pool."""
    pod: Pod = Field(default_factory=Pod)
    """Kubernetes only."""

    @property
    def layout(self) -> dict[str, Any]:
        """The keys that describe a worker's GPUs, where they are not the defaults."""
        return self.model_dump(include=_LAYOUT, exclude_defaults=True)

    @property
    def initial_size(self) -> int:
        return self.min if self.initial is None else self.initial

    @property
    def tensor_parallel(self) -> int:
        return max(self.gpus // self.data_parallel // self.pipeline_parallel, 1)

    @property
    def gpus_per_node(self) -> int:
        return max(self.gpus // self.nodes, 1)

    @property
    def ranks_per_node(self) -> int:
        return max(self.data_parallel // self.nodes, 1)


class TimedPool(Pool):
    """A pool whose simulated GPUs have been looked up. No spec can state this."""

    kv_blocks_per_rank: int

    @classmethod
    def of(cls, pool: Pool, gpu: str | None, blocks: int) -> "TimedPool":
        values: dict[str, Any] = vars(pool) | {"gpu": gpu, "kv_blocks_per_rank": blocks}
        return cls.model_construct(**values)


class Pools(Section):
    encode: Pool | None = None
    """Workers that turn images into visual tokens, for Qwen-VL models. Left out on `mock` and in a replay."""
    prefill: Pool | None = None
    """Workers that read prompts."""
    decode: Pool | None = None
    """Workers that write answers."""
    aggregated: Pool | None = None
    """Workers that do both, instead of the other two pools."""

    @model_validator(mode="before")
    @classmethod
    def _named_is_wanted(cls, data: Any) -> Any:
        return {role: {} if pool is None else pool for role, pool in data.items()} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _split_or_aggregated(self) -> Self:
        if not self.aggregated:
            self.prefill = self.prefill or Pool()
            self.decode = self.decode or Pool()
        elif self.prefill or self.decode or self.encode:
            raise ValueError("use either prefill and decode, or aggregated alone")
        return self

    @property
    def max_ranks(self) -> int:
        return max(pool.data_parallel for pool in self.by_role().values())

    def by_role(self) -> dict[Role, Pool]:
        return {role: pool for role in Role if (pool := getattr(self, role))}


def _cron(text: str) -> str:
    if len(text.split()) != 5 and not text.startswith("@"):
        raise ValueError('write five fields, like "0 9 * * 1-5": minute, hour, day, month and weekday')
    try:
        croniter(text, datetime.now(UTC), max_years_between_matches=8).get_next()
    except CroniterError as error:
        raise ValueError(f"this never comes, or is no cron line: {error}") from None
    return text


def _time_zone(name: str) -> str:
    if not (known := {zone.lower(): zone for zone in available_timezones()}.get(name.lower())):
        raise ValueError(f"{name!r:.60} is no time zone; write it like Europe/Berlin or UTC")
    return known


class Floor(Section):
    cron: Annotated[str, Field(max_length=200), AfterValidator(_cron)]
    """When the workers must be ready, like `0 9 * * 1-5`."""
    time_zone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    """Whose clocks `cron` reads, like `Europe/Berlin`."""
    duration: Annotated[PositiveSeconds, Field(le=_MAX_DURATION_S)] = Field(alias="for")
    """How long the floor lasts."""
    min: Annotated[dict[Role, Count], Field(min_length=1)]
    """Fewest workers, by pool."""
