"""Checks that a model can be laid out over a pool's GPUs and fits on them, and says what would do if not."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.pools import Role
from orchestrator.sizing.architecture import Use
from orchestrator.sizing.footprint import Footprint, gpu_of, is_on_gpus, value_bytes
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.document import Finding, error, warning
from orchestrator.spec.engine_args import KEEP_ALL_KV
from orchestrator.spec.gpus import ASSUMED_GPU, GPUS, MAX_GPUS_PER_NODE
from orchestrator.spec.model import Model, Pool
from orchestrator.spec.pool import MAX_NODES
from orchestrator.spec.units import GIB, format_size

_DOUBT_BYTES = 2 * GIB  # per GPU: vLLM measures its working memory at start, and may find this much more
_SHORTEST_CONTEXT = 1024


def review_layout(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> Iterator[Finding]:
    """At most one finding, since each rule takes those before it for granted."""
    per_node, place = gpu_of(model, pool).per_node, ("pools", role)
    if role is Role.ENCODE and pool.gpus > 1:
        yield error("an encode worker uses one GPU", *place, "gpus")
    elif pool.gpus % pool.nodes:
        yield error(f"must divide `gpus` ({pool.gpus}), which counts the GPUs of all nodes", *place, "nodes")
    elif pool.gpus_per_node > per_node:
        fix = f"set nodes: {math.ceil(pool.gpus / per_node)}, or add workers with `min` and `max` instead"
        yield error(f"a node has at most {per_node} GPUs; {fix}", *place, "gpus")
    elif pool.gpus % pool.data_parallel:
        yield error(f"must divide `gpus` ({pool.gpus}), which counts the GPUs of all ranks", *place, "dataParallel")
    elif pool.expert_parallel and (role is Role.ENCODE or (shape and not shape.experts)):
        yield error("there are no experts to spread; remove this key", *place, "expertParallel")
    elif fault := _stages_fault(model, role, pool, shape):
        yield error(fault, *place, "pipelineParallel")
    elif fault := _nodes_fault(model, role, pool, shape):
        yield error(fault, *place, "nodes")
    elif shape and (is_on_gpus(model) or _spans_cpus(model, pool)) and (fault := split_fault(pool, shape)):
        counts = ", ".join(str(other.gpus) for other in layouts(model, pool, shape))
        subject = "`gpus` / `dataParallel` " if pool.data_parallel > 1 else ""
        yield error(f"{subject}{fault}" + (f"; these can split it: {counts}" if counts else ""), *place, "gpus")


def _spans_cpus(model: Model, pool: Pool) -> bool:
    return model.engine.kind is EngineKind.CPU and pool.nodes > 1


def _stages_fault(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> str | None:
    if pool.pipeline_parallel == 1:
        return None
    if pool.gpus % (pool.data_parallel * pool.pipeline_parallel):
        return f"must divide the {pool.gpus // pool.data_parallel} GPUs of a rank"
    if role is not Role.AGGREGATED or model.cache:
        return (
            "KV is not moved in or out of a pipeline's stages; use an aggregated pool without `cache`, or remove this"
        )
    if model.engine.kind is EngineKind.CPU:
        return "vLLM's stages on a CPU talk only through one machine's memory; remove this key"
    if shape and pool.pipeline_parallel > shape.layers:
        return f"the model has only {shape.layers} layers"
    return None


def _nodes_fault(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> str | None:
    if pool.nodes == 1:
        return None
    if model.role_change:
        return "a worker that spans nodes cannot change its role; remove roleChange"
    if model.cache_of(role):
        return "the cache tiers serve workers of one node; remove `cache`, or fit this pool's workers on a node"
    if pool.data_parallel > 1 and model.adapters:
        return "adapters cannot be loaded into ranks on several nodes; remove `dataParallel`, or the adapters"
    if pool.data_parallel > 1 and pool.data_parallel % pool.nodes:
        return f"must divide `dataParallel` ({pool.data_parallel}), so that each rank is on one node"
    if pool.data_parallel > 1 and shape and not shape.experts:
        return "this model's ranks share nothing, so they need not be one worker; use smaller workers, and more"
    if model.engine.kind is EngineKind.CPU and pool.data_parallel > MAX_GPUS_PER_NODE:
        return f"a worker on CPUs has at most {MAX_GPUS_PER_NODE} ranks"
    return None


def layouts(model: Model, pool: Pool, shape: ModelShape, nodes: int | None = None) -> list[Pool]:
    """The pool with each number of GPUs that can split the model, on its own number of nodes or on `nodes`."""
    nodes = nodes or pool.nodes
    step = math.lcm(pool.data_parallel * pool.pipeline_parallel, nodes)
    counts = range(step, gpu_of(model, pool).per_node * nodes + 1, step)
    pools = (pool.model_copy(update={"gpus": count, "nodes": nodes}) for count in counts)
    return [other for other in pools if not split_fault(other, shape)]


def split_fault(pool: Pool, shape: ModelShape) -> str | None:
    ways = pool.tensor_parallel
    if shape.attention_heads % ways:
        return f"must divide the model's {shape.attention_heads} attention heads"
    if heads := next((cache.heads for cache in shape.caches if cache.heads % ways and ways % cache.heads), None):
        return f"must divide the model's {heads} KV heads, or be a multiple of them"
    if heads := next((state.heads for state in shape.states if state.heads % ways), None):
        return f"must divide the {heads} heads of the model's recurrent layers"
    sharing_experts = ways * pool.data_parallel
    if pool.expert_parallel and sharing_experts > shape.experts:
        return f"must leave each GPU one of the model's {shape.experts} experts"
    for weight in shape.weights:
        shards = ways if weight.use is not Use.EXPERTS else 1 if pool.expert_parallel else sharing_experts
        if weight.width and weight.width % shards:
            return f"cannot cut {weight.name}, which is {weight.width:,} wide, into {shards} equal parts"
    return None


def review_hybrid(model: Model, shape: ModelShape) -> Iterator[Finding]:
    """For models whose layers do not all keep the whole context."""
    prints = {role: Footprint(model, pool, shape) for role, pool in model.pools.by_role().items()}
    prints.pop(Role.ENCODE, None)
    prefill = next(footprint for role, footprint in prints.items() if role.prefills)
    if model.cache and shape.states:
        yield error("the tiers cannot keep the state of this model's recurrent layers; remove this section", "cache")
    elif model.cache and len({prefill.window_of(cache) for cache in shape.caches}) > 1:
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


def review_fit(role: Role, footprint: Footprint) -> Iterator[Finding]:
    pool, place = footprint.pool, ("pools", role, "gpus")
    gpu, weights = gpu_of(footprint.model, pool), _gigabytes(footprint.shape.weight_bytes(value_bytes(footprint.model)))
    unit = "GPUs" if pool.gpus > 1 else "GPU"
    where = f"{pool.gpus} {gpu.name} {unit}" if gpu.name in GPUS else f"{pool.gpus} {unit} of {gpu.name}"
    if pool.data_parallel > 1:
        where += f" in {pool.data_parallel} ranks"
    assumed = ". The GPUs' size is an assumption; if yours differ, name the pool's `gpu`, like `gpu: h200`"
    assumed = assumed if gpu is ASSUMED_GPU else ""
    if footprint.free_bytes <= 0:
        yield error(f"{weights} of weights do not fit on {where}; {_what_would_do(footprint)}{assumed}", *place)
    elif not _fits(footprint):
        free = format_size(footprint.free_bytes * pool.data_parallel)
        left = f"{weights} of weights leave {free} for KV on {where}"
        yield error(f"{left}, {_shortfall(footprint)}{_what_would_do(footprint)}{assumed}", *place)
    elif footprint.free_bytes - _kv_needed(footprint) < _DOUBT_BYTES * pool.tensor_parallel:
        fix = "add GPUs, or lower engine.maxModelLen"
        yield warning(f"{weights} of weights and the KV barely fit on {where}, so vLLM may refuse; {fix}", *place)


def _gigabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.{0 if size_bytes >= 1e10 else 1}f} GB"


def _kv_needed(footprint: Footprint) -> int:
    model = footprint.model
    if model.engine.kind is EngineKind.MOCK and model.simulated.kv_blocks:
        return 0
    if size := model.engine.kv_cache_size:
        return size // footprint.pool.data_parallel
    return footprint.bytes_to_start(footprint.longest_request)


def _fits(footprint: Footprint) -> bool:
    return footprint.free_bytes > _kv_needed(footprint)


def _shortfall(footprint: Footprint) -> str:
    if size := footprint.model.engine.kv_cache_size:
        return f"less than the {format_size(size)} of engine.kvCacheSize; lower that, or "
    return f"too little for one request of {footprint.longest_request:,} tokens; {_shorter_context(footprint, ', or ')}"


def _shorter_context(footprint: Footprint, then: str) -> str:
    lengths = range(_SHORTEST_CONTEXT, footprint.longest_request, _SHORTEST_CONTEXT)
    fitting = bisect.bisect_left(lengths, footprint.free_bytes, key=footprint.bytes_to_start)
    is_choice = fitting and not footprint.model.engine.kv_cache_size
    return f"set engine.maxModelLen to {lengths[fitting - 1]} or less{then}" if is_choice else ""


def _others(footprint: Footprint, **changes: object) -> list[Footprint]:
    pool = footprint.pool.model_copy(update=changes)
    return [replace(footprint, pool=other) for other in layouts(footprint.model, pool, footprint.shape)]


def _what_would_do(footprint: Footprint) -> str:
    others = _others(footprint)
    if enough := next(filter(_fits, others), None):
        return f"{enough.pool.gpus} GPUs would do"
    if enough := next(filter(_fits, _others(footprint, data_parallel=1)), None):
        return f"{enough.pool.gpus} GPUs would do without `dataParallel`"
    for other in others:
        if other.pool.gpus > footprint.pool.gpus and (shorter := _shorter_context(other, "")):
            return f"{other.pool.gpus} GPUs would do if you {shorter}"
    spanning = None
    if across := next((other.pool for other in _on_more_nodes(footprint) if _fits(other)), None):
        spanning = f"{across.gpus} GPUs would do, with gpus: {across.gpus} and nodes: {across.nodes}"
    for name in GPUS:
        if enough := next(filter(_fits, _others(footprint, gpu=name, data_parallel=1, nodes=1)), None):
            return ", or else ".join(filter(None, [spanning, f"{enough.pool.gpus} {name} GPUs would do on one node"]))
    return spanning or "no layout has enough; use pipelineParallel, or a checkpoint that is quantized further"


def _on_more_nodes(footprint: Footprint) -> Iterator[Footprint]:
    """Whole nodes, the fewest first."""
    model, pool = footprint.model, footprint.pool
    for nodes in range(pool.nodes + 1, MAX_NODES + 1):
        for other in layouts(model, pool, footprint.shape, nodes):
            keeps_ranks_whole = other.data_parallel == 1 or other.data_parallel % nodes == 0
            if other.gpus_per_node == gpu_of(model, pool).per_node and keeps_ranks_whole:
                yield replace(footprint, pool=other)
