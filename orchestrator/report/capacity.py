"""What each worker of a spec needs and holds, for `trimtab check`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.table import Table

from orchestrator.pools import Role
from orchestrator.report.words import plain_table
from orchestrator.sizing.footprint import Footprint, gpu_of, is_on_gpus
from orchestrator.sizing.memory import offload_tiers, tier_sizes, worker_memory
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.gpus import ASSUMED_GPU
from orchestrator.spec.load import CheckedSpec
from orchestrator.spec.model import Model, Pool
from orchestrator.spec.units import format_size


def capacity(checked: CheckedSpec) -> dict[str, Any]:
    models: dict[str, Any] = {}
    for name, model in checked.spec.models.items():
        shape = checked.shapes[name]
        pools = {
            role: {
                "min": pool.min,
                "max": pool.max,
                "gpus": pool.gpus,
                "nodes": pool.nodes,
                **_on_gpus(model, role, pool, shape),
                "memory_bytes": worker_memory(model, role, shape),
                "shared_memory_bytes": model.shared_memory_of(pool),
                "storage_bytes": tiers.storage_bytes if (tiers := offload_tiers(model, role)) else 0,
                "tiers": [asdict(size) for size in tier_sizes(model, role, shape) if role is not Role.ENCODE],
            }
            for role, pool in model.pools.by_role().items()
        }
        models[name] = {"engine": model.engine.kind, "block_size": model.engine.block_size, "pools": pools}
    return models


def _on_gpus(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> dict[str, Any]:
    gpu, is_sized = gpu_of(model, pool), is_on_gpus(model) and role is not Role.ENCODE
    weights = Footprint(model, pool, shape).weight_bytes_per_gpu if is_sized and shape and shape.is_weighed else None
    return {
        "gpu": None if gpu is ASSUMED_GPU else gpu.name,
        "data_parallel": pool.data_parallel,
        "expert_parallel": pool.expert_parallel,
        "weight_bytes_per_gpu": weights,
    }


def capacity_tables(models: dict[str, Any]) -> Iterator[Table]:
    for name, model in models.items():
        title = f"{name}: {model['engine']} engine, blocks of {model['block_size']} tokens"
        columns = ("pool", "workers", "GPUs each", "weights per GPU", "memory", "/dev/shm part", "disk")
        needs = plain_table(*columns, title=title)
        tiers = plain_table("pool", "KV tier, per worker", "size", "tokens kept")
        for role, pool in model["pools"].items():
            sizes = (_size(pool[f"{kind}_bytes"]) for kind in ("memory", "shared_memory", "storage"))
            needs.add_row(
                role, f"{pool['min']} to {pool['max']}", _gpus(pool), _size(pool["weight_bytes_per_gpu"]), *sizes
            )
            for tier in pool["tiers"]:
                basis = "an estimate" if pool["gpu"] else f"a guess, assuming GPUs of {ASSUMED_GPU.name}"
                guess = f" ({basis})" if tier["estimated"] else ""
                tokens = "unknown" if tier["tokens"] is None else f"{tier['tokens']:,}"
                tiers.add_row(role, tier["name"] + guess, _size(tier["bytes"]), tokens)
        yield from (needs, tiers)


def _gpus(pool: dict[str, Any]) -> str:
    ranks = f", {pool['data_parallel']} ranks" if pool["data_parallel"] > 1 else ""
    nodes = f" on {pool['nodes']} nodes" if pool["nodes"] > 1 else ""
    return f"{pool['gpus']} {pool['gpu'] or ''}".strip() + nodes + ranks


def _size(size_bytes: int | None) -> str:
    return format_size(size_bytes) if size_bytes else "-"
