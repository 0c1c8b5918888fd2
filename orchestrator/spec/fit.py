"""The rule that a model fits on a pool's GPUs, and what would do if it does not."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.pools import Role
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.findings import Finding, error, warning
from orchestrator.spec.footprint import Footprint, gpu_of, value_bytes
from orchestrator.spec.gpus import ASSUMED_GPU, GPUS
from orchestrator.spec.parallelism import layouts
from orchestrator.spec.units import GIB, format_size

_DOUBT_BYTES = 2 * GIB  # per GPU: vLLM measures its working memory at start, and may find this much more
_SHORTEST_CONTEXT = 1024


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
    for name in GPUS:
        if enough := next(filter(_fits, _others(footprint, gpu=name, data_parallel=1)), None):
            return f"no node of these has enough, and a worker is one node; {enough.pool.gpus} {name} GPUs would do"
    return "no node has enough, and a worker is one node; use a checkpoint that is quantized further"
