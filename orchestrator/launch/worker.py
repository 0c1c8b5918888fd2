"""A worker's command line, on each engine."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from cache import lmcache
from cache.tiers import EVICTION_WATERMARK
from orchestrator.launch.command import WORKER_PACKAGE, Command, Site, entry_point
from orchestrator.launch.simulated import simulated_engine
from orchestrator.pools import Role
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.spec.shape import ModelShape
from orchestrator.spec.sizing import offload_tiers

# Time for routers to learn that a worker is leaving, before it looks whether it is idle.
UNREGISTER_GRACE_S = 2

_CPU_ARGUMENTS = [
    "--enforce-eager",
    "--max-num-seqs=4",
    "--gpu-memory-utilization=0.1",  # on the CPU this is a share of RAM, which vLLM checks is free
    f"--worker-extension-cls={WORKER_PACKAGE}.quiet_nixl.QuietNixl",
]
_CPU_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "UCX_TLS": "tcp,sm,self",
    "CUDA_VISIBLE_DEVICES": "",
}


@dataclass(frozen=True)
class WorkerPorts:
    system: int  # /health and /metrics
    kv_events: int
    side_channel: int
    step_timings: int
    cache_requests: int
    cache_http: int
    cache_metrics: int
    cache_stats: int  # the little of LMCache's admin API that the controller needs

    @property
    def cache(self) -> lmcache.CachePorts:
        return lmcache.CachePorts(self.cache_requests, self.cache_http, self.cache_metrics)


def worker_command(site: Site, role: Role, ports: WorkerPorts, shape: ModelShape | None = None) -> Command:
    engine, pool = site.model.engine, site.model.pools.by_role()[role]
    options = [f"--drain-timeout={engine.drain_timeout}"]
    if not site.model_path.startswith("/"):
        options.append(f"--fetch={site.model_path}")
    arguments = [f"--disaggregation-mode={'agg' if role is Role.AGGREGATED else role}"]
    environment = site.environment() | {
        "DYN_SYSTEM_PORT": str(ports.system),
        # Without this, /health never turns ready.
        "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
        "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": str(UNREGISTER_GRACE_S),
    }
    if engine.kind is EngineKind.MOCK:
        command = _mocker(site, role, shape, options, arguments)
    else:
        options += _cache_options(site, role, ports)
        if site.model.adapters and role is not Role.ENCODE:
            options.append(f"--adapters={json.dumps(site.model.adapters)}")
        if role is Role.PREFILL:
            options.append("--hands-over-kv")
        options.append(f"--vision={json.dumps(_vision(site.model, role))}")
        arguments += [
            *_vllm_arguments(site, role, ports),
            *_encoding_arguments(site.model, role),
            *engine.args,
            *pool.args,
        ]
        command = entry_point("vllm", options, arguments)
        environment |= _vllm_environment(site, ports)
    return Command(command, environment | engine.env | pool.env)


def _mocker(site: Site, role: Role, shape: ModelShape | None, options: list[str], arguments: list[str]) -> list[str]:
    engine = simulated_engine(site.model, role, shape)
    description = json.dumps({"engine": engine, "dynamo": {"enable_local_indexer": True}})
    return entry_point(
        "mocker",
        # The mocker's own --startup-time takes requests at once, and holds them.
        [*options, f"--delay={site.model.simulated.startup or 0}", "--file", f"extra-engine-args={description}"],
        [
            *arguments,
            f"--endpoint=dyn://{role.endpoint(site.namespace)}",
            f"--model-path={site.model_path}",
            f"--model-name={site.public_name}",
            f"--kv-bytes-per-token={engine['kv_transfer_bytes_per_token']}",
        ],
    )


def _vllm_arguments(site: Site, role: Role, ports: WorkerPorts) -> list[str]:
    engine = site.model.engine
    on_gpu = engine.kind is EngineKind.GPU
    devices = site.model.pools.by_role()[role].gpus if on_gpu else 1
    settings = {
        "model": site.model_path,
        "served-model-name": site.public_name,
        "block-size": engine.block_size,
        "max-model-len": engine.max_model_len,
        "dtype": engine.dtype,
        "kv-cache-dtype": engine.kv_cache_dtype,
        "kv-cache-memory-bytes": engine.kv_cache_size and engine.kv_cache_size // devices,  # vLLM counts per GPU
        "tensor-parallel-size": devices,
        "custom-jinja-template": site.model.chat_template,
        "dyn-tool-call-parser": site.model.tool_call_parser if role.decodes else None,
        # Guided JSON could otherwise go on with whitespace for ever.
        "structured-outputs-config": {"backend": "xgrammar", "disable_any_whitespace": True},
        "prefix-caching-hash-algo": "sha256",
        "kv-events-config": site.router.worker_events(ports.kv_events) if role.prefills else None,
        "kv-transfer-config": _kv_transfer(site.model, role, ports),
    }
    arguments = [
        f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"
        for flag, value in settings.items()
        if value is not None
    ]
    return [*arguments, "--enable-prefix-caching", *([] if on_gpu else _CPU_ARGUMENTS)]


def _vision(model: Model, role: Role) -> dict[str, Any]:
    """The worker applies these if the model's configuration shows a vision model."""
    vision, on_cpu = model.vision, model.engine.kind is EngineKind.CPU
    return {
        "most_images": vision.max_images,
        "most_embeddings": vision.max_embeddings,
        "splits_images": not on_cpu if vision.split_images is None else vision.split_images,
        "is_small": on_cpu,
        "has_encode_pool": model.pools.encode is not None,
        "projectors": {} if role is Role.ENCODE else vision.projectors,
    }


