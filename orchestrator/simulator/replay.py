"""Replays requests against one model of a spec, with the autoscaler as the simulator's controller.

Dynamo's simulator would end at the first request that a full queue refuses, so those are worked out here.

A replay without the limit shows when each class of the queue can pass a request on. A limited queue is never the
longer one, so it has those chances too, and loses the ones that find it empty.
"""

import bisect
import heapq
import math
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.launch.command import router_settings
from orchestrator.launch.simulated import ranks_of, simulated_engine
from orchestrator.pools import ROLE_CHANGE_S, PoolKey, Role
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import TICK_S, ModelObservation, Observation
from orchestrator.scaling.policy import Policy
from orchestrator.scaling.timeline import EventRecorder, History
from orchestrator.scaling.tuning import Tuning
from orchestrator.simulator.cache_hits import HitCosts, SharedTier, Surcharge, with_hit_costs
from orchestrator.simulator.dynamo import (
    Cluster,
    Controller,
    RequestsFile,
    key_of,
    run_simulator,
    with_shared_tier,
    write_requests,
    write_without,
)
from orchestrator.simulator.roles import MovableWorkers
from orchestrator.simulator.subject import ASSUMED_SHARED_BYTES, Subject
from orchestrator.sizing.memory import shared_cache_bytes
from orchestrator.spec.model import Model
from orchestrator.traffic.request import Cost, Outcome, Request, token_totals

QUEUE_FULL = "refused: the router's queue is full"
TOO_LONG, NOT_AWAKE = "prompt too long", "not awake within wakeTimeout"
_NO_LIMIT = 10**9
USUAL_START = datetime(2024, 1, 1, tzinfo=UTC)  # a Monday


def overflowing(
    outcomes: Sequence[Outcome], waits_s: Sequence[float], lengths: Sequence[int], limit_at: Callable[[float], int]
) -> list[Outcome]:
    """`lengths` are where the classes begin, in uncached tokens. `limit_at` gives a class's room at a time."""
    queued = sorted((pair for pair in zip(outcomes, waits_s, strict=True) if pair[1]), key=lambda pair: pair[0].due_s)
    chances: list[tuple[float, int]] = []
    waiting, refused = Counter[int](), []
    for outcome, wait_s in queued:
        while chances and chances[0][0] <= outcome.due_s:
            kind = heapq.heappop(chances)[1]
            waiting[kind] = max(waiting[kind] - 1, 0)
        kind = bisect.bisect(lengths, outcome.input_tokens - outcome.cached_tokens)
        heapq.heappush(chances, (outcome.due_s + wait_s, kind))
        if waiting[kind] < limit_at(outcome.due_s):
            waiting[kind] += 1
        else:
            refused.append(Outcome(outcome.due_s, outcome.input_tokens, error=QUEUE_FULL))
    return refused


@dataclass(frozen=True)
class Replayed:
    outcomes: list[Outcome]
    gpu_hours: float
    cost: Cost | None  # if every pool has a price


