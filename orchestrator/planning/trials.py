"""Replays of one trace on different clusters, on all cores, each run once."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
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

    @property
    def objective(self) -> float:
        """What trials are compared by."""
        return self.cost.per_hour if self.cost else self.gpu_hours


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
    )


def run_autoscaled(replay: Replay, goal: Goal, tuning: Tuning | None = None) -> tuple[Trial, History]:
    autoscaler = Autoscaler(goal, replay.cluster.sizes, tuning=tuning)
    (targets,) = goal.targets.values()
    return run_trial(replay, targets, autoscaler), autoscaler.history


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
        self, replay: Replay, targets: LatencyTargets, cores: ProcessPoolExecutor, report: Callable[[Trial], None]
    ) -> None:
        self._replay, self._targets, self._cores, self._report = replay, targets, cores, report
        self._started: dict[tuple[int, ...], Future[Trial]] = {}
        self._lock = threading.Lock()

    def __call__(self, sizes: Mapping[Role, int]) -> Trial:
        key = tuple(sizes[role] for role in self._replay.cluster.engines)
        with self._lock:
            if is_new := key not in self._started:
                replay = replace(self._replay, cluster=replace(self._replay.cluster, sizes=dict(sizes)))
                self._started[key] = self._cores.submit(run_trial, replay, self._targets)
        trial = self._started[key].result()
        if is_new:
            self._report(trial)
        return trial
