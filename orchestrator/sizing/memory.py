"""How much each worker holds and needs: KV tiers in bytes and tokens, and host memory."""

from dataclasses import dataclass

from cache.tiers import EVICTION_WATERMARK, Tiers
from orchestrator.pools import Role
from orchestrator.sizing.footprint import Footprint, is_on_gpus, kv_value_bytes
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.choices import Compression, EngineKind
from orchestrator.spec.model import Model, Pool, SharedCache
from orchestrator.spec.units import GIB, MIB

SHARED_TIER = "shared by all"
_CACHE_SERVER_BYTES = 1 * GIB
_COMPILER_BYTES = 8 * GIB  # what nvcc takes for the largest of FlashInfer's kernels
_STARTING_PROCESS_BYTES = 2 * GIB


@dataclass(frozen=True)
class TierSize:
    name: str
    bytes: int | None
    tokens: int | None
    estimated: bool = False


def _sized_by(model: Model, pool: Pool, shape: ModelShape | None) -> Footprint | None:
    is_stated = model.simulated.kv_bytes_per_token and model.engine.kind is EngineKind.MOCK
    return Footprint(model, pool, shape) if shape and not is_stated else None


def kv_bytes_per_token(model: Model, pool: Pool, shape: ModelShape | None) -> int | None:
    """Summed over the GPUs of a data-parallel rank."""
    footprint = _sized_by(model, pool, shape)
    return footprint.kv_bytes_per_token if footprint else model.simulated.kv_bytes_per_token


def offloaded_bytes_per_token(model: Model, pool: Pool, shape: ModelShape | None) -> int | None:
    """Of latent attention's KV, which each GPU holds whole, LMCache stores one copy."""
    return kv_bytes_per_token(model, Pool() if shape and shape.is_latent else pool, shape)


def cpu_kv_cache_size(model: Model, shape: ModelShape | None) -> int:
    """Small, but enough on each rank for the longest request and the block that vLLM keeps for itself."""
    tokens = (model.engine.max_model_len or 0) + 2 * model.engine.block_size
    needed = Footprint(model, Pool(), shape).bytes_to_start(tokens) if shape else 0
    return max(48 * MIB, needed) * model.pools.max_ranks


def offload_tiers(model: Model, role: Role) -> Tiers | None:
    cache = model.cache_of(role)
    if cache is None:
        return None
    return Tiers(
        chunk_tokens=model.engine.block_size,
        ram_bytes=cache.cpu,
        disk_bytes=cache.disk.size if cache.disk else 0,
        compress_disk=cache.disk is not None and cache.disk.compression is Compression.FP8,
    )


def tier_sizes(model: Model, role: Role, shape: ModelShape | None) -> list[TierSize]:
    """Per worker: the engine's own cache first, then the offload tiers."""
    pool = model.pools.by_role()[role]
    sizes = [engine_tier(model, pool, shape)]
    if tiers := offload_tiers(model, role):
        per_token = offloaded_bytes_per_token(model, pool, shape)
        sizes.append(TierSize("RAM", tiers.ram_bytes, tiers.ram_tokens(per_token) if per_token else None))
        if tiers.disk_bytes:
            tokens = tiers.disk_tokens(per_token, kv_value_bytes(model, shape)) if per_token else None
            sizes.append(TierSize("disk", tiers.disk_bytes, tokens))
        if model.cache and (shared := model.cache.shared):
            kept = shared_cache_bytes(shared)
            sizes.append(TierSize(SHARED_TIER, shared.size, kept // per_token if kept and per_token else None))
    return sizes


def shared_cache_bytes(shared: SharedCache) -> int | None:
    """What it keeps. A folder's janitor leaves room for what is written between its rounds."""
    return shared.size and int(shared.size * (EVICTION_WATERMARK if shared.path else 1))


def engine_tier(model: Model, pool: Pool, shape: ModelShape | None, request_tokens: int | None = None) -> TierSize:
    """Filled with requests of `request_tokens`, or else of the longest kind, as vLLM itself reports it."""
    engine, ranks, blocks = model.engine, pool.data_parallel, model.simulated.kv_blocks
    per_token = kv_bytes_per_token(model, pool, shape)
    if blocks and (engine.kind is EngineKind.MOCK or not engine.kv_cache_size):
        tokens = blocks * engine.block_size
        return TierSize("engine", tokens * per_token if per_token else None, tokens)
    size, estimated = engine.kv_cache_size, False
    if size is None and shape and shape.is_weighed and is_on_gpus(model):
        free = Footprint(model, pool, shape).free_bytes
        size, estimated = (free * ranks, True) if free > 0 else (None, False)
    if not size or not per_token:
        return TierSize("engine", size, None, estimated)
    held = size // ranks // per_token
    if footprint := _sized_by(model, pool, shape):
        longest = footprint.longest_request
        held = footprint.tokens_in(size // ranks, min(request_tokens or longest, longest))
    return TierSize("engine", size, held // engine.block_size * engine.block_size * ranks, estimated)


def memory_parts(model: Model, role: Role, shape: ModelShape | None = None) -> dict[str, int]:
    """What one worker needs of each of its hosts' memory. `/dev/shm` is charged to it like any other page."""
    pool = model.pools.by_role()[role]
    if model.engine.kind is EngineKind.MOCK:
        return {"the engine": 128 * MIB}
    if model.engine.kind is EngineKind.CPU:
        weights = Footprint(model, pool, shape).weight_bytes_per_gpu if shape else 0
        engine = 1 * GIB + (2 * GIB + weights) * pool.ranks_per_node + (model.engine.kv_cache_size or 0)
    else:
        engine = 4 * GIB * (pool.gpus_per_node + pool.ranks_per_node)  # a process for each GPU and each scheduler
    parts = {"the engine": engine, "/dev/shm": model.shared_memory_of(pool)}
    if cache := model.cache_of(role):
        parts |= {"the RAM tier": cache.cpu, "LMCache's server": _CACHE_SERVER_BYTES}
    return parts


def worker_memory(model: Model, role: Role, shape: ModelShape | None = None) -> int:
    needed = sum(memory_parts(model, role, shape).values())
    return needed if model.engine.kind is EngineKind.MOCK else model.pools.by_role()[role].memory or needed


def compile_jobs(model: Model, role: Role) -> int:
    """How many kernels a GPU worker's memory lets it compile at once, while it starts."""
    pool, cache = model.pools.by_role()[role], model.cache_of(role)
    taken = _STARTING_PROCESS_BYTES * pool.gpus_per_node + (cache.cpu + _CACHE_SERVER_BYTES if cache else 0)
    return max((worker_memory(model, role) - taken) // _COMPILER_BYTES, 1)
