"""What a worker's entry point needs to run the cache tiers."""

import hashlib
import json
from urllib.parse import quote

from cache import lmcache
from cache.tiers import EVICTION_WATERMARK
from orchestrator.launch.command import Site
from orchestrator.launch.ports import WorkerPorts
from orchestrator.pools import Role
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.sizing import offload_tiers

_WITHOUT_BEARING_ON_KV = {"min", "max", "initial", "memory", "shared_memory", "pod"}


def cache_options(site: Site, role: Role, ports: WorkerPorts) -> list[str]:
    tiers, cache = offload_tiers(site.model, role), site.model.cache
    if not tiers or not cache:
        return []
    pool, on_gpu = site.model.pools.by_role()[role], site.model.engine.kind is EngineKind.GPU
    ranks = pool.gpus if on_gpu else pool.data_parallel
    server = lmcache.server_arguments(tiers, ports.cache, on_gpu=on_gpu, ranks=ranks)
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
    """What of the spec gives stored KV its meaning. The worker adds its weights and its packages."""
    model = site.model
    layout = [
        site.model_path,
        model.engine.model_dump(mode="json", exclude={"drain_timeout", "kv_cache_size", "max_model_len"}),
        model.pools.by_role()[role].model_dump(mode="json", exclude=_WITHOUT_BEARING_ON_KV),
        model.vision.split_images,
        model.cache and model.cache.disk and model.cache.disk.compression,
    ]
    return hashlib.sha256(json.dumps(layout, sort_keys=True).encode()).hexdigest()[:16]
