"""The spec's keys, their types and their defaults."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from cache.shared import MEASURED_GB_PER_S, shard_count
from orchestrator.pools import PoolKey, Role
from orchestrator.shared.addresses import http_url
from orchestrator.shared.source_names import MOCK_TOKENIZER, REGISTRY_FORMS, S3, is_well_formed
from orchestrator.spec.choices import (
    Compression,
    DiskVolume,
    EngineKind,
    LocalPrefill,
    RouterMode,
    RouterQueue,
    SpeculationMethod,
)
from orchestrator.spec.gateway import Gateway
from orchestrator.spec.gpus import GpuName, find_gpu
from orchestrator.spec.kubernetes import Kubernetes
from orchestrator.spec.pool import Floor
from orchestrator.spec.pool import Pool as Pool
from orchestrator.spec.pool import Pools as Pools
from orchestrator.spec.section import Count, Environment, Section, SpecPath, Text, Whole, beside_spec
from orchestrator.spec.units import GIB, MIB, Bytes, PositiveSeconds, Seconds, Share, Weight
from router.gateway import MAX_WAKE_S

MAX_DRAFT_TOKENS = 5  # that Dynamo's simulator takes
_OTLP_GRPC_PORT, _OTLP_HTTP_PORT = 4317, 4318


class Tracing(Section):
    endpoint: str
    """An OpenTelemetry collector's OTLP/gRPC address, such as `http://collector:4317`. No TLS."""

    @field_validator("endpoint")
    @classmethod
    def _plain_grpc(cls, endpoint: str) -> str:
        url = urlsplit(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
        if url.scheme not in ("http", "grpc") or not url.hostname or url.path.strip("/") or url.username:
            raise ValueError("write it as http://HOST:4317; for TLS or credentials, put a collector in between")
        if url.port == _OTLP_HTTP_PORT:
            raise ValueError(f"that is OTLP's port for HTTP; spans are sent over gRPC, usually to {_OTLP_GRPC_PORT}")
        return http_url(url.hostname, url.port or _OTLP_GRPC_PORT)


class Targets(Section):
    ttft: PositiveSeconds
    """Longest acceptable time to the first token."""
    itl: PositiveSeconds
    """Longest acceptable mean time between a request's tokens."""
    attainment: Share = 0.95
    """Share of requests that must meet both."""


class Engine(Section):
    kind: EngineKind = EngineKind.GPU
    """What the workers run."""
    block_size: Count = 256
    """Tokens per KV block, for the router, the engines and LMCache alike. 32 on `cpu`."""
    max_model_len: Count | None = None
    """Longest prompt plus answer, in tokens. The model's own limit if absent; 2048 on `cpu`."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Type of the weights. `bfloat16` on `cpu`."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] = "auto"
    """Type of the KV cache."""
    kv_cache_size: Bytes | None = None
    """The engine's own KV cache, per worker. What vLLM finds free on its GPUs if absent.
    On `cpu`, 48Mi or what the longest request needs."""
    drain_timeout: PositiveSeconds = 600.0
    """How long a leaving worker may take to finish its requests."""
    step_timeout: PositiveSeconds = 300.0
    """A worker whose vLLM spends this long on one step has hung, and is replaced. Leave room for kernels that are
    compiled on first use."""
    args: list[Text] = Field(default_factory=list)
    """Extra vLLM arguments for every pool."""
    env: Environment = Field(default_factory=dict)
    """Extra environment for every pool."""
    image: str | None = None
    """Kubernetes only: this model's image, instead of `kubernetes.workerImage`."""

    @model_validator(mode="after")
    def _fit_the_cpu(self) -> Self:
        if self.kind is EngineKind.CPU:
            small = {"block_size": 32, "max_model_len": 2048, "dtype": "bfloat16"}
            for field in small.keys() - self.model_fields_set:
                setattr(self, field, small[field])
        return self


class Router(Section):
    mode: RouterMode = RouterMode.KV
    """`kv` sends a prompt where its prefix is cached."""
    queue: RouterQueue = RouterQueue.SHORTEST_FIRST
    """Which prompt goes next when every worker is busy. `none` leaves the queueing to the workers. `kv` mode only."""
    max_waiting: Count = 512
    """Requests of like length that the router's queue holds for each worker. More get a 503."""
    local_prefill: LocalPrefill = LocalPrefill.NEVER
    """Prompts that a decode worker reads itself: `short` ones whose beginning it has cached, any while prefill is
    `busy`, or `both`. `kv` mode only; a replay ignores it."""
    migration_limit: Annotated[Whole, Field(le=100)] = 3
    """How often a request may move to another worker when its own dies or leaves. With 0, a pool that shrinks can
    fail a request that was just sent to the leaving worker."""


class Disk(Section):
    size: Bytes
    """Cap per worker."""
    path: SpecPath
    """Folder on a fast disk. Each worker takes a subfolder."""
    compression: Compression = Compression.NONE
    """`fp8` halves the files. It is lossy: answers can change after a disk hit."""
    retention: PositiveSeconds | None = None
    """Files are deleted this long after they were written."""
    volume: DiskVolume = DiskVolume.EMPTY_DIR
    """Kubernetes only: what is mounted at `path`. `hostPath` is that folder of the node; `claim` is one per pod."""
    storage_class: str | None = None
    """For `volume: claim`. The cluster's default if absent."""


def _store_url(text: str) -> str:
    url = urlsplit(text.strip() if "://" in text else f"valkey://{text.strip()}")
    with suppress(ValueError):  # a port that is no number
        is_plain = url.port != 0 and re.fullmatch(r"/?\d*", url.path) and not (url.query or url.fragment)
        if url.scheme in ("valkey", "valkeys", "redis", "rediss") and url.hostname and is_plain:
            return url.geturl()
    raise ValueError("write it as valkey://HOST:6379, or valkeys:// for TLS; redis:// and rediss:// work too")


class SharedCache(Section):
    size: Bytes | None = None
    """Of the Valkey that trimtab runs, or the cap of `path`. With `url`, only `check` and replays use it."""
    url: Annotated[Text, AfterValidator(_store_url)] | None = None
    """Your own Valkey or Redis, as `valkey://HOST:6379`, or `valkeys://` for TLS. Not in cluster mode."""
    path: SpecPath | None = None
    """A folder that all workers see."""
    retention: PositiveSeconds | None = None
    """KV is deleted this long after it was written. That of `disk` if absent."""
    shards: Annotated[Count, Field(le=100)] | None = None
    """Valkey servers to spread `size` over. If absent, one for each 4 GiB up to eight, and then one for each 64 GiB."""
    password_secret: str | None = None
    """Kubernetes only: an existing Secret with the password for `url` under `password`."""
    claim: str | None = None
    """Kubernetes only: an existing claim that many pods can write to, which is mounted at `path`."""

    @model_validator(mode="after")
    def _one_store(self) -> Self:
        if self.url and self.path:
            raise ValueError("set either url or path")
        if not (self.size or self.url):
            raise ValueError("set size, which caps the folder" if self.path else "set size, url, or path with size")
        if self.shards and (self.url or self.path):
            raise ValueError("shards is for the Valkey that trimtab runs; remove it, or url and path")
        if (self.password_secret and not self.url) or (self.claim and not self.path):
            raise ValueError("passwordSecret goes with url, and claim with path")
        return self

    @property
    def own_shards(self) -> int:
        """The Valkey servers that trimtab runs."""
        return 0 if self.url or self.path or not self.size else self.shards or shard_count(self.size)


class Cache(Section):
    cpu: Bytes
    """RAM tier per worker, whatever its GPU count. The disk tier is read and written through it."""
    disk: Disk | None = None
    """Disk tier."""
    shared: SharedCache | None = None
    """A tier that all workers share, and that outlives them."""

    @property
    def shared_retention(self) -> float | None:
        return (self.shared and self.shared.retention) or (self.disk and self.disk.retention) or None


def _located(source: str, info: ValidationInfo) -> str:
    if scheme := next((scheme for scheme in REGISTRY_FORMS if source.lower().startswith(scheme)), None):
        if not is_well_formed(source := scheme + source[len(scheme) :]):
            raise ValueError(f"write it as {REGISTRY_FORMS[scheme]}")
        return source
    if url := re.match(r"([A-Za-z][\w+.-]*):/", source):
        if url[1].lower() != "s3":
            raise ValueError(
                f"{url[1]}:// is not supported; give a hub id, a folder, s3://BUCKET/FOLDER, wandb:// or models:/"
            )
        if not re.match(r"..://[\w.-]+(/|$)", source):
            raise ValueError("write it as s3://BUCKET/FOLDER")
        return S3 + source[len(S3) :]
    folder = beside_spec(Path(source), info)
    return str(folder) if info.context and (source.startswith((".", "/", "~")) or folder.is_dir()) else source


Source = Annotated[Text, Field(min_length=1, max_length=4096), AfterValidator(_located)]


class Vision(Section):
    max_images: Count = 32
    """Most images in one request."""
    max_embeddings: Count = 4096
    """Most embeddings in one request."""
    split_images: bool | None = None
    """Whether SmolVLM cuts a large image into tiles, for more detail and many more tokens. Yes, except on `cpu`."""
    projectors: dict[str, Source] = Field(default_factory=dict)
    """Sources of projectors, by the name that a request's tensor has."""


class Batch(Section):
    grows_pools: bool = False
    """Count batch requests as load. If not, a batch takes only what the live traffic leaves."""


class Speculation(Section):
    method: SpeculationMethod
    """Where the drafts come from: the request's own text, the model's own extra layers, or a draft model."""
    tokens: Annotated[Count, Field(le=MAX_DRAFT_TOKENS)] = 3
    """Drafted for each step."""
    draft: Source | None = None
    """For `eagle3`: the draft model that was trained for this one."""

    @model_validator(mode="after")
    def _draft_goes_with_eagle3(self) -> Self:
        if bool(self.draft) != (self.method is SpeculationMethod.EAGLE3):
            raise ValueError(f"{self.method} takes no draft; remove it" if self.draft else "eagle3 needs a draft")
        return self


class Simulated(Section):
    gpu: Text | None = None
    """A GPU such as `l40s`, `h100` or `b200`, whose measured timings and memory are used. Needs the `timings` extra."""
    profile: SpecPath | None = None
    """Step timings, as an `.npz` file in the format of Dynamo's mocker."""
    kv_blocks: Count | None = None
    """KV blocks that a worker holds."""
    kv_bytes_per_token: Count | None = None
    """Size of one token's KV. From the model's configuration if absent."""
    transfer_gb_per_s: float = Field(25.0, gt=0, alias="transferGBps")
    """Speed of the link from prefill to decode, in gigabytes a second."""
    shared_cache_gb_per_s: float = Field(MEASURED_GB_PER_S, gt=0, allow_inf_nan=False, alias="sharedCacheGBps")
    """Speed of the shared cache, in gigabytes a second for all workers together. The default was measured on one
    Valkey."""
    accept_rates: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(max_length=MAX_DRAFT_TOKENS)] = Field(
        default_factory=list
    )
    """With speculation: how often each drafted token is accepted, if all before it were, like `[0.8, 0.6, 0.4]`. If
    absent, those of a recorded profile, or cautious ones for the method."""
    startup: Seconds | None = None
    """How long a worker takes to start. If absent, no time on `mock`, and 90 s in a replay."""
    tokenizer: Source | None = None
    """A hub id or folder whose tokenizer `mock` uses. If absent, that of a `source` folder, or one that trimtab
    makes."""

    @model_validator(mode="after")
    def _one_source_of_timings(self) -> Self:
        if self.gpu and self.profile:
            raise ValueError("set either gpu or profile")
        return self


ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/:@+-]*$", max_length=128)]


