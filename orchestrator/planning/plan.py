"""The cheapest way to serve one trace: disaggregated or aggregated, fixed or autoscaled, and on which GPUs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.launch.simulated import ranks_of
from orchestrator.planning.candidates import Arithmetic, Candidate, RuledOut, in_both_forms, ranked
from orchestrator.planning.designs import Designer
from orchestrator.planning.margin import Margin, margin_of
from orchestrator.planning.search import Search, cheapest
from orchestrator.planning.trials import Trial, all_cores, run_autoscaled, run_trial
from orchestrator.planning.what_ifs import WhatIf, changes_for, search_with
from orchestrator.pools import Role
from orchestrator.simulator.replay import Replay, replays_of
from orchestrator.simulator.subject import ASSUMED_SHARED_BYTES
from orchestrator.spec.units import format_size
from orchestrator.traffic.rates import at_rate
from orchestrator.traffic.trace import Trace

KINDS = ("fixed split", "fixed aggregated", "autoscaled split", "autoscaled aggregated")
_TRIAL_RAM_TIER = 4  # times the engine's own cache
_CACHE_SIZES = (0, 0.25, 0.5, 1, 2, 4)  # times the spec's shared cache
_WHAT_IFS_AT_ONCE = 3


@dataclass(frozen=True)
class Plan:
    designer: Designer
    headroom: float
    candidates: list[Candidate]
    ruled_out: list[RuledOut]
    changes: dict[str, Trial]  # the cheapest fixed split, with one thing changed
    router: object
    margin: Margin | None  # the winner's
    what_ifs: list[WhatIf] = field(default_factory=list)
    # The winner's hardware, autoscaled, with a shared cache of so many bytes.
    by_cache_size: dict[int, Trial] = field(default_factory=dict)

    @property
    def winner(self) -> Candidate | None:
        return cheapest(self.candidates)

    @property
    def runner_up(self) -> Candidate | None:
        winner = self.winner
        return cheapest(candidate for candidate in self.candidates if candidate is not winner)

    def of_kind(self, kind: str) -> Candidate | None:
        return _foremost([candidate for candidate in self.candidates if candidate.kind == kind])

    def on_gpu(self, gpu: str) -> Candidate | None:
        return _foremost(_only_on(gpu, self.candidates))


class Planner:
    def __init__(self, search: Search, trace: Trace, headroom: float, folder: Path) -> None:
        self.search, self._trace, self._headroom, self._folder = search, trace, headroom, folder
        self._arithmetic = Arithmetic(trace, headroom) if search.designer.prices else None

    def plan(self) -> Plan:
        search, designer = self.search, self.search.designer
        candidates, ruled_out = self.searched()
        split = cheapest(candidate for candidate in candidates if candidate.kind == "fixed split")
        variations = _variations(search, split, self._trace.shares_prefixes()) if split else {}
        running = {name: search.cores.submit(run_trial, it, designer.base.targets) for name, it in variations.items()}
        winner = cheapest(candidates)
        margin = margin_of(search, winner, self._trace.requests, self._headroom, self._folder) if winner else None
        changes, router = (
            {name: it.result() for name, it in running.items()},
            search.replays.of(designer.base).cluster.router,
        )
        return Plan(designer, self._headroom, candidates, ruled_out, changes, router, margin)

    def searched(self) -> tuple[list[Candidate], list[RuledOut]]:
        search, designer = self.search, self.search.designer
        if not self._arithmetic:
            search.of_sizes(candidates := in_both_forms(designer))
            return candidates, []
        candidates, ruled_out = ranked(designer, self._arithmetic)
        of_each_kind = [[candidate for candidate in candidates if candidate.kind == kind] for kind in KINDS]
        search.enter_one_of_each([*of_each_kind, *(_only_on(gpu, candidates) for gpu in designer.prices)])
        search.challenge(candidates)
        return candidates, ruled_out

    def with_what_ifs(self, plan: Plan, report: Callable[[WhatIf, int, int], None]) -> Plan:
        """`report` gets each as it ends, with how many have ended, and of how many."""
        search, changes = replace(self.search, report=lambda *_: None), list(changes_for(plan.designer, self._trace))
        with ThreadPoolExecutor(_WHAT_IFS_AT_ONCE) as threads:
            running = [threads.submit(search_with, one, search, self._arithmetic, plan.winner) for one in changes]
            try:
                for done, what_if in enumerate(as_completed(running), 1):
                    report(what_if.result(), done, len(running))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
        by_cache_size = _with_other_caches(search, plan.winner) if self._trace.shares_prefixes() else {}
        return replace(plan, what_ifs=[what_if.result() for what_if in running], by_cache_size=by_cache_size)


@contextmanager
def planner_for(
    designer: Designer, trace: Trace, headroom: float, folder: Path, report: Callable[[Candidate, Trial], None]
) -> Iterator[Planner]:
    with ExitStack() as stack:
        replays = stack.enter_context(replays_of(trace.requests, folder))
        heavier = stack.enter_context(replays_of(at_rate(trace.requests, 1 + headroom), folder)) if headroom else None
        cores = stack.enter_context(all_cores((heavier or replays).of(designer.base)))
        hours = max(trace.requests[-1].due_s, 1) / 3600
        yield Planner(Search(designer, replays, heavier, cores, hours, report), trace, headroom, folder)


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
