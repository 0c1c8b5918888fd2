"""A simulated model, with what its profile or its GPUs' names imply. Keys that the spec sets are kept."""

from orchestrator.spec.gpu_timings import with_gpu_timings
from orchestrator.spec.model import Model
from orchestrator.spec.pool import TimedPool
from orchestrator.spec.profile import read_profile


def with_timings(name: str, model: Model) -> Model:
    simulated = model.simulated
    if not simulated.profile:
        return with_gpu_timings(name, model)
    profile = read_profile(simulated.profile, f"models.{name}.simulated.profile")
    if simulated.startup is None:
        simulated = simulated.model_copy(update={"startup": profile.startup_s})
    timed = {}
    if profile.kv_tokens and not simulated.kv_blocks:
        for role, pool in model.pools.by_role().items():
            timed[role.value] = TimedPool.of(pool, pool.gpu, profile.kv_tokens[role.decodes] // model.engine.block_size)
    return model.model_copy(update={"simulated": simulated, "pools": model.pools.model_copy(update=timed)})
