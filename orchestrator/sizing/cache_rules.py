"""The rules for a model's KV tiers: what cannot hold anything, and what would not pay."""

import itertools
from collections.abc import Iterator

from orchestrator.pools import Role
from orchestrator.sizing.footprint import gpu_of, is_on_gpus, kv_value_bytes
from orchestrator.sizing.memory import SHARED_TIER, offloaded_bytes_per_token, tier_sizes
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.choices import Compression, EngineKind
from orchestrator.spec.document import Finding, error, note, warning
from orchestrator.spec.gpus import TERAFLOPS
from orchestrator.spec.model import Model
from orchestrator.spec.units import MIB, format_size

_MIN_TIER = MIB
_PREFILL_EFFICIENCY = 0.5  # of a GPU's peak
_KEYS = {"RAM": ("cpu",), "disk": ("disk", "size"), SHARED_TIER: ("shared", "size")}


def review_cache(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    if model.cache is None:
        return
    disk, shared = model.cache.disk, model.cache.shared
    sizes = model.cache.cpu, disk.size if disk else None, shared.size if shared else None
    for size, path in zip(sizes, _KEYS.values(), strict=True):
        if size and size < _MIN_TIER:
            yield error(f"{format_size(size)} is too small for a tier; give a unit, like {size}Gi", "cache", *path)
    if disk and model.engine.kind is EngineKind.MOCK:
        yield note("simulated workers have no disk tier", "cache", "disk")
    if shared and model.engine.kind is EngineKind.MOCK:
        yield note("mock workers have no shared tier; `simulate` and `plan` model it", "cache", "shared")
    if shared and shape and is_on_gpus(model):
        yield from _shared_speed(model, shape)
    if disk and disk.compression is Compression.FP8:
        where = ("cache", "disk", "compression")
        if kv_value_bytes(model, shape) == 1:
            yield error("the KV cache is fp8 already; remove this key", *where)
        else:
            yield warning("fp8 is lossy: answers can change after a disk hit", *where)


def review_tiers(model: Model, role: Role, shape: ModelShape | None) -> Iterator[Finding]:
    sizes = tier_sizes(model, role, shape)
    on_gpu = model.engine.kind is EngineKind.GPU
    longest = model.engine.max_model_len or (shape.context_tokens if shape and on_gpu else None)
    ranks = model.pools.by_role()[role].data_parallel
    own = None if sizes[0].tokens is None else sizes[0].tokens // ranks
    if model.engine.kv_cache_size and longest and own is not None and own < longest and role is not Role.ENCODE:
        too_few = f"holds {own:,} tokens on each {role} rank, less than one request of {longest:,}"
        yield error(f"{too_few}; raise it, or lower maxModelLen", "engine", "kvCacheSize")
    for upper, lower in itertools.pairwise(sizes):
        path = _KEYS[lower.name]
        if lower.tokens is not None and lower.tokens < model.engine.block_size:
            yield error(f"the {lower.name} tier cannot hold one block of KV; raise it", "cache", *path)
        elif lower.name != SHARED_TIER and lower.tokens and upper.tokens and lower.tokens <= upper.tokens:
            about = "about " if upper.estimated else ""
            yield warning(
                f"the {lower.name} tier keeps {lower.tokens:,} tokens and the {upper.name} cache above it "
                f"{about}{upper.tokens:,}, so it will rarely hold anything that is not there too; raise it",
                *("cache", *path),
            )


def _shared_speed(model: Model, shape: ModelShape) -> Iterator[Finding]:
    pool = next(pool for role, pool in model.pools.by_role().items() if role.prefills)
    flops = TERAFLOPS.get(gpu_of(model, pool).name, TERAFLOPS["h100"]) * 1e12 * pool.tensor_parallel
    tokens_per_s = _PREFILL_EFFICIENCY * flops / (2 * shape.active_parameters)
    computed_gb_per_s = tokens_per_s * (offloaded_bytes_per_token(model, pool, shape) or 0) / 1e9
    if (speed := model.simulated.shared_cache_gb_per_s) < computed_gb_per_s:
        yield warning(
            f"loading a hit at {speed:g} GB/s is slower than computing it, since one worker computes about "
            f"{computed_gb_per_s:.2g} GB of KV a second. If your store is faster, set simulated.sharedCacheGBps",
            *("cache", "shared"),
        )
