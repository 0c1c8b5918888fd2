"""Replays of one trace on different clusters, on all cores, each run once."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import psutil

from orchestrator.pools import Role
from orchestrator.scaling.goal import Goal, LatencyTargets
from orchestrator.scaling.timeline import History
from orchestrator.scaling.tuning import Tuning
from orchestrator.simulator.dynamo import Controller
from orchestrator.simulator.replay import Autoscaler, Replay
from orchestrator.traffic.request import Cost, attainment, cached_share, holds, percentile_ms, token_totals

SAME_COST = 1.01  # times another; replays of one layout differ by as much
_MEMORY_PER_RUN, _MEMORY_PER_TRACE_BYTE = 300 * 2**20, 80


@dataclass(frozen=True)
class Trial:
    pools: Mapping[Role, int]  # for a controlled run, at the start
    attainment: float
    holds: bool
    gpu_hours: float
    ttft_p99_ms: float | None
    ttft_max_ms: float | None
    cached_share: float
    requests: int
    failed: int
    gpus: Mapping[Role, int]  # per worker
    layouts: Mapping[Role, Mapping[str, object]] = field(default_factory=dict)  # a worker's GPUs, in the spec's keys
    tokens: Mapping[str, int] = field(default_factory=dict)
    cost: Cost | None = None
    peak_gpus: Mapping[str, int] = field(default_factory=dict)  # the most in use at once, by type; "" if none is named
    attainment_with_headroom: float | None = None  # if that was replayed, and `holds` then covers it too

    @property
    def objective(self) -> float:
        """What trials are compared by."""
        return self.cost.per_hour if self.cost else self.gpu_hours

    @property
    def safety(self) -> float:
        return self.attainment if self.attainment_with_headroom is None else self.attainment_with_headroom


def safest_of_the_cheapest(trials: Iterable[Trial]) -> Trial | None:
    holding = [trial for trial in trials if trial.holds]
    equals = [trial for trial in holding if trial.objective <= SAME_COST * min(one.objective for one in holding)]
    return max(equals, key=lambda trial: (trial.safety, -trial.objective), default=None)


def run_trial(replay: Replay, targets: LatencyTargets, controller: Controller | None = None) -> Trial:
    replayed = replay.run(controller)
    outcomes = replayed.outcomes
    ttfts = [outcome.ttft_s for outcome in outcomes]
    return Trial(
        replay.cluster.sizes,
        attainment(outcomes, targets) or 0,
        holds(outcomes, targets),
        replayed.gpu_hours,
        percentile_ms(ttfts, 99),
        percentile_ms(ttfts, 100),
        cached_share(outcomes) or 0,
        len(outcomes),
        sum(bool(outcome.error) for outcome in outcomes),
        {role: pool.gpus for role, pool in replay.model.pools.by_role().items()},
        {role: pool.layout for role, pool in replay.model.pools.by_role().items()},
        token_totals(outcomes),
        replayed.cost,
        _peak_gpus(replay, [replay.cluster.sizes]),
    )


def run_autoscaled(replay: Replay, goal: Goal, tuning: Tuning | None = None) -> tuple[Trial, History]:
    autoscaler = Autoscaler(goal, replay.cluster.sizes, tuning=tuning)
    (targets,) = goal.targets.values()
    trial, history = run_trial(replay, targets, autoscaler), autoscaler.history
    sizes = [{key.role: size for key, size in change.desired.items()} for change in history.changes]
    return replace(trial, peak_gpus=_peak_gpus(replay, sizes)), history


def run_pools(replay: Replay, goal: Goal, is_autoscaled: bool) -> tuple[Trial, History]:
    (targets,) = goal.targets.values()
    return run_autoscaled(replay, goal) if is_autoscaled else (run_trial(replay, targets), History())


def run_with_headroom(
    usual: Replay, heavier: Replay | None, goal: Goal, is_autoscaled: bool, ceiling: float
) -> tuple[Trial, History]:
    """The figures are those of the usual traffic. What fails it, or costs more than `ceiling`, is tried no further."""
    trial, history = run_pools(usual, goal, is_autoscaled)
    if not (heavier and trial.holds and trial.objective < ceiling):
        return trial, history
    stressed, _ = run_pools(heavier, goal, is_autoscaled)
    peak = {gpu: max(count, stressed.peak_gpus.get(gpu, 0)) for gpu, count in trial.peak_gpus.items()}
    return replace(trial, holds=stressed.holds, attainment_with_headroom=stressed.attainment, peak_gpus=peak), history


def _peak_gpus(replay: Replay, sizes_over_time: Iterable[Mapping[Role, int]]) -> dict[str, int]:
    peak = Counter[str]()
    for sizes in sizes_over_time:
        in_use = Counter[str]()
        for role, pool in replay.model.pools.by_role().items():
            in_use[pool.gpu or ""] += sizes[role] * pool.gpus
        peak |= in_use
    return dict(peak)


@contextmanager
def all_cores(replay: Replay) -> Iterator[ProcessPoolExecutor]:
    memory = _MEMORY_PER_RUN + _MEMORY_PER_TRACE_BYTE * replay.requests.path.stat().st_size
    count = max(min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // memory), 1)
    # The simulator does not return to Python to be interrupted, so Ctrl-C must end a worker outright.
    context, as_by_default = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    cores = ProcessPoolExecutor(count, context, signal.signal, as_by_default)
    try:
        yield cores
    finally:
        cores.shutdown(cancel_futures=True)


class FixedTrials:
    """Callable from several threads, which then share the cores."""

    def __init__(
        self, start: Callable[[Mapping[Role, int]], Future[tuple[Trial, History]]], report: Callable[[Trial], None]
    ) -> None:
        self._start, self._report = start, report
        self._started: dict[frozenset[tuple[Role, int]], Future[tuple[Trial, History]]] = {}
        self._lock = threading.Lock()

    def __call__(self, sizes: Mapping[Role, int]) -> Trial:
        key = frozenset(sizes.items())
        with self._lock:
            if is_new := key not in self._started:
                self._started[key] = self._start(sizes)
        trial, _ = self._started[key].result()
        if is_new:
            self._report(trial)
        return trial
