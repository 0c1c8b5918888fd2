"""vLLM's arguments and environment, on the CPU and on GPUs."""

import json
from typing import Any

from cache import lmcache
from orchestrator.launch.command import Site, WorkerPorts
from orchestrator.pools import Role
from orchestrator.shared.worker_api import WORKER_PACKAGE
from orchestrator.sizing.memory import compile_jobs
from orchestrator.sizing.pairing import common_backend
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.model import Model

_CPU_ARGUMENTS = [
    "--enforce-eager",
    "--max-num-seqs=4",
    "--gpu-memory-utilization=0.1",  # on the CPU this is a share of RAM, which vLLM checks is free
    f"--worker-extension-cls={WORKER_PACKAGE}.cpu_patches.CpuPatches",
]
_CPU_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The model then runs in the engine's own process, as on one GPU. A process of its own only serves to bind threads.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "UCX_TLS": "tcp,sm,self",
    "CUDA_VISIBLE_DEVICES": "",
    # Even when eager, vLLM builds its sampler on first use: that stalls a request, or fails without a C++ compiler.
    "TORCH_COMPILE_DISABLE": "1",
}


def vllm_arguments(site: Site, role: Role, ports: WorkerPorts) -> list[str]:
    engine, pool = site.model.engine, site.model.pools.by_role()[role]
    on_gpu = engine.kind is EngineKind.GPU
    tensor_parallel = pool.tensor_parallel if on_gpu or site.spans_nodes(role) else 1
    devices = tensor_parallel * pool.data_parallel * pool.pipeline_parallel
    ports = ports.for_ranks(site.model.pools.max_ranks)
    prefills_locally = role is Role.DECODE and site.model.router.local_prefill is not LocalPrefill.NEVER
    may_decode = role.decodes or site.model.role_change
    settings = {
        "model": site.model_path,
        "served-model-name": site.public_name,
        "block-size": engine.block_size,
        "max-model-len": engine.max_model_len,
        "dtype": engine.dtype,
        "kv-cache-dtype": engine.kv_cache_dtype,
        "kv-cache-memory-bytes": engine.kv_cache_size and engine.kv_cache_size // devices,  # vLLM counts per GPU
        "attention-backend": common_backend(site.model) if on_gpu and role is not Role.ENCODE else None,
        "tensor-parallel-size": tensor_parallel,
        "pipeline-parallel-size": pool.pipeline_parallel if pool.pipeline_parallel > 1 else None,
        "data-parallel-size": pool.data_parallel if pool.data_parallel > 1 else None,
        "custom-jinja-template": site.model.chat_template,
        "dyn-tool-call-parser": site.model.tool_call_parser if may_decode else None,
        "dyn-reasoning-parser": site.model.reasoning_parser if may_decode else None,
        # Guided JSON could otherwise go on with whitespace for ever.
        "structured-outputs-config": {"backend": "xgrammar", "disable_any_whitespace": True},
        "scheduler-cls": f"{WORKER_PACKAGE}.scheduler.InstrumentedScheduler",
        "scheduling-policy": "priority",  # in order of arrival, where all have the same
        "prefix-caching-hash-algo": "sha256",
        "kv-events-config": site.router.worker_events(ports.kv_events, site.sockets)
        if role.prefills or prefills_locally
        else None,
        "kv-transfer-config": _kv_transfer(site, role, ports),
    }
    arguments = [
        f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"
        for flag, value in settings.items()
        if value is not None
    ]
    if pool.expert_parallel:
        arguments.append("--enable-expert-parallel")
    return [*arguments, "--enable-prefix-caching", *([] if on_gpu else _CPU_ARGUMENTS)]


def vision_settings(model: Model, role: Role) -> dict[str, Any]:
    """The worker applies these if the model's configuration shows a vision model."""
    vision, on_cpu = model.vision, model.engine.kind is EngineKind.CPU
    return {
        "max_images": vision.max_images,
        "max_embeddings": vision.max_embeddings,
        "splits_images": not on_cpu if vision.split_images is None else vision.split_images,
        "is_small": on_cpu,
        "has_encode_pool": model.pools.encode is not None,
        "projectors": {} if role is Role.ENCODE else vision.projectors,
    }


def encoding_arguments(model: Model, role: Role) -> list[str]:
    if not model.pools.encode:
        return []
    particular = {
        # Its own processor has done both already, and twice would give wrong answers without an error.
        Role.ENCODE: ['--mm-processor-kwargs={"do_rescale": false, "do_normalize": false}'],
        Role.PREFILL: ["--route-to-encoder"],
    }
    return ["--embedding-transfer-mode=nixl-read", *particular.get(role, [])]  # nixl-write takes 8 GiB


def _kv_transfer(site: Site, role: Role, ports: WorkerPorts) -> dict[str, Any] | None:
    model, cache = site.model, ports.cache(site.sockets)
    device = {"kv_buffer_device": "cpu"} if model.engine.kind is EngineKind.CPU else {}
    connectors = [lmcache.connector(cache, f"{WORKER_PACKAGE}.cache_connector")] if model.cache_of(role) else []
    if role in (Role.PREFILL, Role.DECODE):
        handoff = {
            "kv_connector": "NixlConnector",
            "kv_connector_module_path": f"{WORKER_PACKAGE}.handoff.connector",
            "kv_role": "kv_both" if model.role_change else "kv_consumer" if role.decodes else "kv_producer",
        }
        connectors.append(handoff)  # last, since on the CPU LMCache moves the KV that NIXL then registers
    connectors = [connector | device for connector in connectors]
    if not connectors:
        return None
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_both", **device}
    outermost = both | {"kv_connector_extra_config": {"connectors": connectors}} if connectors[1:] else connectors[0]
    # KV that cannot be loaded is a miss, not a failed request. vLLM reads this from the outermost connector alone.
    return outermost | {"kv_load_failure_policy": "recompute"}


def vllm_environment(site: Site, role: Role, ports: WorkerPorts) -> dict[str, str]:
    ports = ports.for_ranks(site.model.pools.max_ranks)
    environment = {
        "VLLM_HOST_IP": site.address,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": site.address,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports.side_channel),
        "DYN_FORWARDPASS_METRIC_PORT": str(ports.step_timings),
        "VLLM_SSM_CONV_STATE_LAYOUT": "DS",  # the only one in which NIXL can send the state of a Mamba layer
        "VLLM_NO_USAGE_STATS": "1",
        "LMCACHE_TRACK_USAGE": "false",
        "LMCACHE_DISABLE_BANNER": "1",
    }
    if site.address == "127.0.0.1":
        environment |= {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if site.model.engine.kind is EngineKind.CPU:
        return environment | _CPU_ENVIRONMENT
    # Left alone, FlashInfer starts a compiler for each of the node's cores.
    return environment | {"MAX_JOBS": str(compile_jobs(site.model, role))}
