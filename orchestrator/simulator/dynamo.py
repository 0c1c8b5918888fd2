"""Dynamo's simulator. It is private and changes between releases, so every use of it is here."""

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.errors import TrimtabError
from orchestrator.launch.simulated import launch_config, ranks_of
from orchestrator.pools import Role, WorkerCounts
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.observation import TICK_S, ModelObservation, Outcomes, PoolObservation, Step, Traffic
from orchestrator.traffic.request import Outcome, Request

Controller = Callable[[float, ModelObservation], Mapping[Role, int]]
_MAX_REQUESTS_PER_RANK = 256  # the simulator's default
_LONGEST_ANSWER_S, _MAX_RUNS = 2 * 3600, 8
_MAX_LOOKS = 10  # at the traffic in one tick; each costs as much time as simulating a few requests
_INSTANT_GB_PER_S = 10_000.0
_NEARLY = 0.9  # of the ITL target; with a lower mean, hardly any request misses it
JAMMED = "unanswered when the simulator jammed on a decode worker's full KV"


@dataclass(frozen=True)
class Cluster:
    engines: Mapping[Role, Mapping[str, Any]]
    sizes: Mapping[Role, int]
    startup_s: float
    router: Mapping[str, Any] | None  # keyword arguments of KvRouterConfig; None for round-robin
    targets: LatencyTargets


@dataclass(frozen=True)
class RequestsFile:
    path: Path
    block_tokens: int
    last_s: float  # when the last is due


class Jam(TrimtabError):
    """Where decode workers have little KV, an overload can leave the simulator with requests that never move."""

    def __init__(self, time_s: float | None) -> None:
        super().__init__("Dynamo's simulator is stuck")
        self.time_s = time_s  # the last at which a request moved; known only with a controller


@dataclass(frozen=True)
class Simulated:
    outcomes: list[Outcome]
    waits_s: list[float]  # of each, in the router's queue before its prompt was read
    worker_seconds: dict[Role, float]  # starting and draining workers included
    duration_s: float


def write_requests(requests: Iterable[Request], path: Path) -> RequestsFile:
    """The simulator wants an id for every block, and small ones."""
    fresh, last = itertools.count(), Request(0, 0, 0)
    known: dict[int, int] = {}
    with path.open("wb") as file:
        for request in requests:
            ids = [known.setdefault(block, next(fresh)) for block in request.block_ids[: request.blocks]]
            row = {
                "timestamp": round(request.due_s * 1000, 3),
                "input_length": request.input_tokens,
                "output_length": request.output_tokens,
                "hash_ids": [*ids, *itertools.islice(fresh, request.blocks - len(ids))],
            }
            file.write(msgspec.json.encode(row) + b"\n")
            last = request
    return RequestsFile(path, last.block_tokens, last.due_s)


