import pytest

from orchestrator.scaling.observation import Outcomes
from tests.support.control_plane import STARTUP_S, ControlPlane, Refused, model

RATE = 20


def models(weight="10%"):
    return {"m": model(prefill=7, decode=7), "next": model(variantOf="m", weight=weight)}


def rolling_out(steps=(0.5, 1), hold_s=20, **top):
    plane = ControlPlane(models(), **top)
    plane.run(15, RATE)
    plane.call("Rollout", variant="next", steps=steps, hold_s=hold_s)
    return plane


def rollout(plane):
    return plane.status.models["next"].rollout


def test_a_step_gets_its_traffic_only_once_its_workers_are_ready():
    plane = rolling_out()
    plane.run(STARTUP_S - 1, RATE)
    assert (rollout(plane).phase, plane.shares["next"]) == ("sizing", 0.1)
    plane.run(8, RATE)
    assert (rollout(plane).phase, plane.shares["next"]) == ("watching", 0.5)
    assert plane.pool("prefill", "next").ready >= 3


def test_a_healthy_rollout_completes_across_a_restart():
    plane = rolling_out()
    plane.run(20, RATE)
    plane.restart()
    plane.run(80, RATE)
    assert rollout(plane).phase == "done" and plane.shares == {"m": 0, "next": 1}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda ended: ended._replace(failed=ended.judged / 5, missed=ended.judged / 5), "requests failed"),
        (lambda ended: ended._replace(missed=ended.judged, late=ended.judged), "missed a latency target"),
        (lambda ended: Outcomes(), "missed a latency target"),
    ],
    ids=["failing", "slow", "hanging"],
)
def test_a_bad_variant_is_rolled_back_before_its_step_is_over(fault, reason):
    plane = rolling_out(hold_s=600)
    plane.distort_outcomes("next", fault)
    plane.run(45, RATE)
    assert rollout(plane).phase == "rolled back" and plane.shares["next"] == 0.1
    assert any(reason in event for event in plane.backend.events)


def test_a_step_without_enough_requests_is_not_passed():
    plane = rolling_out(steps=[1], hold_s=1)
    plane.run(60, rate=0)
    assert rollout(plane).phase == "watching"


def test_a_rollout_takes_no_gpus_from_the_pools_that_serve_and_gives_up_in_time():
    plane = rolling_out(steps=[1], gpuBudget=16)
    plane.run(20, RATE)
    assert rollout(plane).phase == "sizing" and plane.sizes() == {"prefill": 7, "decode": 7}
    plane.backend.fleet.now_s += 1800
    plane.run(2, RATE)
    assert "did not reach their size" in rollout(plane).text


def test_an_abort_gives_the_traffic_back():
    plane = rolling_out()
    plane.run(17, RATE)
    assert plane.shares["next"] == 0.5
    plane.call("Rollout", variant="next", abort=True)
    assert plane.shares == {"m": 0.9, "next": 0.1}


def test_a_new_weight_in_the_spec_ends_a_rollout():
    plane = rolling_out()
    plane.change_spec(models(weight="30%"))
    plane.run(1, RATE)
    assert plane.shares["next"] == 0.3 and not plane.status.models["next"].HasField("rollout")


@pytest.mark.parametrize(
    ("request_fields", "reason"),
    [
        ({"variant": "m", "steps": [1], "hold_s": 1}, "is no variant"),
        ({"variant": "next", "steps": [1, 0.5], "hold_s": 1}, "must rise"),
        ({"variant": "next", "abort": True}, "has no rollout"),
    ],
)
def test_a_rollout_that_cannot_be_is_refused(request_fields, reason):
    with pytest.raises(Refused, match=reason):
        ControlPlane(models()).call("Rollout", **request_fields)


def test_a_second_rollout_waits_for_the_first():
    with pytest.raises(Refused, match="wait for it"):
        rolling_out().call("Rollout", variant="next", steps=[1], hold_s=1)