class Model(Section):
    source: Source
    """Hub id, folder, `s3://BUCKET/FOLDER`, `wandb://ENTITY/PROJECT/NAME:ALIAS` or MLflow's `models:/NAME@ALIAS`.
    `ID@COMMIT` names a commit, a branch or a tag."""
    targets: Targets
    """The latency SLO."""
    variant_of: str | None = None
    """Another model, under whose name this one answers."""
    weight: Weight = 0
    """A variant's share of that name's requests, like `10%`."""
    engine: Engine = Field(default_factory=Engine)
    pools: Pools = Field(default_factory=Pools)
    role_change: bool = False
    """Lets running workers move between prefill and decode, in seconds. The two pools' workers must be alike."""
    idle_after: PositiveSeconds = 900.0
    """How long the model must have had no request before its pools with `min: 0` are emptied."""
    wake_timeout: Annotated[Seconds, Field(ge=0, le=MAX_WAKE_S)] = 300.0
    """How long a request waits at the gateway for emptied pools to start. It then gets a 503. At most 10m."""
    schedule: Annotated[list[Floor], Field(max_length=100)] = Field(default_factory=list)
    """Floors for load that you know will come."""
    router: Router = Field(default_factory=Router)
    cache: Cache | None = None
    """Offload of KV from the prefill workers. None if absent."""
    speculation: Speculation | None = None
    """Speculative decoding, which writes several tokens in a step. None if absent."""
    adapters: dict[ModelName, Source] = Field(default_factory=dict)
    """LoRA adapters' sources, by the name that clients ask for. Left out on `mock`."""
    batch: Batch | None = None
    """A frontend of its own for `trimtab batch`, behind the gateway, so that the autoscaler can tell it apart."""
    vision: Vision = Field(default_factory=Vision)
    """For a vision model, which is recognised without it."""
    chat_template: SpecPath | None = None
    """A Jinja file, instead of the model's own template."""
    tool_call_parser: Text | None = None
    """One of Dynamo's, such as `hermes`."""
    reasoning_parser: Text | None = None
    """One of Dynamo's, such as `qwen3`. It moves a model's thoughts from `content` to `reasoning_content`."""
    simulated: Simulated = Field(default_factory=Simulated)
    """The hardware that `mock`, `simulate` and `plan` pretend to be."""

    @model_validator(mode="after")
    def _default_bounds(self) -> Self:
        if self.engine.kind is EngineKind.MOCK:
            self.pools.encode, self.adapters = None, {}
        for pool in self.pools.by_role().values():
            if "max" not in pool.model_fields_set:
                usual = 2 if self.engine.kind is EngineKind.CPU else pool.max
                pool.max = max(usual, pool.min, pool.initial_size)
        return self

    @property
    def scales_to_zero(self) -> bool:
        return not all(pool.min for pool in self.pools.by_role().values())

    @property
    def folder(self) -> Path | None:
        """The model's folder, unless it is fetched."""
        return Path(self.source) if self.source.startswith("/") else None

    @property
    def loaded_source(self) -> str:
        """The hub id or folder whose files the workers read."""
        if self.engine.kind is not EngineKind.MOCK:
            return self.source
        return self.simulated.tokenizer or (self.source if self.folder else MOCK_TOKENIZER)

    def part_sources(self) -> dict[str, str]:
        """The sources of the adapters, projectors and draft that the workers load, by their keys in the spec."""
        if self.engine.kind is EngineKind.MOCK:
            return {}
        parts = {"adapters": self.adapters, "vision.projectors": self.vision.projectors}
        found = {f"{key}.{name}": source for key, sources in parts.items() for name, source in sources.items()}
        return found | {"speculation.draft": draft} if (draft := self.speculation and self.speculation.draft) else found

    def sources(self) -> list[str]:
        return [self.loaded_source, *self.part_sources().values()]

    def with_part_sources(self, replacements: Mapping[str, str]) -> Self:
        def replaced(sources: dict[str, str]) -> dict[str, str]:
            return {name: replacements.get(source, source) for name, source in sources.items()}

        vision = self.vision.model_copy(update={"projectors": replaced(self.vision.projectors)})
        speculation = self.speculation
        if speculation and speculation.draft:
            speculation = speculation.model_copy(update=replaced({"draft": speculation.draft}))
        return self.model_copy(
            update={"adapters": replaced(self.adapters), "vision": vision, "speculation": speculation}
        )

    def launched_as(self, role: Role) -> Role:
        """A worker that can change its role needs all that prefill does, whichever role it begins in."""
        return Role.PREFILL if self.role_change and role is Role.DECODE else role

    def cache_of(self, role: Role) -> Cache | None:
        return self.cache if self.launched_as(role).prefills else None

    @property
    def shared_cache(self) -> SharedCache | None:
        """The one that its workers use. Mock workers use none."""
        return self.cache.shared if self.cache and self.engine.kind is not EngineKind.MOCK else None

    @property
    def shard_sizes(self) -> list[int]:
        """In bytes, of each Valkey server that trimtab runs for it."""
        shared = self.shared_cache
        return [(shared.size or 0) // shared.own_shards for _ in range(shared.own_shards)] if shared else []

    def shared_memory_of(self, pool: Pool) -> int:
        usual = {EngineKind.GPU: 2 * GIB * pool.gpus_per_node, EngineKind.CPU: 256 * MIB, EngineKind.MOCK: 0}
        return pool.shared_memory or usual[self.engine.kind]


class Records(Section):
    retention: PositiveSeconds = 7 * 86_400.0
    """How long each request's record is kept. Usage is kept for 400 days, whatever this says."""
    max_size: Bytes = 8 * 2**30
    """Past this, the oldest records go sooner. One takes about 500 bytes, and 8 more for each block of its prompt."""


class Spec(Section):
    gpu_budget: Count | None = None
    """Most GPUs in use at once, over all models. Starting and draining workers count."""
    models: Annotated[dict[ModelName, Model], Field(min_length=1)]
    """The models, by the name that clients ask for."""
    gateway: Gateway = Field(default_factory=Gateway)
    """The one address before all models."""
    prices: dict[GpuName, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Per GPU-hour, by GPU type. A pool of no stated type has the price if there is only one."""
    records: Records = Field(default_factory=Records)
    tracing: Tracing | None = None
    """Sends OpenTelemetry spans of every request."""
    advisory: bool = False
    """Decide and show, but resize nothing. Pins still apply."""
    kubernetes: Kubernetes = Field(default_factory=Kubernetes)
    """Kubernetes only."""
    helm_global: dict[str, Any] = Field({}, alias="global")
    """Helm's. Its `imageRegistry` takes the place of every image's registry."""
    common_labels: dict[str, Text] = Field(default_factory=dict)
    """Kubernetes only: labels for every object and pod. A change replaces the pods, a few at a time."""
    enabled: bool = True
    """Kubernetes only: if false, the chart installs nothing. For use as a subchart."""

    @model_validator(mode="before")
    @classmethod
    def _gateway_may_be_blank(cls, data: Any) -> Any:
        return data | {"gateway": {}} if isinstance(data, dict) and data.get("gateway", {}) is None else data

    def public_name(self, model: str) -> str:
        return self.models[model].variant_of or model

    def shares(self) -> dict[str, dict[str, float]]:
        """Each public name's models, with their shares of its requests."""
        shares = {name: {name: 1.0} for name, model in self.models.items() if not model.variant_of}
        for name, model in self.models.items():
            if model.variant_of:
                shares[model.variant_of][name] = model.weight
                shares[model.variant_of][model.variant_of] = max(
                    shares[model.variant_of][model.variant_of] - model.weight, 0
                )
        return shares

    def pools(self) -> Iterator[tuple[PoolKey, Pool]]:
        for name, model in self.models.items():
            for role, pool in model.pools.by_role().items():
                yield PoolKey(name, role), pool

    def pool(self, key: PoolKey) -> Pool:
        return self.models[key.model].pools.by_role()[key.role]

    def price(self, key: PoolKey) -> float | None:
        """Of one of the pool's GPUs, for an hour."""
        if gpu := self.pool(key).gpu or self.models[key.model].simulated.gpu:
            return self.prices.get(find_gpu(gpu).name)
        return next(iter(self.prices.values())) if len(self.prices) == 1 else None

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)
