"""Gets this machine ready for a spec, and refuses one that it cannot hold before anything is installed or started."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.backends.local.engine_env import engine_python, envoy_program, given_python
from orchestrator.backends.local.host import (
    LOOPBACK,
    Host,
    Needs,
    available_memory,
    claim_free_port,
    claim_port,
    find_gpus,
)
from orchestrator.backends.local.model_files import model_folder, versions_of, with_local_parts
from orchestrator.backends.local.shared_cache import check_valkey, shards_memory
from orchestrator.backends.local.state import chosen_folder, own_folder
from orchestrator.errors import InputError, TrimtabError
from orchestrator.pools import PoolKey
from orchestrator.sizing.memory import offload_tiers, worker_memory
from orchestrator.sizing.timings import with_timings
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.load import CheckedSpec
from orchestrator.spec.model import Model, Spec
from orchestrator.spec.units import format_size

_CONTROL_PORT_OFFSET, _METRICS_PORT_OFFSET = 1000, 1001


def worker_needs(checked: CheckedSpec, key: PoolKey) -> Needs:
    model = checked.spec.models[key.model]
    pool = model.pools.by_role()[key.role]
    gpus = pool.gpus if model.engine.kind is EngineKind.GPU else 0
    return Needs(worker_memory(model, key.role, checked.shapes[key.model]) * pool.nodes, gpus)


def fit_to_host(checked: CheckedSpec, host: Host, say: Callable[[str], None]) -> Spec:
    """The spec, with its GPU budget cut to the devices that there are."""
    spec = checked.spec
    first = [(worker_needs(checked, key), pool.initial_size) for key, pool in spec.pools()]
    gpus = sum(needs.gpus * count for needs, count in first)
    memory = sum(needs.memory_bytes * count for needs, count in first) + shards_memory(spec)
    if any(needs.gpus for needs, _ in first) and not host.gpus:
        raise TrimtabError("The gpu engine needs an NVIDIA GPU, and none was found. Try --engine cpu or --engine mock.")
    if gpus > len(host.gpus):
        raise TrimtabError(f"The pools start on {gpus} GPUs, and this machine has {len(host.gpus)}. Make them smaller.")
    if memory > host.memory_bytes:
        raise TrimtabError(
            f"The pools start with {format_size(memory)} of memory, and {format_size(host.memory_bytes)} is free. "
            "Lower `initial`, `min`, `memory` or the sizes in `cache`."
        )
    _check_shared_memory(spec)
    for name, model in spec.models.items():
        check_valkey(name, model)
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


def _make_folder(key: str, path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{key}: cannot make {path}: {error.strerror}") from None
    if not os.access(path, os.W_OK):
        raise InputError(f"{key}: cannot write to {path}")


def _check_files(name: str, model: Model, say: Callable[[str], None]) -> None:
    if model.shared_cache and model.shared_cache.path:
        _make_folder(f"models.{name}.cache.shared.path", model.shared_cache.path)
    if model.engine.kind is EngineKind.MOCK or not (model.cache and (disk := model.cache.disk)):
        return
    _make_folder(f"models.{name}.cache.disk.path", disk.path)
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


@dataclass(frozen=True)
class ControlOptions:
    host: str = LOOPBACK
    port: int = 0  # 0 picks one: 1000 above the API's, if that is free
    tls: Path | None = None
    metrics_port: int = 0  # likewise, 1001 above


@dataclass(frozen=True)
class Options:
    host: str = LOOPBACK
    port: int = 0  # 0 picks a free one
    logs: Path | None = None  # and state; a folder of the spec's own if absent
    engine_python: Path | None = None
    control: ControlOptions = field(default_factory=ControlOptions)


@dataclass(frozen=True)
class ReadySpec:
    """A spec, with all that it needs on this machine."""

    checked: CheckedSpec
    spec: Spec  # fitted to this machine, and to the files on it
    folders: dict[str, Path]
    pythons: dict[EngineKind, Path]
    versions: dict[str, dict[str, str]]  # by model, and then by alias


@dataclass(frozen=True)
class Setup:
    first: ReadySpec
    host: Host
    options: Options  # with its ports
    envoy: Path
    logs: Path
    say: Callable[[str], None]


@contextmanager
def prepare(checked: CheckedSpec, spec_file: Path, options: Options, say: Callable[[str], None]) -> Iterator[Setup]:
    with ExitStack() as claims:
        port = claim_port(options.host, options.port, claims) if options.port else claim_free_port(claims)
        control = replace(
            options.control,
            port=_side_port(options, options.control.port, _CONTROL_PORT_OFFSET, "--control-port", claims),
            metrics_port=_side_port(
                options, options.control.metrics_port, _METRICS_PORT_OFFSET, "--metrics-port", claims
            ),
        )
        engines = [str(model.engine.kind) for model in checked.spec.models.values()]
        logs = chosen_folder(options.logs, claims) if options.logs else own_folder(spec_file, engines, port, claims)
        host = Host([], available_memory())
        first = make_ready(checked, host, options, say)
        envoy = envoy_program(say)
        yield Setup(first, host, replace(options, port=port, control=control), envoy, logs, say)


def make_ready(checked: CheckedSpec, host: Host, options: Options, say: Callable[[str], None]) -> ReadySpec:
    models = checked.spec.models
    for name, model in models.items():
        if model.engine.kind is EngineKind.MOCK:
            models[name] = with_timings(name, model)
    kinds = {model.engine.kind for model in models.values()}
    given = options.engine_python and given_python(options.engine_python)
    if EngineKind.GPU in kinds:
        host.gpus = host.gpus or find_gpus()
    spec = fit_to_host(checked, host, say)
    folders = {name: model_folder(name, model, say) for name, model in models.items()}
    local = {name: with_local_parts(name, model, say) for name, model in models.items()}
    pythons = {kind: given or engine_python(kind, say) for kind in kinds}
    versions = {name: versions_of(name, model) for name, model in models.items()}
    return ReadySpec(checked, spec.model_copy(update={"models": local}), folders, pythons, versions)


def _side_port(options: Options, chosen: int, offset: int, flag: str, claims: ExitStack) -> int:
    if chosen:
        return claim_port(options.control.host, chosen, claims, f"{flag} or --control-host")
    if options.port:
        with suppress(TrimtabError, OverflowError):
            return claim_port(options.control.host, options.port + offset, claims)
    return claim_free_port(claims)
