"""Changes of role under the real policy, in Dynamo's simulator."""

import itertools
import random

import pytest

from orchestrator.planning.trials import run_autoscaled
from orchestrator.pools import ROLE_CHANGE_S, Move, Role, WorkerCounts, move_towards
from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.request import Request
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.specs import linear_profile, offline_model, write_spec

P, D = Role.PREFILL, Role.DECODE
STARTUP_S = 120


@pytest.mark.parametrize(
    ("prefill", "decode", "sizes", "move"),
    [
        (WorkerCounts(4), WorkerCounts(2), (1, 4), Move(P, D, 2, 0)),
        (WorkerCounts(1, 2), WorkerCounts(3), (3, 2), Move(D, P, 1, 0)),  # in place of one that is starting
        (WorkerCounts(2, 2), WorkerCounts(1), (1, 4), Move(P, D, 1, 2)),
        (WorkerCounts(2), WorkerCounts(2), (3, 2), None),
        (WorkerCounts(2), WorkerCounts(2), (1, 1), None),
    ],
)
def test_a_pool_that_grows_gets_what_the_other_gives_up(prefill, decode, sizes, move):
    assert move_towards(dict(zip((P, D), sizes, strict=True)), {P: prefill, D: decode}) == move


def subject_with(folder, top=None, **keys):
    simulated = {"profile": linear_profile(folder, 0.1, 20, 0.0003), "kvBlocks": 598, "startup": f"{STARTUP_S}s"}
    pools = {"prefill": {"initial": 5, "max": 12}, "decode": {"initial": 2, "max": 12}}
    spec = write_spec(folder, top, source=offline_model(folder), simulated=simulated, pools=pools, **keys)
    return load_subject(spec, None)


def test_a_change_takes_seconds_and_a_start_takes_and_costs_a_whole_start_up(tmp_path):
    def replayed(sizes):
        reporting = {}

        def controller(time_s, seen):
            reporting[time_s] = len(seen.pools[D].steps)
            return dict(zip((P, D), sizes if time_s >= 10 else (5, 2), strict=True))

        with replay_of(subject, [Request(due_s, 100, 2) for due_s in range(0, 301, 5)], tmp_path) as replay:
            worker_s = replay.run(controller).gpu_hours * 3600
        return min(time_s for time_s, count in reporting.items() if count == 3) - 10, worker_s

    subject = subject_with(tmp_path, roleChange=True)
    assert replayed((4, 3)) == pytest.approx((ROLE_CHANGE_S, 7 * 300), abs=2)
    assert replayed((5, 3)) == pytest.approx((STARTUP_S, 7 * 300 + 290), abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("top", [None, {"gpuBudget": 8}], ids=["free to grow", "under a budget"])
def test_work_that_moves_to_decode_takes_its_workers_along(tmp_path, top):
    rng = random.Random(0)
    requests = [
        request
        for due_s in arrivals(lambda _: 4, 1300, rng)
        for request in independent([due_s], *((1500, 800) if rng.random() < (due_s - 600) / 40 else (7000, 40)), rng)
    ]

    def run(**keys):
        subject = subject_with(tmp_path, top, **keys)
        with replay_of(subject, requests, tmp_path) as replay:
            return run_autoscaled(replay, subject.goal)

    (without, _), (trial, history) = run(), run(roleChange=True)
    assert trial.holds and 1 - trial.attainment < (1 - without.attainment) / 3 and trial.gpu_hours < without.gpu_hours
    ways = ["to decode" in change.reason for change in history.changes if " from " in change.reason]
    assert ways and sum(before != after for before, after in itertools.pairwise(ways)) <= 2
    assert not top or all(sum(change.desired.values()) <= 8 for change in history.changes)
