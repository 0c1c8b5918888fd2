"""Replays requests against one model of a spec, on the hardware that its `simulated` section describes."""

import bisect
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.backends.replay.simulator import Cluster, Controller, run_simulator, write_requests
from orchestrator.backends.replay.subject import Subject
from orchestrator.errors import InputError
from orchestrator.launch.command import router_settings
from orchestrator.launch.simulated import simulated_engine
from orchestrator.pools import PoolKey, Role
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import TICK_S, ModelObservation, Observation
from orchestrator.scaling.policy import Policy
from orchestrator.scaling.tuning import Tuning
from orchestrator.spec.model import Model
from orchestrator.timeline import EventRecorder, History
from orchestrator.traffic.request import Outcome, Request

TOO_LONG, NOT_AWAKE = "prompt too long", "not awake within wakeTimeout"
USUAL_START = datetime(2024, 1, 1, tzinfo=UTC)  # a Monday


@dataclass(frozen=True)
class Replay:
    model: Model
    cluster: Cluster
    requests_file: Path
    refused: Sequence[Outcome]

    def run(self, controller: Controller | None = None) -> tuple[list[Outcome], float]:
        """Each request's outcome, and the GPU-hours."""
        asleep_s: list[float] = []  # the ticks at which a pool had no ready worker
        awake_s: list[float] = []

        def watching(time_s: float, seen: ModelObservation) -> Mapping[Role, int]:
            assert controller
            (awake_s if all(pool.workers.ready for pool in seen.pools.values()) else asleep_s).append(time_s)
            return controller(time_s, seen)

        def as_the_gateway_ends_it(outcome: Outcome) -> Outcome:
            """The simulator would let it wait for ever."""
            index = bisect.bisect(awake_s, outcome.due_s)
            waited_s = awake_s[index] - outcome.due_s - TICK_S if index < len(awake_s) else 0
            is_late = waited_s > self.model.wake_timeout
            return Outcome(outcome.due_s, outcome.input_tokens, error=NOT_AWAKE) if is_late else outcome

        replayed = run_simulator(self.requests_file, self.cluster, controller and watching)
        outcomes = map(as_the_gateway_ends_it, replayed.outcomes) if asleep_s else replayed.outcomes
        pools = self.model.pools.by_role()
        gpu_seconds = sum(seconds * pools[role].gpus for role, seconds in replayed.worker_seconds.items())
        return [*outcomes, *self.refused], gpu_seconds / 3600


def cluster_of(subject: Subject, folder: Path) -> Cluster:
    """The router's queue policy is written to `folder`."""
    model, pools = subject.model, subject.model.pools.by_role()
    router: dict[str, Any] | None = None
    if (settings := router_settings(model)).kv_aware:
        router = {}
        if policy := settings.queue_policy():
            (folder / "router-policy.yaml").write_text(policy)
            router["router_policy_config"] = str(folder.absolute() / "router-policy.yaml")
    return Cluster(
        engines={role: simulated_engine(model, role, subject.shape) for role in pools},
        sizes={role: pool.initial_size for role, pool in pools.items()},
        startup_s=subject.startup_s,
        router=router,
    )


@contextmanager
def replay_of(subject: Subject, requests: Sequence[Request], folder: Path) -> Iterator[Replay]:
    model, shape, cluster = subject.model, subject.shape, cluster_of(subject, folder)
    held = min((engine["num_gpu_blocks"] - 1) * engine["block_size"] for engine in cluster.engines.values())
    longest = min(held, model.engine.max_model_len or (shape.context_tokens if shape else None) or math.inf)
    refused = [Outcome(r.due_s, r.input_tokens, error=TOO_LONG) for r in requests if r.input_tokens >= longest]
    if len(refused) == len(requests):
        raise InputError(f"All {len(refused):,} prompts are longer than the {longest:,} tokens that a worker takes")
    fitting = (
        r._replace(output_tokens=int(min(r.output_tokens, longest - r.input_tokens)))  # as an engine cuts an answer
        for r in requests
        if r.input_tokens < longest
    )
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        write_requests(fitting, Path(scratch, "requests.jsonl"))
        yield Replay(model, cluster, Path(scratch, "requests.jsonl"), refused)


class Autoscaler:
    """The policy as the simulator's controller, with a record of what it did."""

    def __init__(
        self,
        goal: Goal,
        sizes: Mapping[Role, int],
        progress: Callable[[float], None] | None = None,
        start_s: float = USUAL_START.timestamp(),
        tuning: Tuning | None = None,
    ) -> None:
        """`start_s` is the trace's first moment on the wall clock, for schedules."""
        (self._name,) = goal.targets
        self._policy, self._progress, self._start_s = Policy(goal, tuning), progress, start_s
        self._recorder = EventRecorder({PoolKey(self._name, role): size for role, size in sizes.items()})
        self._recorder.begin(0)

    @property
    def history(self) -> History:
        return self._recorder.history

    def __call__(self, time_s: float, seen: ModelObservation) -> Mapping[Role, int]:
        decision = self._policy.decide(Observation(self._start_s + time_s, {self._name: seen}))
        self._recorder.decided(time_s, decision)
        self._recorder.counted(time_s, {key: seen.pools[key.role].workers.ready for key in decision})
        if self._progress:
            self._progress(time_s)
        return {key.role: pool.desired for key, pool in decision.items()}