def _encoding_arguments(model: Model, role: Role) -> list[str]:
    if not model.pools.encode:
        return []
    particular = {
        # Its own processor has done both already, and twice would give wrong answers without an error.
        Role.ENCODE: ['--mm-processor-kwargs={"do_rescale": false, "do_normalize": false}'],
        Role.PREFILL: ["--route-to-encoder"],
    }
    return ["--embedding-transfer-mode=nixl-read", *particular.get(role, [])]  # nixl-write takes 8 GiB


def _kv_transfer(model: Model, role: Role, ports: WorkerPorts) -> dict[str, Any] | None:
    device = {"kv_buffer_device": "cpu"} if model.engine.kind is EngineKind.CPU else {}
    connectors = [lmcache.connector(ports.cache, f"{WORKER_PACKAGE}.salted_lmcache")] if model.cache_of(role) else []
    if role in (Role.PREFILL, Role.DECODE):
        connectors.append(
            {"kv_connector": "NixlConnector", "kv_role": "kv_consumer" if role.decodes else "kv_producer"}
        )
    connectors = [connector | device for connector in connectors]
    if len(connectors) < 2:
        return connectors[0] if connectors else None
    both = {"connectors": connectors}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": both, **device}


def _vllm_environment(site: Site, ports: WorkerPorts) -> dict[str, str]:
    environment = {
        "VLLM_HOST_IP": site.address,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": site.address,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports.side_channel),
        "DYN_FORWARDPASS_METRIC_PORT": str(ports.step_timings),
        "VLLM_NO_USAGE_STATS": "1",
        "LMCACHE_TRACK_USAGE": "false",
        "LMCACHE_DISABLE_BANNER": "1",
    }
    if site.address == "127.0.0.1":
        environment |= {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    return environment | _CPU_ENVIRONMENT if site.model.engine.kind is EngineKind.CPU else environment


def _cache_options(site: Site, role: Role, ports: WorkerPorts) -> list[str]:
    tiers, cache = offload_tiers(site.model, role), site.model.cache
    if not tiers or not cache:
        return []
    server = lmcache.server_arguments(tiers, ports.cache, on_gpu=site.model.engine.kind is EngineKind.GPU)
    options = [
        f"--cache-server={json.dumps(server)}",
        f"--cache-http-port={ports.cache_http}",
        f"--cache-stats-port={ports.cache_stats}",
    ]
    if cache.disk:
        options += [
            f"--disk-folder={cache.disk.path / quote(site.name, safe='')}",
            f"--disk-keep-bytes={int(tiers.disk_bytes * EVICTION_WATERMARK)}",
            f"--disk-layout={_disk_layout(site, role)}",
            *([f"--disk-retention={cache.disk.retention}"] if cache.disk.retention else []),
        ]
    return options


def _disk_layout(site: Site, role: Role) -> str:
    """Everything that gives stored KV its meaning. LMCache's own keys cover only some of it."""
    model = site.model
    layout = [
        site.model_path,
        model.engine.model_dump(mode="json", exclude={"drain_timeout", "kv_cache_size", "max_model_len", "image"}),
        model.pools.by_role()[role].gpus,
        model.vision.split_images,
        model.cache and model.cache.disk and model.cache.disk.compression,
    ]
    return hashlib.sha256(json.dumps(layout, sort_keys=True).encode()).hexdigest()[:16]
