"""What each worker of a spec needs and holds, for `trimtab check`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.table import Table

from orchestrator.pools import Role
from orchestrator.report.tables import plain_table
from orchestrator.spec.load import CheckedSpec
from orchestrator.spec.sizing import ASSUMED_GPU_BYTES, offload_tiers, tier_sizes, worker_memory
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
                "memory_bytes": worker_memory(model, role, shape),
                "shared_memory_bytes": model.shared_memory_of(pool),
                "storage_bytes": tiers.storage_bytes if (tiers := offload_tiers(model, role)) else 0,
                "tiers": [asdict(size) for size in tier_sizes(model, role, shape) if role is not Role.ENCODE],
            }
            for role, pool in model.pools.by_role().items()
        }
        models[name] = {"engine": model.engine.kind, "block_size": model.engine.block_size, "pools": pools}
    return models


def capacity_tables(models: dict[str, Any]) -> Iterator[Table]:
    for name, model in models.items():
        title = f"{name}: {model['engine']} engine, blocks of {model['block_size']} tokens"
        needs = plain_table("pool", "workers", "GPUs each", "memory", "of it /dev/shm", "disk", title=title)
        tiers = plain_table("pool", "KV tier, per worker", "size", "tokens kept")
        for role, pool in model["pools"].items():
            sizes = (_size(pool[f"{kind}_bytes"]) for kind in ("memory", "shared_memory", "storage"))
            needs.add_row(role, f"{pool['min']} to {pool['max']}", str(pool["gpus"]), *sizes)
            for tier in pool["tiers"]:
                guess = f" (a guess, for GPUs of {format_size(ASSUMED_GPU_BYTES)})" if tier["estimated"] else ""
                tokens = "unknown" if tier["tokens"] is None else f"{tier['tokens']:,}"
                tiers.add_row(role, tier["name"] + guess, _size(tier["bytes"]), tokens)
        yield from (needs, tiers)


def _size(size_bytes: int | None) -> str:
    return format_size(size_bytes) if size_bytes else "-"