@dataclass(frozen=True)
class Replay:
    model: Model
    cluster: Cluster
    requests: RequestsFile
    refused: Sequence[Outcome]
    surcharges: Mapping[tuple[int, int], Surcharge]  # by `key_of`
    prices: Mapping[Role, float] | None = None  # per GPU-hour

    def run(self, controller: Controller | None = None) -> Replayed:
        cluster, movable = self.cluster, None
        if controller and self.model.role_change:
            controller = movable = MovableWorkers(controller, cluster.sizes, cluster.startup_s)
            cluster = replace(cluster, startup_s=ROLE_CHANGE_S)
        ticks = _Recording(controller, cluster)
        run, shed = run_simulator(self.requests, cluster, controller and ticks, ticks.again), []
        if self.cluster.router is not None:
            settings = router_settings(self.model)
            shed = overflowing(
                run.outcomes,
                run.waits_s,
                settings.queue_lengths,
                lambda at: settings.most_waiting * ticks.prefill_ranks(at),
            )
        if shed:  # The controller has seen them arrive, as a live one would, so its decisions stand.
            with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
                admitted = write_without(self.requests, shed, Path(scratch, "requests.jsonl"))
                run = run_simulator(admitted, cluster, controller and ticks.again, ticks.again)

        def as_the_gateway_ends_it(outcome: Outcome) -> Outcome:
            """The simulator would let it wait for ever."""
            is_late = ticks.asleep_for_s(outcome.due_s) > self.model.wake_timeout
            return Outcome(outcome.due_s, outcome.input_tokens, error=NOT_AWAKE) if is_late else outcome

        outcomes = [
            *map(self._as_its_client_saw_it, [*map(as_the_gateway_ends_it, run.outcomes), *shed]),
            *self.refused,
        ]
        pools = self.model.pools.by_role()
        unseen_s = {role: movable.pools[role].held_back_s if movable else 0 for role in pools}
        gpu_hours = {role: (run.worker_seconds[role] + unseen_s[role]) * pools[role].gpus / 3600 for role in pools}
        cost = None
        if self.prices:
            total, tokens = sum(hours * self.prices[role] for role, hours in gpu_hours.items()), token_totals(outcomes)
            cost = Cost.of(total, run.duration_s / 3600, tokens["input"], tokens["output"])
        return Replayed(outcomes, sum(gpu_hours.values()), cost)

    def _as_its_client_saw_it(self, outcome: Outcome) -> Outcome:
        if not (surcharge := self.surcharges.get(key_of(outcome.due_s, outcome.input_tokens))):
            return outcome
        recomputed = surcharge.recomputed_tokens if outcome.cached_tokens >= surcharge.kept_tokens > 0 else 0
        return replace(
            outcome,
            due_s=outcome.due_s - surcharge.loading_s,
            ttft_s=outcome.ttft_s and outcome.ttft_s + surcharge.loading_s,
            cached_tokens=min(outcome.cached_tokens + recomputed, outcome.input_tokens),
        )


class _Recording:
    """A controller, with a record of what it saw and decided at each tick."""

    def __init__(self, controller: Controller | None, cluster: Cluster) -> None:
        self._controller, self._prefill_role = controller, next(role for role in cluster.engines if role.prefills)
        self._ranks = ranks_of(cluster.engines[self._prefill_role])
        self._times_s, self._sizes, self._prefill_workers = [0.0], [cluster.sizes], [cluster.sizes[self._prefill_role]]
        self._awake_s: list[float] = []  # the ticks at which every pool had a ready worker

    def __call__(self, time_s: float, seen: ModelObservation) -> Mapping[Role, int]:
        assert self._controller
        self._times_s.append(time_s)
        self._sizes.append(self._controller(time_s, seen))
        self._prefill_workers.append(seen.pools[self._prefill_role].workers.ready)
        if all(pool.workers.ready for pool in seen.pools.values()):
            self._awake_s.append(time_s)
        return self._sizes[-1]

    def again(self, time_s: float, _: ModelObservation) -> Mapping[Role, int]:
        return self._sizes[bisect.bisect(self._times_s, time_s) - 1]

    def prefill_ranks(self, time_s: float) -> int:
        """The ranks that read prompts. Without one, requests wait at the gateway, which has no such limit."""
        return self._ranks * self._prefill_workers[bisect.bisect(self._times_s, time_s) - 1] or _NO_LIMIT

    def asleep_for_s(self, time_s: float) -> float:
        index = bisect.bisect(self._awake_s, time_s)
        return self._awake_s[index] - time_s - TICK_S if index < len(self._awake_s) else 0


def cluster_of(subject: Subject, folder: Path) -> Cluster:
    """The router's queue policy is written to `folder`."""
    model, pools = subject.model, subject.model.pools.by_role()
    router: dict[str, Any] | None = None
    if (settings := router_settings(model)).kv_aware:
        router = {"decode_active_request_weight": settings.request_weight}
        if model.cache and model.cache.shared:
            router["host_cache_hit_weight"] = (
                1.0  # the autoscaler gets the router's hit rate, which must count them whole
            )
        if policy := replace(settings, most_waiting=_NO_LIMIT).queue_policy():
            if not (file := folder.absolute() / "router-policy.yaml").exists() or file.read_text() != policy:
                file.write_text(policy)  # only then, since other replays may be reading it
            router["router_policy_config"] = str(file)
    return Cluster(
        engines={role: _engine_of(subject, role) for role in pools},
        sizes={role: pool.initial_size for role, pool in pools.items()},
        startup_s=subject.startup_s,
        router=router,
        targets=subject.targets,
    )


