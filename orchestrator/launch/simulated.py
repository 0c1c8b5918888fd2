"""A simulated worker, described the way that both Dynamo's mocker and its simulator take it."""

from typing import Any

from orchestrator.pools import Role
from orchestrator.spec.model import Model
from orchestrator.spec.shape import ModelShape
from orchestrator.spec.sizing import kv_bytes_per_token, offload_tiers, tier_sizes

_USUAL_KV_BYTES_PER_TOKEN = 131_072  # an 8B model
_USUAL_KV_TOKENS = 400_000  # that model on an 80 GB GPU


def simulated_engine(model: Model, role: Role, shape: ModelShape | None) -> dict[str, Any]:
    simulated, block_size = model.simulated, model.engine.block_size
    bytes_per_token = kv_bytes_per_token(model, model.pools.by_role()[role], shape) or _USUAL_KV_BYTES_PER_TOKEN
    engine: dict[str, Any] = {
        "worker_type": role.value,
        "block_size": block_size,
        "num_gpu_blocks": (tier_sizes(model, role, shape)[0].tokens or _USUAL_KV_TOKENS) // block_size,
        "max_model_len": model.engine.max_model_len,
        "kv_transfer_bytes_per_token": bytes_per_token,
        "kv_transfer_bandwidth": simulated.transfer_gb_per_s,
    }
    if simulated.profile:
        config = {"path": str(simulated.profile)}
        engine["timing_model"] = {"type": "external", "provider": "dynamo_profile", "config": config}
    if tiers := offload_tiers(model, role):
        engine["native_host_offload"] = {"num_host_blocks": tiers.ram_tokens(bytes_per_token) // block_size}
        engine["kv_cache_bytes_per_token"] = bytes_per_token
    return engine
