"""Compares the ways to serve one trace: a fixed split, fixed aggregated workers, and the autoscaler."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from orchestrator.backends.replay.replay import Replay
from orchestrator.backends.replay.subject import Subject
from orchestrator.launch.simulated import ranks_of, simulated_engine
from orchestrator.planning.search import cheapest_split, smallest, typical_sizes
from orchestrator.planning.trials import FixedTrials, Trial, all_cores, run_autoscaled, run_trial
from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds
from orchestrator.spec.model import Cache, Pool, Pools
from orchestrator.spec.units import format_size

_TRIAL_RAM_TIER = 4  # times the engine's own cache


@dataclass(frozen=True)
class Plan:
    split: Trial | None
    aggregated: Trial | None
    autoscaled: Trial
    splits_tried: list[Trial]
    aggregated_tried: list[Trial]
    changes: dict[str, Trial]  # the cheapest split, with one thing changed

    def options(self) -> dict[str, Trial | None]:
        return {"fixed split": self.split, "fixed aggregated": self.aggregated, "autoscaled": self.autoscaled}

    @property
    def winner(self) -> str | None:
        costs = {name: trial.gpu_hours for name, trial in self.options().items() if trial and trial.holds}
        return min(costs, key=costs.__getitem__, default=None)


def make_plan(subject: Subject, replay: Replay, *, shares_prefixes: bool, report: Callable[[Trial], None]) -> Plan:
    split, whole = _both_forms(subject)
    with all_cores(replay) as cores, ThreadPoolExecutor(1) as aside:
        autoscaling = cores.submit(run_autoscaled, replay, subject.goal)
        splits = FixedTrials(_on(replay, split), subject.targets, cores, report)
        wholes = FixedTrials(_on(replay, whole), subject.targets, cores, report)
        workers = sum(replay.cluster.sizes.values())
        bounds = _bounds(whole)[Role.AGGREGATED]
        count = aside.submit(smallest, lambda size: wholes({Role.AGGREGATED: size}).holds, workers, bounds)
        autoscaled, history = autoscaling.result()
        typical = typical_sizes(history)
        guess = {role: typical.get(role) or -(-sum(typical.values()) // 2) for role in _bounds(split)}
        best = cheapest_split(splits, guess, _bounds(split))
        if best and _gpus(split, best.pools) > (subject.goal.gpu_budget or float("inf")):
            best = None
        variations = _variations(split, _on(replay, split), best.pools, shares_prefixes) if best else {}
        changes = {name: cores.submit(run_trial, other, subject.targets) for name, other in variations.items()}
        aggregated = wholes({Role.AGGREGATED: size}) if (size := count.result()) else None
        results = {name: future.result() for name, future in changes.items()}
        return Plan(best, aggregated, autoscaled, splits.done, wholes.done, results)


def _both_forms(subject: Subject) -> tuple[Subject, Subject]:
    pools = subject.stated.pools.by_role()
    if whole := pools.get(Role.AGGREGATED):
        half = _like(whole, whole.max)
        return subject.changed(pools=Pools(prefill=half, decode=half)), subject
    together = _like(pools[Role.DECODE], sum(pool.max for pool in pools.values()))
    return subject, subject.changed(pools=Pools(aggregated=together))


def _like(pool: Pool, max_workers: int) -> Pool:
    return pool.model_copy(update={"min": 1, "max": max_workers, "initial": None})


def _on(replay: Replay, subject: Subject) -> Replay:
    engines = {role: simulated_engine(subject.model, role, subject.shape) for role in subject.model.pools.by_role()}
    return replace(replay, model=subject.model, cluster=replace(replay.cluster, engines=engines))


def _bounds(subject: Subject) -> dict[Role, Bounds]:
    budget = subject.goal.gpu_budget
    return {
        role: Bounds(floor, max(min(pool.max, budget // pool.gpus), floor) if budget else pool.max, pool.gpus)
        for role, pool in subject.model.pools.by_role().items()
        for floor in [max(pool.min, 1)]
    }


def _gpus(subject: Subject, sizes: Mapping[Role, int]) -> int:
    return sum(sizes[role] * pool.gpus for role, pool in subject.model.pools.by_role().items())


def _variations(
    subject: Subject, replay: Replay, sizes: Mapping[Role, int], shares_prefixes: bool
) -> dict[str, Replay]:
    replay = replace(replay, cluster=replace(replay.cluster, sizes=sizes))
    is_kv = replay.cluster.router is not None
    routing = "split, round-robin" if is_kv else "split, KV routing"
    variations = {routing: replace(replay, cluster=replace(replay.cluster, router=None if is_kv else {}))}
    if subject.model.cache and shares_prefixes:
        variations["split, no RAM tier"] = _on(replay, subject.changed(cache=None))
    elif shares_prefixes:
        engine = replay.cluster.engines[Role.PREFILL]
        tokens = ranks_of(engine) * engine["num_gpu_blocks"] * engine["block_size"]
        size = _TRIAL_RAM_TIER * tokens * engine["kv_transfer_bytes_per_token"]
        variations[f"split, {format_size(size)} RAM tier"] = _on(replay, subject.changed(cache=Cache(cpu=size)))
    return variations