def with_shared_tier(engine: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """In place of each worker's RAM tier, and so fast that it takes no time."""
    speeds = dict.fromkeys(("h2d", "d2h", "shared_h2d", "shared_d2h"), _INSTANT_GB_PER_S)
    tier = {"scope": "cluster_shared", "kv_layout_id": "trimtab", "num_host_blocks": tokens // engine["block_size"] + 1}
    return {**engine, "native_host_offload": tier | {f"{way}_bandwidth_gbps": speed for way, speed in speeds.items()}}


def key_of(due_s: float, input_tokens: int) -> tuple[int, int]:
    """What tells one request from another, since the simulator's outcomes name no row."""
    return round(due_s * 1e6), input_tokens


def write_without(requests: RequestsFile, left_out: Iterable[Outcome], path: Path) -> RequestsFile:
    with path.open("wb") as file:
        file.writelines(line for line, _ in _rows_without(requests, left_out))
    return replace(requests, path=path)


def _rows_without(requests: RequestsFile, outcomes: Iterable[Outcome]) -> Iterator[tuple[bytes, Outcome]]:
    # The simulator counts from its first request.
    counts, first_ms = Counter(key_of(one.due_s, one.input_tokens) for one in outcomes), None
    with requests.path.open("rb") as lines:
        for line in lines:
            row = msgspec.json.decode(line)
            first_ms = row["timestamp"] if first_ms is None else first_ms
            due_us, tokens = key = round((row["timestamp"] - first_ms) * 1000), row["input_length"]
            counts[key] -= 1
            if counts[key] < 0:
                yield line, Outcome(due_us / 1e6, tokens, error=JAMMED)


def run_simulator(
    requests: RequestsFile, cluster: Cluster, controller: Controller | None, again: Controller
) -> Simulated:
    """Without a controller, the pools keep their sizes. `again` repeats its decisions, if the run must be repeated."""
    until_s = None
    for _ in range(_MAX_RUNS):
        try:
            return _run(requests, cluster, controller, until_s)
        except Jam as jam:  # ties are broken at random, so the next run may jam sooner
            controller = again
            until_s = None if jam.time_s is None else max(min(jam.time_s, 0.9 * (until_s or math.inf)), TICK_S)
    return _run(requests, cluster, controller, TICK_S)


def _run(requests: RequestsFile, cluster: Cluster, controller: Controller | None, until_s: float | None) -> Simulated:
    os.environ.setdefault("DYN_LOG", "error")  # read at import
    from dynamo import _core

    arguments: dict[str, Any] = {"router_mode": "round_robin"}
    if cluster.router is not None:
        arguments = {"router_mode": "kv_router", "router_config": _core.KvRouterConfig(**cluster.router)}
    for role, engine in cluster.engines.items():
        whole = role is Role.AGGREGATED
        description = {"startup_time": cluster.startup_s or None, **launch_config(engine)}
        arguments["extra_engine_args" if whole else f"{role}_engine_args"] = json.dumps(description)
        arguments["num_workers" if whole else f"num_{role}_workers"] = cluster.sizes[role]
    ticks = _Ticks(cluster, controller, requests.last_s) if controller else None
    if ticks:
        arguments |= {
            "scaling_policy": ticks,
            "telemetry_callback": ticks.on_telemetry,
            "telemetry_sample_interval_ms": TICK_S * 1000,
        }
    try:
        result = _core.run_mocker_trace_replay(
            [requests.path],
            trace_block_size=requests.block_tokens,
            max_sim_time_ms=until_s and until_s * 1000,
            capture_per_request=True,
            capture_planner_details=False,
            **arguments,
        )
    except Exception as error:  # it raises nothing more particular
        if (ticks and ticks.is_jammed) or "in-flight requests remaining" in str(error):
            raise Jam(ticks.moved_s if ticks else None) from error
        raise TrimtabError(f"Dynamo's simulator failed: {error}") from error
    seconds = {role: float(result.summary[f"{_side(role)}_worker_seconds"]) for role in cluster.engines}
    rows = result.per_request or ()
    waits_s = [
        (row["routing_history"][0]["queue_wait_ms"] or 0) / 1000 if row["routing_history"] else 0 for row in rows
    ]
    outcomes = list(map(_outcome, rows))
    stuck = [outcome for _, outcome in _rows_without(requests, outcomes)] if until_s else []
    duration_s = until_s if until_s and stuck else result.summary["duration_ms"] / 1000
    return Simulated(outcomes + stuck, waits_s + [0] * len(stuck), seconds, duration_s)


def _side(role: Role) -> str:
    return "decode" if role.decodes else "prefill"


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


def _outcome(row: Mapping[str, Any]) -> Outcome:
    # A request that was preempted finds its own blocks again, which is no hit.
    first = row["admission_history"][0] if row["readmission_count"] else row
    return Outcome(
        due_s=row["arrival_time_ms"] / 1000,
        input_tokens=row["input_length"],
        output_tokens=row["output_length"],
        cached_tokens=first["reused_input_tokens"],
        ttft_s=_seconds(row["ttft_ms"]),
        itl_s=_seconds(row["itl_ms"]),
        error=None if row["terminal_status"] == "completed" else row["terminal_status"],
    )


class _Ticks:
    """Shows the controller what a live deployment would, and no more.

    Live, each request is judged by its own record. The simulator tells only the means of the requests that ended since
    it was last asked, so while requests may miss it is asked so often that those are nearly always of one request.
    """

    def __init__(self, cluster: Cluster, controller: Controller, last_s: float) -> None:
        self.moved_s, self.is_jammed = 0.0, False
        self._cluster, self._controller, self._last_s = cluster, controller, last_s
        self._telemetry: Mapping[str, Any] = {}
        self._looks: list[Mapping[str, Any]] = []  # at the traffic, since the controller's last tick
        self._looks_per_tick, self._tick_ms = 1, 0.0

    def initial_tick_ms(self) -> float:
        return TICK_S * 1000

    def on_telemetry(self, sample: Mapping[str, Any]) -> None:
        self._telemetry = sample

    def on_tick(self, snapshot: Mapping[str, Any]) -> dict[str, float | None]:
        self._looks.append(snapshot["traffic"])
        targets: dict[str, float | None] = {"target_prefill": None, "target_decode": None}
        if len(self._looks) == self._looks_per_tick:
            self._tick_ms += TICK_S * 1000
            targets |= {f"target_{_side(role)}": size for role, size in self._decide(snapshot).items()}
        return targets | {"next_tick_ms": self._tick_ms + TICK_S * 1000 * (len(self._looks) + 1) / self._looks_per_tick}

    def _decide(self, snapshot: Mapping[str, Any]) -> Mapping[Role, int]:
        looks, self._looks, now_s = self._looks, [], self._tick_ms / 1000
        self.moved_s = now_s if any(look["shape_count"] for look in looks) else self.moved_s
        if now_s > max(self.moved_s, self._last_s + self._cluster.startup_s) + _LONGEST_ANSWER_S:
            self.is_jammed = True
            raise Jam(self.moved_s)
        pools = {role: self._pool(role, snapshot) for role in self._cluster.engines}
        traffic, outcomes = self._traffic(looks), Outcomes()
        for look in looks:
            if look["ttft_count"]:
                outcomes = outcomes.plus(_judged(look, self._cluster.targets))
        self._looks_per_tick = self._looks_needed(traffic, outcomes)
        return self._controller(now_s, ModelObservation(pools, traffic, outcomes=outcomes))

    def _looks_needed(self, traffic: Traffic, outcomes: Outcomes) -> int:
        if not traffic.measured:
            return self._looks_per_tick
        targets = self._cluster.targets
        could_be_late = outcomes.total_ttft_s > targets.ttft_s
        could_be_slow = (traffic.mean_itl_s or 0) > _NEARLY * targets.itl_s
        return min(math.ceil(2 * traffic.measured), _MAX_LOOKS) if could_be_late or could_be_slow else 1

    def _pool(self, role: Role, snapshot: Mapping[str, Any]) -> PoolObservation:
        side, engine = _side(role), self._cluster.engines[role]
        ready, starting, draining = (snapshot[f"{state}_{side}_ids"] for state in ("active", "starting", "draining"))
        return PoolObservation(
            WorkerCounts(ready=len(ready), starting=len(starting), draining=len(draining)),
            _steps(snapshot[f"{side}_fpm_snapshots"], ready, ranks_of(engine)),
            kv_capacity_tokens=engine["num_gpu_blocks"] * engine["block_size"],
            most_requests=_MAX_REQUESTS_PER_RANK,
            router_backlog=self._telemetry.get(f"router_pending_{side}_requests", 0),
            ranks=ranks_of(engine),
            first_startup_s=self._cluster.startup_s,
        )

    def _traffic(self, looks: Sequence[Mapping[str, Any]]) -> Traffic:
        def mean(name: str, count: str, unit: float = 1) -> float | None:
            requests = sum(look[count] for look in looks)
            return sum(look[name] * look[count] for look in looks) / requests / unit if requests else None

        routed = self._telemetry.get("traffic", {})
        return Traffic(
            duration_s=TICK_S,
            arrivals=sum(look["num_req"] for look in looks),
            measured=sum(look["ttft_count"] for look in looks),
            mean_input_tokens=mean("avg_isl", "shape_count"),
            mean_output_tokens=mean("avg_osl", "shape_count"),
            cached_share=routed["avg_router_kv_hit_rate"] if routed.get("router_kv_hit_rate_count") else None,
            mean_ttft_s=mean("avg_ttft_ms", "ttft_count", 1000),
            mean_itl_s=mean("avg_itl_ms", "itl_count", 1000),
        )


def _judged(look: Mapping[str, Any], targets: LatencyTargets) -> Outcomes:
    """Exact for one request. Several are taken to share their total TTFT at random, and to have one ITL."""
    count, total_ttft_s = look["ttft_count"], look["ttft_count"] * look["avg_ttft_ms"] / 1000
    late = count * (1 - targets.ttft_s / total_ttft_s) ** (count - 1) if total_ttft_s > targets.ttft_s else 0
    slow = look["itl_count"] if look["avg_itl_ms"] / 1000 > targets.itl_s else 0
    missed = late + slow - late * slow / count
    return Outcomes(count, 0, count, missed, late, slow, count, total_ttft_s)


def _steps(reports: Sequence[Mapping[str, Any]], ready: Sequence[int], ranks: int) -> list[Step]:
    # A live worker says that it is idle from its start.
    steps = dict.fromkeys(itertools.product(ready, range(ranks)), Step())
    for report in reports:
        if (rank := (report["worker_id"], report["dp_rank"])) in steps:
            steps[rank] = Step(
                duration_s=report["wall_time"],
                prefill_tokens=report["sum_prefill_tokens"],
                decode_requests=report["num_decode_requests"],
                kv_tokens=report["sum_decode_kv_tokens"],
                queued_prefills=report["num_queued_prefill"],
                queued_decodes=report["num_queued_decode"],
                queued_kv_tokens=report["sum_queued_decode_kv_tokens"],
            )
    return list(steps.values())
