"""The cheapest way to serve one trace: disaggregated or aggregated, fixed or autoscaled, and on which GPUs."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.launch.simulated import ranks_of
from orchestrator.planning.candidates import Arithmetic, Candidate, RuledOut, ranked
from orchestrator.planning.designs import AGGREGATED, DISAGGREGATED, Design, Designer
from orchestrator.planning.search import Search, cheapest, objective_of
from orchestrator.planning.trials import Trial, all_cores, run_autoscaled, run_trial
from orchestrator.pools import Role
from orchestrator.simulator.replay import Replay, replays_of
from orchestrator.simulator.subject import ASSUMED_SHARED_BYTES
from orchestrator.spec.units import format_size
from orchestrator.traffic.trace import Trace

KINDS = ("fixed split", "fixed aggregated", "autoscaled split", "autoscaled aggregated")
_TRIAL_RAM_TIER = 4  # times the engine's own cache
_CACHE_SIZES = (0, 0.25, 0.5, 1, 2, 4)  # times the spec's shared cache
_LOOSER = {"ttft": 2, "itl": 1.5}
_MAX_CHALLENGERS, _MAX_LOOSER_CHALLENGERS, _TRIES_FOR_EACH = 16, 4, 2
_OTHER_LAYOUT = "the profile times prompts on workers of another size"


@dataclass(frozen=True)
class Loosening:
    target: str
    seconds: float
    cheapest: Candidate | None  # if one is cheaper than the plan's


@dataclass(frozen=True)
class Plan:
    designer: Designer
    candidates: list[Candidate]
    ruled_out: list[RuledOut]
    changes: dict[str, Trial]  # the cheapest fixed split, with one thing changed
    looser: list[Loosening]
    router: object
    by_cache_size: dict[int, Trial]  # the winner's hardware, autoscaled, with a shared cache of so many bytes

    @property
    def winner(self) -> Candidate | None:
        return cheapest(self.candidates)

    def of_kind(self, kind: str) -> Candidate | None:
        return _foremost([candidate for candidate in self.candidates if candidate.kind == kind])

    def on_gpu(self, gpu: str) -> Candidate | None:
        return _foremost(_only_on(gpu, self.candidates))


def make_plan(designer: Designer, trace: Trace, folder: Path, report: Callable[[Candidate, Trial], None]) -> Plan:
    arithmetic = Arithmetic(trace) if designer.prices else None
    candidates, ruled_out = ranked(designer, arithmetic) if arithmetic else (_in_both_forms(designer), [])
    with replays_of(trace.requests, folder) as replays:
        first = replays.of(designer.base)
        with all_cores(first) as cores:
            search = Search(designer, replays, cores, max(trace.requests[-1].due_s, 1) / 3600, report)
            (_search_hardware if arithmetic else _search_sizes)(search, candidates)
            split = cheapest(candidate for candidate in candidates if candidate.kind == "fixed split")
            variations = _variations(search, split, trace.shares_prefixes()) if split else {}
            changes = {name: cores.submit(run_trial, it, designer.base.targets) for name, it in variations.items()}
            with ThreadPoolExecutor(len(_LOOSER)) as threads:
                looser = list(threads.map(lambda key: _loosened(search, candidates, arithmetic, key), _LOOSER))
            results = {name: future.result() for name, future in changes.items()}
            by_cache_size = _with_other_caches(search, cheapest(candidates)) if trace.shares_prefixes() else {}
    return Plan(designer, candidates, ruled_out, results, looser, first.cluster.router, by_cache_size)


def _in_both_forms(designer: Designer) -> list[Candidate]:
    candidates = [
        Candidate(Design(roles), is_scaled) for is_scaled in (True, False) for roles in (DISAGGREGATED, AGGREGATED)
    ]
    stated = designer.spec(designer.own)["models"][designer.base.name].get("simulated") or {}
    if stated.get("profile") and len({str(pool.layout) for pool in designer.base.model.pools.by_role().values()}) > 1:
        for candidate in candidates[1::2]:
            candidate.obstacle = _OTHER_LAYOUT
    return candidates


def _search_sizes(search: Search, candidates: list[Candidate]) -> None:
    def search_one(autoscaled: Candidate, fixed: Candidate) -> None:
        search.enter(autoscaled)
        search.search_in_full(fixed, {role: round(need) for role, need in autoscaled.needs.items()})

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(search_one, candidates[:2], candidates[2:]))


def _search_hardware(search: Search, candidates: list[Candidate]) -> None:
    """Each kind and each GPU type gets a replayed figure, even if it cannot win."""
    groups = [[candidate for candidate in candidates if candidate.kind == kind] for kind in KINDS]
    groups += [_only_on(gpu, candidates) for gpu in search.designer.prices]
    with ThreadPoolExecutor(len(groups)) as threads:
        for _ in range(_TRIES_FOR_EACH):
            open_ones = (
                [it for it in group if not (it.trials or it.obstacle)] for group in groups if not cheapest(group)
            )
            list(threads.map(search.enter, {group[0] for group in open_ones if group}))
    search.challenge(candidates, math.inf, _MAX_CHALLENGERS)


def _loosened(search: Search, strict: list[Candidate], arithmetic: Arithmetic | None, target: str) -> Loosening:
    targets, winner = search.designer.base.model.targets, cheapest(strict)
    seconds = getattr(targets, target) * _LOOSER[target]
    designer = search.designer.changed(targets=targets.model_dump() | {target: seconds})
    if arithmetic:
        candidates = ranked(designer, arithmetic)[0]
    else:
        candidates = [replace(it, trials=[]) for it in strict if not winner or it.design == winner.design]
    ceiling = 0.98 * objective_of(winner)  # replays differ by about that much
    replace(search, designer=designer, report=lambda *_: None).challenge(candidates, ceiling, _MAX_LOOSER_CHALLENGERS)
    best = cheapest(candidates)
    return Loosening(target, seconds, best if objective_of(best) < ceiling else None)


def _variations(search: Search, split: Candidate, shares_prefixes: bool) -> dict[str, Replay]:
    assert split.best
    replay = search.replay(split, sizes := split.best.pools)
    is_kv = replay.cluster.router is not None
    routing = "split, round-robin" if is_kv else "split, KV routing"
    variations = {routing: replace(replay, cluster=replace(replay.cluster, router=None if is_kv else {}))}
    if shares_prefixes:
        engine = replay.cluster.engines[Role.PREFILL]
        tokens = ranks_of(engine) * engine["num_gpu_blocks"] * engine["block_size"]
        size = _TRIAL_RAM_TIER * tokens * engine["kv_transfer_bytes_per_token"]
        name, cache = ("no", None) if replay.model.cache else (format_size(size), {"cpu": size})
        with suppress(InputError):  # a model that can have no tier, or a pool whose `memory` is too small for it
            other = replace(search, designer=search.designer.changed(cache=cache))
            variations[f"split, {name} RAM tier"] = other.replay(split, sizes)
    return variations


def _with_other_caches(search: Search, winner: Candidate | None) -> dict[int, Trial]:
    cache = search.designer.base.model.cache
    if not (winner and winner.best and cache and cache.shared):
        return {}
    runs = {}
    for size in (int(times * (cache.shared.size or ASSUMED_SHARED_BYTES)) for times in _CACHE_SIZES):
        shared = cache.shared.model_dump(mode="json", exclude_none=True) | {"size": size} if size else None
        designer = search.designer.changed(cache=cache.model_dump(mode="json", exclude_none=True) | {"shared": shared})
        with suppress(InputError):  # too small for one block
            replay = replace(search, designer=designer).replay(winner, winner.best.pools)
            runs[size] = search.cores.submit(run_autoscaled, replay, designer.subject(winner.design).goal)
    return {size: run.result()[0] for size, run in runs.items()}


def _only_on(gpu: str, candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if {layout.gpu for layout in candidate.design.layouts} == {gpu}]


def _foremost(candidates: list[Candidate]) -> Candidate | None:
    return cheapest(candidates) or next((it for it in candidates if it.trials), candidates[0] if candidates else None)
