"""The part of a spec that the policy may see."""

from orchestrator.scaling.goal import Bounds, Cache, Goal, LatencyTargets, Schedule
from orchestrator.spec.engine_args import drafting_of
from orchestrator.spec.model import Model, Spec


def targets_of(model: Model) -> LatencyTargets:
    return LatencyTargets(model.targets.ttft, model.targets.itl, model.targets.attainment)


def _cache_of(model: Model) -> Cache:
    return Cache.ENGINE if not model.cache else Cache.SHARED if model.cache.shared else Cache.WORKER


def goal_of(spec: Spec) -> Goal:
    return Goal(
        targets={name: targets_of(model) for name, model in spec.models.items()},
        bounds={key: Bounds(pool.min, pool.max, pool.gpus) for key, pool in spec.pools()},
        gpu_budget=spec.gpu_budget,
        idle_after_s={name: model.idle_after for name, model in spec.models.items()},
        schedules={
            name: [Schedule(floor.cron, floor.time_zone, floor.duration, floor.min) for floor in model.schedule]
            for name, model in spec.models.items()
        },
        caches={name: _cache_of(model) for name, model in spec.models.items()},
        changing_roles=frozenset(name for name, model in spec.models.items() if model.role_change),
        speculating=frozenset(name for name, model in spec.models.items() if drafting_of(model)),
    )
