"""How much a planned spec can take: the traffic at which it breaks, and what the loss of one worker does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from orchestrator.planning.candidates import Candidate
from orchestrator.planning.search import Search, smallest
from orchestrator.planning.trials import run_pools
from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds, Goal
from orchestrator.scaling.observation import ModelObservation
from orchestrator.simulator.replay import Autoscaler, Replay, replays_of
from orchestrator.traffic.rates import MAX_REQUESTS, at_rate
from orchestrator.traffic.request import Outcome, Request, attainment, holds

_STEP, _MAX_SCALE, _FIRST_GUESS = 1.05, 4, 4


@dataclass(frozen=True)
class WorkerLoss:
    """One worker leaves when its pool is busiest, and its successor takes a start-up."""

    attainment_meanwhile: float
    attainment: float  # of the whole trace, as is the next
    holds: bool
    was_the_only_one: bool


@dataclass(frozen=True)
class Margin:
    max_rate_scale: float  # the most traffic with which it was seen to hold, in times the trace's
    breaks_at: float | None  # the least with which it was seen not to; None if it held at all that was tried
    losses: Mapping[Role, WorkerLoss]
    startup_s: float


def margin_of(search: Search, winner: Candidate, requests: Sequence[Request], headroom: float, folder: Path) -> Margin:
    assert winner.best
    sizes, subject = winner.best.pools, search.designer.subject(winner.design)
    replay = search.replay(winner, sizes)
    losses = {
        role: search.cores.submit(
            run_with_a_loss, replay, subject.goal, winner.is_autoscaled, role, _busiest_s(requests, role, replay)
        )
        for role in sizes
    }

    def scale_at(step: int) -> float:
        return round((1 + headroom) * _STEP**step, 2)

    @cache
    def breaks(step: int) -> bool:
        with replays_of(at_rate(requests, scale_at(step)), folder) as replays:
            heavier = search.replay(winner, sizes, replays)
            return not search.cores.submit(run_pools, heavier, subject.goal, winner.is_autoscaled).result()[0].holds

    last = max(int(math.log(min(_MAX_SCALE, MAX_REQUESTS / len(requests)) / (1 + headroom), _STEP)), 0)
    first_broken = smallest(breaks, _FIRST_GUESS, Bounds(1, last)) if last else None
    return Margin(
        scale_at(first_broken - 1 if first_broken else last),
        first_broken and scale_at(first_broken),
        {role: loss.result() for role, loss in losses.items()},
        subject.startup_s,
    )


def run_with_a_loss(replay: Replay, goal: Goal, is_autoscaled: bool, role: Role, from_s: float) -> WorkerLoss:
    (targets,), first_sizes = goal.targets.values(), replay.cluster.sizes
    autoscaler, lost_s, was_the_only_one = Autoscaler(goal, first_sizes), math.inf, False

    def controller(time_s: float, seen: ModelObservation) -> Mapping[Role, int]:
        nonlocal lost_s, was_the_only_one
        sizes, workers = autoscaler(time_s, seen) if is_autoscaled else first_sizes, seen.pools[role].workers
        if lost_s < math.inf or time_s < from_s or workers.starting or not workers.ready:
            return sizes  # a pool that shrinks would lose a starting worker first
        lost_s, was_the_only_one = time_s, workers.ready == 1
        return sizes if was_the_only_one else {**sizes, role: workers.ready - 1}

    def is_meanwhile(outcome: Outcome) -> bool:
        return lost_s <= outcome.due_s < lost_s + replay.cluster.startup_s

    outcomes = replay.run(controller).outcomes
    if was_the_only_one:  # the simulator cannot empty a pool under load, and there is nothing to simulate
        outcomes = [replace(one, error="no worker") if is_meanwhile(one) else one for one in outcomes]
    meanwhile = attainment(list(filter(is_meanwhile, outcomes)) or outcomes, targets)
    return WorkerLoss(meanwhile or 0, attainment(outcomes, targets) or 0, holds(outcomes, targets), was_the_only_one)


def _busiest_s(requests: Sequence[Request], role: Role, replay: Replay) -> float:
    """When the start-up's worth of time begins that brings the pool most tokens."""
    due_s = np.array([request.due_s for request in requests])
    totals = np.cumsum([0, *(one.output_tokens if role is Role.DECODE else one.input_tokens for one in requests)])
    tokens = totals[np.searchsorted(due_s, due_s + replay.cluster.startup_s)] - totals[:-1]
    return float(due_s[tokens.argmax()])