def _engine_of(subject: Subject, role: Role) -> dict[str, Any]:
    engine = simulated_engine(subject.model, role, subject.shape)
    shared = _shared_tier_of(subject) if role.prefills else None
    # `cache_hits` decides what is evicted, so the simulator only needs room, also for the ids that were changed.
    return with_shared_tier(engine, 2 * (shared.tokens + shared.local_tokens)) if shared else engine


def _shared_tier_of(subject: Subject) -> SharedTier | None:
    model = subject.model
    if not (model.cache and model.cache.shared):
        return None
    engine = simulated_engine(model, next(role for role in model.pools.by_role() if role.prefills), subject.shape)
    if "native_host_offload" not in engine:
        return None
    own_blocks = max(engine["num_gpu_blocks"], engine["native_host_offload"]["num_host_blocks"]) * ranks_of(engine)
    per_token = engine["kv_cache_bytes_per_token"]
    tokens = (shared_cache_bytes(model.cache.shared) or ASSUMED_SHARED_BYTES) // per_token
    return SharedTier(tokens, own_blocks * engine["block_size"], per_token, model.simulated.shared_cache_gb_per_s * 1e9)


def longest_request(subject: Subject) -> int:
    model, shape = subject.model, subject.shape
    engines = (simulated_engine(model, role, shape) for role in model.pools.by_role())
    held = min((engine["num_gpu_blocks"] - 1) * engine["block_size"] for engine in engines)
    return int(min(held, model.engine.max_model_len or (shape.context_tokens if shape else None) or math.inf))


_Written = tuple[RequestsFile, list[Outcome], dict[tuple[int, int], Surcharge]]


class Replays:
    """Of the same requests on any hardware. They are written once for each length limit and cost of a hit."""

    def __init__(self, requests: Sequence[Request], folder: Path, scratch: Path) -> None:
        self._requests, self._folder, self._scratch = requests, folder, scratch
        self._longest = max(request.input_tokens + request.output_tokens for request in requests)
        self._written: dict[tuple[int, HitCosts | None], _Written] = {}
        self._have_ids = any(request.block_ids for request in requests)
        self._lock = threading.Lock()

    def of(self, subject: Subject) -> Replay:
        with self._lock:
            costs = HitCosts(subject.model.simulated.profile, _shared_tier_of(subject)) if self._have_ids else None
            if (key := (min(longest_request(subject), self._longest + 1), costs)) not in self._written:
                self._written[key] = self._write(*key)
            return Replay(subject.model, cluster_of(subject, self._folder), *self._written[key], subject.prices)

    def _write(self, limit: int, costs: HitCosts | None) -> _Written:
        refused = [Outcome(r.due_s, r.input_tokens, error=TOO_LONG) for r in self._requests if r.input_tokens >= limit]
        if len(refused) == len(self._requests):
            raise InputError(f"All {len(refused):,} prompts are longer than the {limit:,} tokens that a worker takes")
        fitting = (
            r._replace(output_tokens=min(r.output_tokens, limit - r.input_tokens))  # as an engine cuts an answer
            for r in self._requests
            if r.input_tokens < limit
        )
        path = self._scratch / f"requests-{len(self._written)}.jsonl"
        if not costs:
            return write_requests(fitting, path), refused, {}
        changed = with_hit_costs(fitting, costs)
        first_ms = round(changed[0][0].due_s * 1000, 3)  # the simulator counts from its first request
        surcharges = {
            key_of((round(request.due_s * 1000, 3) - first_ms) / 1000, request.input_tokens): surcharge
            for request, surcharge in changed
            if surcharge.loading_s or surcharge.recomputed_tokens
        }
        return write_requests((request for request, _ in changed), path), refused, surcharges


@contextmanager
def replays_of(requests: Sequence[Request], folder: Path) -> Iterator[Replays]:
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        yield Replays(requests, folder, Path(scratch))


@contextmanager
def replay_of(subject: Subject, requests: Sequence[Request], folder: Path) -> Iterator[Replay]:
    with replays_of(requests, folder) as replays:
        yield replays.of(subject)


class Autoscaler:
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
        self._recorder.counted(time_s, {key: seen.pools[key.role].workers.ready for key in decision})
        self._recorder.decided(time_s, decision, self._policy.goal.changing_roles)
        if self._progress:
            self._progress(time_s)
        return {key.role: pool.desired for key, pool in decision.items()}
