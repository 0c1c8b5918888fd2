"""Frontends that do not find their workers, in virtual time."""

import math

import pytest

from orchestrator.backends.kubernetes.revisions import Group
from orchestrator.backends.kubernetes.stuck_frontends import StuckFrontends


def pod(name, *, is_ready=False, is_starting=False, failure=None):
    state = {"conditions": {"Ready": (is_ready, None)}, "is_starting": is_starting, "failure": failure}
    return {"name": name, "uid": name, "deadline_s": math.inf} | state


def running(frontend, component="frontend", *, decode_is_ready=True):
    pods = {component: frontend, "prefill": pod("p", is_ready=True), "decode": pod("d", is_ready=decode_is_ready)}
    return {"m": {"abc": {name: Group({"name": name}, [one]) for name, one in pods.items()}}}


def replaced_after_s(finder, seen, from_s=0):
    return next((time_s for time_s in range(3600) if finder.to_replace(seen, from_s + time_s)), None)


@pytest.mark.parametrize("component", ["frontend", "batch"])
def test_its_time_begins_when_every_pool_has_a_ready_worker(component):
    finder, frontend = StuckFrontends(), pod("f", is_starting=True)
    assert replaced_after_s(finder, running(frontend, component, decode_is_ready=False)) is None
    assert replaced_after_s(finder, running(frontend, component), from_s=3600) == 46


def test_each_successor_gets_twice_the_time():
    finder = StuckFrontends()
    waits_s = [replaced_after_s(finder, running(pod(f"f{n}", is_starting=True)), 3600 * n) for n in range(3)]
    assert waits_s == [46, 91, 181]


def test_one_that_is_too_busy_for_its_probe_or_whose_crash_is_being_shown_stays():
    for frontend in (pod("busy"), pod("crashing", is_starting=True, failure="main ended with Error")):
        assert replaced_after_s(StuckFrontends(), running(frontend)) is None
