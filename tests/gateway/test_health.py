"""What counts as a fault at the front door, in virtual time."""

import pytest

from orchestrator.gateway.health import GatewayHealth, Seen
from orchestrator.gateway.xds import Link
from orchestrator.usage.reports import Meter
from tests.support.control_plane import ControlPlane

WELL = Seen(True, Link(("a",), True))


def after_a_minute(gateways_at):
    health = GatewayHealth()
    return [health.problems(gateways_at(now_s), now_s) for now_s in range(0, 56, 5)][-1]


@pytest.mark.parametrize(
    ("seen", "fault"),
    [
        (Seen(True, None), "cut off"),
        (Seen(True, Link(("a",), False)), "behind"),
        (WELL._replace(answers=False), "not answer"),
    ],
)
def test_a_fault_is_a_problem_within_a_minute_unless_it_passes(seen, fault):
    (problem,) = after_a_minute(lambda _: {"one": WELL, "two": seen})
    assert "two" in problem and fault in problem
    assert not after_a_minute(lambda now_s: {"two": WELL if now_s % 30 == 0 else seen})


def test_no_gateway_is_a_problem_and_one_that_follows_constant_change_is_none():
    assert "No gateway" in after_a_minute(lambda _: {})[0]
    assert not after_a_minute(lambda now_s: {"one": Seen(True, Link((str(now_s),), False))})


def run(plane, seconds, **report):
    for _ in range(seconds):
        plane.end_request(**report)
        plane.run(1)


def test_requests_that_reach_no_frontend_are_a_problem_and_count_against_attainment():
    plane = ControlPlane()
    plane.run(30, rate=2)
    assert plane.status.models["m"].attainment_estimate > 0.9
    run(plane, 50, status=503)
    assert "Most requests for m fail" in plane.status.problems[0]
    assert plane.status.models["m"].attainment_estimate < 0.2
    run(plane, 1, status=200, meter=Meter(has_finished=True))
    assert not plane.status.problems


def test_failures_that_come_between_answers_are_a_problem_too():
    plane = ControlPlane()
    plane.run(1)
    for _ in range(5):
        run(plane, 2, status=500)
        run(plane, 1, status=200, meter=Meter(has_finished=True))
    assert plane.status.problems


@pytest.mark.parametrize(
    "report", [{"status": 400}, {"status": 200, "flags": "DC"}, {"status": 503, "meter": Meter(is_overloaded=True)}]
)
def test_a_clients_mistake_and_overload_are_no_fault_of_the_door(report):
    plane = ControlPlane()
    run(plane, 30, **report)
    assert not plane.status.problems
