"""A simulated worker, described the way that both Dynamo's mocker and its simulator take it."""

from collections.abc import Mapping
from typing import Any

from orchestrator.pools import Role
from orchestrator.sizing.memory import engine_tier, kv_bytes_per_token, offload_tiers, offloaded_bytes_per_token
from orchestrator.sizing.shape import ModelShape
from orchestrator.sizing.speculation import accept_rates
from orchestrator.spec.model import Model
from orchestrator.spec.pool import Pool, TimedPool

_USUAL_KV_BYTES_PER_TOKEN = 131_072  # an 8B model
_USUAL_KV_TOKENS = 400_000  # that model on an 80 GB GPU
_USUAL_REQUEST_TOKENS = 4096  # the simulator knows no windows or recurrent layers, so they are sized for this length
_RANKS = "dp_size"


def simulated_engine(model: Model, role: Role, shape: ModelShape | None) -> dict[str, Any]:
    """One data-parallel rank, and how many there are if several. `launch_config` tells the two apart."""
    simulated, block_size, pool = model.simulated, model.engine.block_size, model.pools.by_role()[role]
    bytes_per_token = kv_bytes_per_token(model, pool, shape) or _USUAL_KV_BYTES_PER_TOKEN
    engine: dict[str, Any] = {
        "worker_type": role.value,
        "block_size": block_size,
        "num_gpu_blocks": _kv_blocks_per_rank(model, pool, shape),
        "max_model_len": model.engine.max_model_len,
        "kv_transfer_bytes_per_token": bytes_per_token,
        "kv_transfer_bandwidth": simulated.transfer_gb_per_s,
    }
    if simulated.profile:
        config = {"path": str(simulated.profile)}
        engine["timing_model"] = {"type": "external", "provider": "dynamo_profile", "config": config}
    if role.decodes and (rates := accept_rates(model)):  # the simulator takes no RAM tier on the same worker
        engine |= {"aic_nextn": len(rates), "aic_nextn_accept_rates": ",".join(map(str, rates))}
    elif role.prefills and (tiers := offload_tiers(model, role)):
        stored = offloaded_bytes_per_token(model, pool, shape) or bytes_per_token
        engine["native_host_offload"] = {
            "num_host_blocks": tiers.ram_tokens(stored) // block_size // pool.data_parallel
        }
        engine["kv_cache_bytes_per_token"] = stored
    return engine | {_RANKS: pool.data_parallel} if pool.data_parallel > 1 else engine


def ranks_of(engine: Mapping[str, Any]) -> int:
    return int(engine.get(_RANKS, 1))


def launch_config(engine: Mapping[str, Any]) -> dict[str, Any]:
    return {_RANKS: ranks_of(engine), "engine": {key: value for key, value in engine.items() if key != _RANKS}}


def _kv_blocks_per_rank(model: Model, pool: Pool, shape: ModelShape | None) -> int:
    tokens = engine_tier(model, pool, shape, _USUAL_REQUEST_TOKENS).tokens
    blocks = (tokens // pool.data_parallel if tokens else _USUAL_KV_TOKENS) // model.engine.block_size
    if not isinstance(pool, TimedPool):
        return blocks
    # NVIDIA's figure leaves more working memory, but counts a window or a state once and not for each request.
    return min(pool.kv_blocks_per_rank, blocks) if tokens else pool.kv_blocks_per_rank
