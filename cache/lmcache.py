"""The two ends of LMCache: the server's flags, and the connector that vLLM reaches it through."""

import json
from dataclasses import dataclass
from typing import Any

from cache.tiers import EVICTION_WATERMARK, Tiers

_GIB = 2**30
_HOST = "127.0.0.1"  # server and worker share memory, so they always share a host


@dataclass(frozen=True)
class CachePorts:
    requests: int
    http: int
    metrics: int
    # How the name of a Unix socket for the requests begins; `requests` then only ends that name.
    sockets: str

    @property
    def host(self) -> str:
        return f"ipc://{self.sockets}cache"


def server_arguments(
    tiers: Tiers, ports: CachePorts, *, on_gpu: bool, ranks: int = 1, shared_client: str | None = None
) -> list[str]:
    """Arguments of `lmcache server`, which `ranks` engine processes use. The disk tier is its working directory.

    `shared_client` is the dotted name of the class through which it reaches the shared tier.
    """
    arguments = [
        f"--host={ports.host}",
        f"--port={ports.requests}",
        f"--http-host={_HOST}",
        f"--http-port={ports.http}",
        f"--prometheus-port={ports.metrics}",
        f"--chunk-size={tiers.chunk_tokens}",
        "--hash-algorithm=blake3",
        f"--l1-size-gb={tiers.ram_bytes / _GIB}",
        "--eviction-policy=LRU",
        f"--eviction-trigger-watermark={EVICTION_WATERMARK}",
        "--supported-transfer-mode=auto",
        f"--max-workers={ranks}",  # with fewer threads, the ranks take turns to copy their KV
        # Or a hybrid model's chunks would be stored with null blocks for what has left a layer's window.
        "--separate-object-groups",
    ]
    if not on_gpu:
        arguments.append("--no-l1-use-lazy")  # lazy allocation pins memory through CUDA
    adapters = [_disk_adapter(tiers)] if tiers.disk_bytes else []
    if shared_client:  # after the disk, since the first that has a chunk serves it
        module, _, name = shared_client.rpartition(".")
        adapters.append({"type": "native_plugin", "module_path": module, "class_name": name, "shared": True})
    if adapters:
        # `retain` keeps what was loaded in RAM, where the next turn of the conversation finds it.
        arguments += [*(f"--l2-adapter={json.dumps(adapter)}" for adapter in adapters), "--l2-prefetch-policy=retain"]
    return arguments


def _disk_adapter(tiers: Tiers) -> dict[str, Any]:
    # The plain `fs` adapter never evicts, and this one does only when it is given an `eviction` block.
    adapter = {
        "type": "fs_native",
        "base_path": ".",
        "max_capacity_gb": tiers.disk_bytes / _GIB,
        "eviction": {"eviction_policy": "LRU", "trigger_watermark": EVICTION_WATERMARK},
    }
    return adapter | {"serde": {"type": "fp8"}} if tiers.compress_disk else adapter


def connector(ports: CachePorts, module: str) -> dict[str, Any]:
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": ports.host,
            "lmcache.mp.port": ports.requests,
            # Only this mode announces the RAM tier to the router.
            "lmcache.mp.mp_transfer_mode": "lmcache_driven",
            # Reads from disk begin when a request arrives, not when its turn comes.
            "lmcache.mp.eager_prefetch": True,
        },
    }
