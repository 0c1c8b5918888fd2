"""The one model of a spec that a replay is about."""

from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.scaling.goal import Goal, LatencyTargets
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.footprint import gpu_of, names_a_gpu
from orchestrator.spec.goal import goal_of
from orchestrator.spec.gpu_timings import with_gpu_timings
from orchestrator.spec.gpus import ASSUMED_GPU
from orchestrator.spec.load import load_spec
from orchestrator.spec.model import Model
from orchestrator.spec.profile import check_profile
from orchestrator.spec.shape import ModelShape

_USUAL_STARTUP_S = 90.0


@dataclass(frozen=True)
class Subject:
    name: str
    model: Model
    shape: ModelShape | None
    goal: Goal
    notes: list[str]
    stated: Model  # before its GPUs' timings were looked up

    def changed(self, **keys: object) -> "Subject":
        stated = self.stated.model_copy(update=keys)
        return replace(self, model=with_gpu_timings(self.name, stated), stated=stated)

    @property
    def targets(self) -> LatencyTargets:
        return self.goal.targets[self.name]

    @property
    def startup_s(self) -> float:
        return _USUAL_STARTUP_S if self.model.simulated.startup is None else self.model.simulated.startup


def load_subject(path: Path, name: str | None) -> Subject:
    checked = load_spec(path, EngineKind.MOCK)
    models = checked.spec.models
    name = name or (next(iter(models)) if len(models) == 1 else None)
    if name is None or name not in models:
        raise InputError(f"--model: name the model that the trace is for, one of {', '.join(models)}")
    model = with_gpu_timings(name, models[name])
    check_profile(name, model.simulated.profile)
    spec = checked.spec.model_copy(update={"models": {name: model}})
    if spec.gpu_budget:
        spec.gpu_budget -= sum(pool.min * pool.gpus for key, pool in checked.spec.pools() if key.model != name)
    return Subject(name, model, checked.shapes[name], goal_of(spec), _assumptions(model), models[name])


def _assumptions(model: Model) -> list[str]:
    simulated = model.simulated
    unnamed = [role for role, pool in model.pools.by_role().items() if gpu_of(model, pool) is ASSUMED_GPU]
    is_sized = simulated.kv_blocks or names_a_gpu(model)
    notes = {
        f"{' and '.join(unnamed)} is taken to run on H100s; name its `gpu`": unnamed and names_a_gpu(model),
        "step times are Dynamo's generic ones; set simulated.gpu or simulated.profile": not simulated.profile,
        "a worker's KV size is a guess; set simulated.gpu or simulated.kvBlocks": not is_sized,
        f"workers are taken to start in {_USUAL_STARTUP_S:.0f} s; set simulated.startup": simulated.startup is None,
        "router.localPrefill is not simulated": model.router.local_prefill is not LocalPrefill.NEVER,
        "the disk tier is not simulated": model.cache and model.cache.disk,
    }
    return [note for note, applies in notes.items() if applies]
