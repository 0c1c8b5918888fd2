"""What a worker's entry point needs to run the cache tiers."""

import json
from urllib.parse import quote

from cache import lmcache
from cache.tiers import EVICTION_WATERMARK
from orchestrator.launch.command import Site
from orchestrator.launch.identity import digest_of, kv_values
from orchestrator.launch.ports import WorkerPorts
from orchestrator.pools import Role
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.sizing import offload_tiers


def cache_options(site: Site, role: Role, ports: WorkerPorts) -> list[str]:
    tiers, cache = offload_tiers(site.model, role), site.model.cache
    if not tiers or not cache:
        return []
    pool, on_gpu = site.model.pools.by_role()[role], site.model.engine.kind is EngineKind.GPU
    ranks = pool.gpus if on_gpu else pool.data_parallel
    server = lmcache.server_arguments(tiers, ports.cache(site.sockets), on_gpu=on_gpu, ranks=ranks)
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
    return options
