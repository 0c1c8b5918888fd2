"""Refuses, before anything is installed or started, a spec that this machine cannot hold."""

import os
import shutil
from collections.abc import Callable

from orchestrator.backends.local.host import Host, Needs
from orchestrator.errors import InputError, TrimtabError
from orchestrator.pools import PoolKey
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.load import CheckedSpec
from orchestrator.spec.model import Model, Spec
from orchestrator.spec.sizing import offload_tiers, worker_memory
from orchestrator.spec.units import format_size


def worker_needs(checked: CheckedSpec, key: PoolKey) -> Needs:
    model = checked.spec.models[key.model]
    gpus = model.pools.by_role()[key.role].gpus if model.engine.kind is EngineKind.GPU else 0
    return Needs(worker_memory(model, key.role, checked.shapes[key.model]), gpus)


def fit_to_host(checked: CheckedSpec, host: Host, say: Callable[[str], None]) -> Spec:
    """The spec, with its GPU budget cut to the devices that there are."""
    spec = checked.spec
    first = [(worker_needs(checked, key), pool.initial_size) for key, pool in spec.pools()]
    gpus = sum(needs.gpus * count for needs, count in first)
    memory = sum(needs.memory_bytes * count for needs, count in first)
    if any(needs.gpus for needs, _ in first) and not host.gpus:
        raise TrimtabError("The gpu engine needs an NVIDIA GPU, and none was found. Try --engine cpu or --engine mock.")
    if gpus > len(host.gpus):
        raise TrimtabError(f"The pools start on {gpus} GPUs, and this machine has {len(host.gpus)}. Make them smaller.")
    if memory > host.memory_bytes:
        raise TrimtabError(
            f"The pools start with {format_size(memory)} of memory, and {format_size(host.memory_bytes)} is free. "
            "Lower `initial`, `min`, `memory` or `cache.cpu`."
        )
    _check_shared_memory(spec)
    for name, model in spec.models.items():
        _check_files(name, model, say)
    if all(needs.gpus for needs, _ in first):
        return spec.model_copy(update={"gpu_budget": min(spec.gpu_budget or len(host.gpus), len(host.gpus))})
    return spec


def _check_shared_memory(spec: Spec) -> None:
    needed = sum(spec.models[key.model].shared_memory_of(pool) * pool.initial_size for key, pool in spec.pools())
    if needed > (free := shutil.disk_usage("/dev/shm").free):
        raise TrimtabError(
            f"The workers need {format_size(needed)} of /dev/shm, and {format_size(free)} is free. "
            "In Docker, raise --shm-size."
        )


def _check_files(name: str, model: Model, say: Callable[[str], None]) -> None:
    if model.engine.kind is EngineKind.MOCK or not (model.cache and (disk := model.cache.disk)):
        return
    try:
        disk.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"models.{name}.cache.disk.path: cannot make {disk.path}: {error.strerror}") from None
    if not os.access(disk.path, os.W_OK):
        raise InputError(f"models.{name}.cache.disk.path: cannot write to {disk.path}")
    volume = shutil.disk_usage(disk.path)
    for role, pool in model.pools.by_role().items():
        storage = tiers.storage_bytes if (tiers := offload_tiers(model, role)) else 0
        if storage * pool.initial_size > volume.total:
            needs = f"the first workers need {format_size(storage * pool.initial_size)}"
            raise TrimtabError(
                f"models.{name}.cache.disk.size: {needs}, and the disk holds {format_size(volume.total)}"
            )
        if storage * pool.max > volume.free:
            needs = f"{pool.max} workers' disk tiers can take {format_size(storage * pool.max)}"
            say(f"warning: {needs}, and {format_size(volume.free)} is free in {disk.path}")
