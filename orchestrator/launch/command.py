"""A process to run, and what it must know of the place where it runs: its site, and its ports."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Self

from cache import lmcache
from orchestrator.pools import Role
from orchestrator.shared.worker_api import WORKER_PACKAGE
from orchestrator.spec.choices import RouterMode
from orchestrator.spec.gateway import Gateway
from orchestrator.spec.gpus import MAX_GPUS_PER_NODE
from orchestrator.spec.model import Model, Tracing
from router.kv import RouterSettings

# Left alone, these log every request, and every scrape.
_QUIET = (
    "dynamo_llm::http::service::metrics=warn",
    "dynamo_llm::http::service::service_v2=off",
    "dynamo_llm::http::service::openai=error",
    "dynamo_llm::request_trace::integration=error",
    "dynamo_kv_router::scheduling::selector=warn",
    "dynamo_runtime::pipeline::network::ingress::push_handler=warn",
    "dynamo_runtime::discovery::kube=warn",
    "tower_http=off",
    "opentelemetry_sdk=off",  # which would complain of each log line that it cannot export
)
_PER_RANK = ("kv_events", "side_channel", "step_timings")  # each data-parallel rank adds its number to these


@dataclass(frozen=True)
class Command:
    """Arguments for the engine environment's Python."""

    arguments: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Site:
    """One revision of a model, as a backend places it."""

    name: str
    model: Model
    namespace: str
    model_path: str  # a folder, or a source for the worker to fetch
    address: str  # where the other processes reach this one
    discovery: Mapping[str, str]
    gateway: Gateway = field(default_factory=Gateway)
    tracing: Tracing | None = None
    records: str | None = None  # where the controller takes them: HOST:PORT, or a socket's path
    sockets: str = "@"  # how the names of Unix sockets begin. With `@`, all of the network namespace can open them
    settings: str | None = None  # the file with the settings that may change while a process runs
    group_file: str | None = None  # tells a pod its place in a worker that spans nodes. Without it, none does
    shards: Sequence[str] = ()  # the URLs of the Valkey servers that the backend runs for its shared cache

    @property
    def public_name(self) -> str:
        return self.model.variant_of or self.name

    @property
    def served_names(self) -> list[str]:
        return [self.public_name, *self.model.adapters]

    @property
    def router(self) -> RouterSettings:
        return replace(router_settings(self.model), priorities=self.gateway.priorities)

    def spans_nodes(self, role: Role) -> bool:
        return bool(self.group_file) and self.model.pools.by_role()[role].nodes > 1

    def options(self) -> list[str]:
        """Of the entry point, for every process."""
        return [
            f"--drain-timeout={self.model.engine.drain_timeout}",
            *[f"--settings={self.settings}"] * bool(self.settings),
        ]

    def environment(self, component: str) -> dict[str, str]:
        return dynamo_environment(self.address, self.discovery) | {
            **(_tracing_environment(self.tracing, f"{self.name}/{component}") if self.tracing else {}),
            "DYN_NAMESPACE": self.namespace,
            "PYTHONHASHSEED": "0",  # prefixes must hash alike in every process
            "PYTHONUNBUFFERED": "1",
            "DO_NOT_TRACK": "1",
            "DYN_SKIP_SGLANG_LOG_FORMATTING": "1",  # or each start leaves a temporary file
            # The limit on a request's body is the one that counts. A batch of embeddings passes both of these.
            "DYN_MM_MAX_DATA_URL_MB": "1024",
            "DYN_TCP_MAX_MESSAGE_SIZE": str(2**30),
            # Without the second, the router sends an adapter's requests to new workers that lack it.
            **({"DYN_LORA_ENABLED": "true", "DYN_LORA_ALLOCATION_ENABLED": "false"} if self.model.adapters else {}),
        }


def router_settings(model: Model) -> RouterSettings:
    router = model.router
    return RouterSettings(
        router.mode is RouterMode.KV,
        model.engine.block_size,
        router.migration_limit,
        router.queue,
        router.max_waiting,
        router.local_prefill,
        beside_batch=bool(model.batch),
    )


def _tracing_environment(tracing: Tracing, service: str) -> dict[str, str]:
    return {
        "OTEL_EXPORT_ENABLED": "1",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": tracing.endpoint,
        # Dynamo exports log lines along with its spans, and they may quote prompts. Only root could listen here.
        "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": "http://127.0.0.1:1",
        "OTEL_SERVICE_NAME": service,
    }


def dynamo_environment(address: str, discovery: Mapping[str, str]) -> dict[str, str]:
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    logging = {"DYN_LOG": ",".join(("info", *_QUIET)), "DYN_SDK_DISABLE_ANSI_LOGGING": "1", "NO_COLOR": "1"}
    return {**discovery, **dict.fromkeys(hosts, address), **logging}


def entry_point(program: str, options: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Run one of Dynamo's programs through `orchestrator.worker`, which takes the `options`."""
    return ["-m", WORKER_PACKAGE, program, *options, "--", *arguments]


@dataclass(frozen=True)
class WorkerPorts:
    """A worker owns a run of `PORTS_PER_WORKER` ports, which begins with these."""

    system: int  # /health and /metrics
    kv_events: int
    side_channel: int
    step_timings: int
    cache_requests: int
    cache_http: int
    cache_metrics: int
    cache_stats: int  # the little of LMCache's admin API that the controller needs

    def cache(self, sockets: str) -> lmcache.CachePorts:
        return lmcache.CachePorts(self.cache_requests, self.cache_http, self.cache_metrics, sockets)

    def for_ranks(self, ranks: int) -> Self:
        """Several ranks would run into the next port, so theirs move to the rest of the run. The others stay."""
        if ranks == 1:
            return self
        first_free = max(astuple(self)) + 1
        return replace(self, **{name: first_free + index * ranks for index, name in enumerate(_PER_RANK)})


PORTS_PER_WORKER = len(fields(WorkerPorts)) + len(_PER_RANK) * MAX_GPUS_PER_NODE
