"""How much each worker holds and needs: KV tiers in bytes and tokens, and host memory."""

from dataclasses import dataclass

from cache.tiers import Tiers
from orchestrator.pools import Role
from orchestrator.spec.choices import Compression, EngineKind
from orchestrator.spec.model import Model, Pool
from orchestrator.spec.shape import ModelShape
from orchestrator.spec.units import GIB, MIB

ASSUMED_GPU_BYTES = 80 * GIB
_VLLM_MEMORY_SHARE = 0.9
_CACHE_SERVER_BYTES = 1 * GIB


@dataclass(frozen=True)
class TierSize:
    name: str
    bytes: int | None
    tokens: int | None
    estimated: bool = False


def _value_bytes(model: Model) -> int:
    return 4 if model.engine.dtype == "float32" else 2  # vLLM's `auto` serves even float32 checkpoints in 16 bits


def kv_value_bytes(model: Model) -> int:
    return _value_bytes(model) if model.engine.kv_cache_dtype == "auto" else 1


def kv_bytes_per_token(model: Model, pool: Pool, shape: ModelShape | None) -> int | None:
    """Summed over a worker's GPUs. With more GPUs than KV heads, each GPU keeps a copy of one head."""
    stated = model.simulated.kv_bytes_per_token
    if shape is None or (stated and model.engine.kind is EngineKind.MOCK):
        return stated
    return shape.layers * max(shape.kv_heads, pool.gpus) * shape.kv_values_per_head * kv_value_bytes(model)


def cpu_kv_cache_size(model: Model, shape: ModelShape | None) -> int:
    """Small, but enough for the longest request and the block that vLLM keeps for itself."""
    tokens = (model.engine.max_model_len or 0) + 2 * model.engine.block_size
    return max(48 * MIB, tokens * (kv_bytes_per_token(model, Pool(), shape) or 0))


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
    """The engine's own cache first, then the offload tiers."""
    pool = model.pools.by_role()[role]
    per_token = kv_bytes_per_token(model, pool, shape)
    sizes = [_engine_tier(model, pool, shape, per_token)]
    if tiers := offload_tiers(model, role):
        sizes.append(TierSize("RAM", tiers.ram_bytes, tiers.ram_tokens(per_token) if per_token else None))
        if tiers.disk_bytes:
            tokens = tiers.disk_tokens(per_token, kv_value_bytes(model)) if per_token else None
            sizes.append(TierSize("disk", tiers.disk_bytes, tokens))
    return sizes


def _engine_tier(model: Model, pool: Pool, shape: ModelShape | None, per_token: int | None) -> TierSize:
    engine, blocks = model.engine, model.simulated.kv_blocks
    if blocks and (engine.kind is EngineKind.MOCK or not engine.kv_cache_size):
        tokens = blocks * engine.block_size
        return TierSize("engine", tokens * per_token if per_token else None, tokens)
    size, estimated = engine.kv_cache_size, False
    if size is None and shape and engine.kind is EngineKind.GPU:
        free = int(ASSUMED_GPU_BYTES * _VLLM_MEMORY_SHARE) * pool.gpus - shape.parameters * _value_bytes(model)
        size, estimated = (free, True) if free > 0 else (None, False)
    held = size // per_token // engine.block_size * engine.block_size if size and per_token else None
    return TierSize("engine", size, held, estimated)


def memory_parts(model: Model, role: Role, shape: ModelShape | None = None) -> dict[str, int]:
    """What one worker needs of the host's memory. `/dev/shm` is charged to it like any other page."""
    pool = model.pools.by_role()[role]
    if model.engine.kind is EngineKind.MOCK:
        return {"the engine": 128 * MIB}
    if model.engine.kind is EngineKind.CPU:
        weights = shape.parameters * _value_bytes(model) if shape else 0
        engine = 3 * GIB + weights + (model.engine.kv_cache_size or 0)
    else:
        engine = 4 * GIB * (pool.gpus + 1)  # one process per GPU, and the scheduler
    parts = {"the engine": engine, "/dev/shm": model.shared_memory_of(pool)}
    if cache := model.cache_of(role):
        parts |= {"the RAM tier": cache.cpu, "LMCache's server": _CACHE_SERVER_BYTES}
    return parts


def worker_memory(model: Model, role: Role, shape: ModelShape | None = None) -> int:
    needed = sum(memory_parts(model, role, shape).values())
    return needed if model.engine.kind is EngineKind.MOCK else model.pools.by_role()[role].memory or needed
