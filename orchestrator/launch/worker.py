"""A worker's command line on each engine, with its cache tiers."""

import json
from urllib.parse import quote

from cache import lmcache
from cache.tiers import EVICTION_WATERMARK
from orchestrator.launch.command import Command, Site, WorkerPorts, entry_point
from orchestrator.launch.identity import digest_of, kv_values, shared_kv_values
from orchestrator.launch.real_engine import encoding_arguments, vision_settings, vllm_arguments, vllm_environment
from orchestrator.launch.simulated import launch_config, simulated_engine
from orchestrator.pools import Role
from orchestrator.shared.worker_api import SHARED_CACHE_URLS, WORKER_PACKAGE
from orchestrator.sizing.memory import offload_tiers
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.engine_args import args_of

# Time for routers to learn that a worker is leaving, before it looks whether it is idle.
UNREGISTER_GRACE_S = 2


def cache_options(site: Site, role: Role, ports: WorkerPorts) -> list[str]:
    tiers, cache = offload_tiers(site.model, role), site.model.cache
    if not tiers or not cache:
        return []
    pool, on_gpu = site.model.pools.by_role()[role], site.model.engine.kind is EngineKind.GPU
    ranks = pool.gpus if on_gpu else pool.data_parallel
    client = f"{WORKER_PACKAGE}.shared_cache.tier.SharedTier" if cache.shared else None
    server = lmcache.server_arguments(
        tiers, ports.cache(site.sockets), on_gpu=on_gpu, ranks=ranks, shared_client=client
    )
    options = [
        f"--cache-server={json.dumps(server)}",
        f"--cache-http-port={ports.cache_http}",
        f"--cache-stats-port={ports.cache_stats}",
    ]
    if cache.disk:
        options += [
            f"--disk-folder={cache.disk.path / quote(site.name, safe='')}",
            f"--disk-keep-bytes={int(tiers.disk_bytes * EVICTION_WATERMARK)}",
            f"--disk-layout={digest_of(kv_values(site.model, role), 16)}",
            *([f"--disk-retention={cache.disk.retention}"] if cache.disk.retention else []),
        ]
    if cache.shared:
        # Variants of one model share a scope, and with it their KV wherever their weights and layout are the same.
        scope, path = digest_of(site.public_name, 16), cache.shared.path and str(cache.shared.path)
        layout = digest_of(shared_kv_values(site.model, role), 16)
        options.append(f"--shared-cache={json.dumps({'scope': scope, 'layout': layout, 'path': path})}")
    return options


def _shared_cache_environment(site: Site, role: Role) -> dict[str, str]:
    if not (role.prefills and (shared := site.model.shared_cache)) or shared.path:
        return {}
    return {SHARED_CACHE_URLS: json.dumps([shared.url] if shared.url else site.shards)}


def worker_command(
    site: Site, role: Role, ports: WorkerPorts, shape: ModelShape | None = None, role_file: str | None = None
) -> Command:
    """With `roleChange`, the worker serves the role that `role_file` names."""
    role = site.model.launched_as(role)
    engine, pool = site.model.engine, site.model.pools.by_role()[role]
    options = [*site.options(), *[f"--role-file={role_file}"] * site.model.role_change]
    if site.spans_nodes(role):
        options.append(
            f"--group={json.dumps({'file': site.group_file, 'nodes': pool.nodes, 'ranks': pool.data_parallel})}"
        )
    if not site.model_path.startswith("/"):
        options.append(f"--fetch={site.model_path}")
    arguments = [f"--disaggregation-mode={'agg' if role is Role.AGGREGATED else role}"]
    environment = site.environment("worker" if site.model.role_change else role) | {
        "DYN_SYSTEM_PORT": str(ports.system),
        # Without this, /health never turns ready.
        "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
        "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": str(UNREGISTER_GRACE_S),
    }
    if engine.kind is EngineKind.MOCK:
        command = _mocker(site, role, shape, options, arguments)
    else:
        options += [f"--step-timeout={engine.step_timeout}", *cache_options(site, role, ports)]
        if site.model.adapters and role is not Role.ENCODE:
            options.append(f"--adapters={json.dumps(site.model.adapters)}")
        draft = site.model.speculation and site.model.speculation.draft
        if draft and not draft.startswith("/") and role is not Role.ENCODE:
            options.append("--fetch-draft")
        if role is Role.PREFILL:
            options.append("--hands-over-kv")
        options.append(f"--vision={json.dumps(vision_settings(site.model, role))}")
        arguments += [
            *vllm_arguments(site, role, ports),
            *encoding_arguments(site.model, role),
            *([*engine.args, *pool.args] if role is Role.ENCODE else args_of(site.model, pool)),
        ]
        command = entry_point("vllm", options, arguments)
        environment |= vllm_environment(site, role, ports) | _shared_cache_environment(site, role)
    return Command(command, environment | engine.env | pool.env)


def _mocker(site: Site, role: Role, shape: ModelShape | None, options: list[str], arguments: list[str]) -> list[str]:
    engine = simulated_engine(site.model, role, shape)
    engine["max_model_len"] = site.model.engine.max_model_len or (shape.context_tokens if shape else None)
    description = json.dumps({**launch_config(engine), "dynamo": {"enable_local_indexer": True}})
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
