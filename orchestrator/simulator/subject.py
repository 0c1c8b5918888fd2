"""The one model of a spec that a replay is about."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cache.shared import MEASURED_GB_PER_S
from orchestrator.errors import InputError
from orchestrator.pools import Role
from orchestrator.scaling.goal import Goal, LatencyTargets
from orchestrator.signals.goal import goal_of
from orchestrator.sizing.footprint import gpu_of, names_a_gpu
from orchestrator.sizing.shape import ModelShape
from orchestrator.sizing.speculation import accept_rates
from orchestrator.sizing.timings import with_timings
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.document import Document
from orchestrator.spec.engine_args import not_simulated
from orchestrator.spec.gpus import ASSUMED_GPU
from orchestrator.spec.load import check_document, read_document
from orchestrator.spec.model import Engine, Model
from orchestrator.spec.pool import TimedPool
from orchestrator.spec.units import GIB, format_size

_USUAL_STARTUP_S = 90.0
ASSUMED_SHARED_BYTES = 256 * GIB


@dataclass(frozen=True)
class Subject:
    name: str
    model: Model  # with its timings
    shape: ModelShape | None
    goal: Goal
    notes: list[str]
    prices: Mapping[Role, float] | None  # per GPU-hour, if every pool has one
    document: Document  # the whole spec, as it was written
    folder: Path  # beside which its paths lie

    @property
    def targets(self) -> LatencyTargets:
        return self.goal.targets[self.name]

    @property
    def startup_s(self) -> float:
        return _USUAL_STARTUP_S if self.model.simulated.startup is None else self.model.simulated.startup


def load_subject(path: Path, name: str | None) -> Subject:
    return subject_of(read_document(path), path.absolute().parent, name)


def subject_of(document: Document, folder: Path, name: str | None) -> Subject:
    checked = check_document(replace(document, data=_with_the_cpus_limits(document.data)), folder, EngineKind.MOCK)
    models = checked.spec.models
    name = name or (next(iter(models)) if len(models) == 1 else None)
    if name is None or name not in models:
        raise InputError(f"--model: name the model that the trace is for, one of {', '.join(models)}")
    model = with_timings(name, models[name])
    spec = checked.spec.model_copy(update={"models": {name: model}})
    if spec.gpu_budget:
        spec.gpu_budget -= sum(pool.min * pool.gpus for key, pool in checked.spec.pools() if key.model != name)
    prices = {key.role: price for key, _ in spec.pools() if (price := spec.price(key)) is not None}
    priced = prices if prices.keys() == model.pools.by_role().keys() else None
    return Subject(name, model, checked.shapes[name], goal_of(spec), _assumptions(model), priced, document, folder)


def _with_the_cpus_limits(data: Any) -> Any:
    """A copy. Its small blocks and short context are defaults of that engine, which `mock` would not take over."""
    data = copy.deepcopy(data)
    with suppress(AttributeError, KeyError, TypeError):  # the check says what is wrong with it
        for model in data["models"].values():
            if (model.get("engine") or {}).get("kind") == EngineKind.CPU:
                usual = Engine(kind=EngineKind.CPU).model_dump(include={"block_size", "max_model_len"})
                model["engine"] = usual | model["engine"]
    return data


def _assumptions(model: Model) -> list[str]:
    simulated, shared = model.simulated, model.cache and model.cache.shared
    unnamed = [role for role, pool in model.pools.by_role().items() if gpu_of(model, pool) is ASSUMED_GPU]
    is_timed = all(isinstance(pool, TimedPool) for pool in model.pools.by_role().values())
    is_sized = simulated.kv_blocks or names_a_gpu(model) or is_timed
    rates, unknown = accept_rates(model), not_simulated(model, has_gpu_timings=names_a_gpu(model))
    notes = {
        f"a replay knows nothing of {', '.join(unknown)}, which may change a worker's speed": unknown,
        f"drafted tokens are taken to be accepted at {rates}; set simulated.acceptRates": (
            rates and not simulated.accept_rates
        ),
        "checking drafts takes no time, unless the profile was recorded with them": rates and not names_a_gpu(model),
        "the cache tiers are not simulated on a worker that speculates": rates
        and model.cache
        and model.pools.aggregated,
        f"{' and '.join(unnamed)} is taken to run on H100s; name its `gpu`": unnamed and names_a_gpu(model),
        "step times are Dynamo's generic ones; set simulated.gpu or simulated.profile": not simulated.profile,
        "a worker's KV size is a guess; set simulated.gpu or simulated.kvBlocks": not is_sized,
        f"workers are taken to start in {_USUAL_STARTUP_S:.0f} s; set simulated.startup": simulated.startup is None,
        "router.localPrefill is not simulated": model.router.local_prefill is not LocalPrefill.NEVER,
        f"the shared cache is taken to hold {format_size(ASSUMED_SHARED_BYTES)}; set its size": shared
        and not shared.size,
        f"the shared cache is taken to move {MEASURED_GB_PER_S:g} GB/s; set simulated.sharedCacheGBps": (
            shared and simulated.shared_cache_gb_per_s == MEASURED_GB_PER_S
        ),
        "the disk tier is not simulated": model.cache and model.cache.disk,
    }
    return [note for note, applies in notes.items() if applies]
