"""The rules for how a model is laid out over a worker's GPUs."""

from collections.abc import Iterator

from orchestrator.pools import Role
from orchestrator.spec.checkpoint.parts import Use
from orchestrator.spec.engine_args import KEEP_ALL_KV
from orchestrator.spec.findings import Finding, error, warning
from orchestrator.spec.footprint import Footprint, gpu_of, is_on_gpus
from orchestrator.spec.model import Model, Pool
from orchestrator.spec.shape import ModelShape


def review_layout(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> Iterator[Finding]:
    """At most one finding, since each rule takes those before it for granted."""
    per_node, place = gpu_of(model, pool).per_node, ("pools", role)
    if role is Role.ENCODE and pool.gpus > 1:
        yield error("an encode worker uses one GPU", *place, "gpus")
    elif pool.gpus > per_node:
        limit = f"a worker is one node, with at most {per_node} GPUs"
        yield error(f"{limit}; set {per_node} or fewer, and add workers with `min` and `max`", *place, "gpus")
    elif pool.gpus % pool.data_parallel:
        yield error(f"must divide `gpus` ({pool.gpus}), which counts the GPUs of all ranks", *place, "dataParallel")
    elif pool.expert_parallel and (role is Role.ENCODE or (shape and not shape.experts)):
        yield error("there are no experts to spread; remove this key", *place, "expertParallel")
    elif shape and is_on_gpus(model) and (fault := split_fault(pool, shape)):
        counts = ", ".join(str(other.gpus) for other in layouts(model, pool, shape))
        subject = "`gpus` / `dataParallel` " if pool.data_parallel > 1 else ""
        yield error(f"{subject}{fault}" + (f"; these can split it: {counts}" if counts else ""), *place, "gpus")


def layouts(model: Model, pool: Pool, shape: ModelShape) -> list[Pool]:
    """The pool with each number of GPUs that can split the model within a node."""
    counts = range(pool.data_parallel, gpu_of(model, pool).per_node + 1, pool.data_parallel)
    pools = (pool.model_copy(update={"gpus": count}) for count in counts)
    return [other for other in pools if not split_fault(other, shape)]


def split_fault(pool: Pool, shape: ModelShape) -> str | None:
    ways = pool.tensor_parallel
    if shape.attention_heads % ways:
        return f"must divide the model's {shape.attention_heads} attention heads"
    if heads := next((cache.heads for cache in shape.caches if cache.heads % ways and ways % cache.heads), None):
        return f"must divide the model's {heads} KV heads, or be a multiple of them"
    if heads := next((state.heads for state in shape.states if state.heads % ways), None):
        return f"must divide the {heads} heads of the model's recurrent layers"
    if pool.expert_parallel and pool.gpus > shape.experts:
        return f"must leave each GPU one of the model's {shape.experts} experts"
    for weight in shape.weights:
        shards = ways if weight.use is not Use.EXPERTS else 1 if pool.expert_parallel else pool.gpus
        if weight.width and weight.width % shards:
            return f"cannot cut {weight.name}, which is {weight.width:,} wide, into {shards} equal parts"
    return None


def review_hybrid(model: Model, shape: ModelShape) -> Iterator[Finding]:
    """For models whose layers do not all keep the whole context."""
    prints = {role: Footprint(model, pool, shape) for role, pool in model.pools.by_role().items()}
    prints.pop(Role.ENCODE, None)
    reader = next(footprint for role, footprint in prints.items() if role.prefills)
    if model.cache and shape.states:
        yield error("the tiers cannot keep the state of this model's recurrent layers; remove this section", "cache")
    elif model.cache and len({reader.window_of(cache) for cache in shape.caches}) > 1:
        fix = f"remove this section, or keep all KV with {KEEP_ALL_KV} in engine.args"
        yield error(f"the tiers need every layer's KV, and this model's sliding-window layers drop it; {fix}", "cache")
    blocks = {footprint.block_tokens for footprint in prints.values()}
    enlarged = "vLLM enlarges the blocks to hold the state of this model's recurrent layers"
    if len(blocks) > 1:
        yield error(f"{enlarged}, differently in each pool; set {max(blocks)}", "engine", "blockSize")
    elif blocks != {model.engine.block_size}:
        yield warning(
            f"{enlarged}, and the router then misses cached prefixes; set {max(blocks)}", "engine", "blockSize"
        )
