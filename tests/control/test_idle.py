"""Scale to zero, in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from orchestrator.gateway.waking import Waker
from tests.support.control_plane import STARTUP_S, ControlPlane, model

EMPTY, AWAKE = {"prefill": 0, "decode": 0}, {"prefill": 1, "decode": 1}


def sleeper(**keys):
    return model(pools={role: {"min": 0, "initial": 1} for role in EMPTY}, idleAfter="1m", **keys)


@pytest.mark.parametrize("top", [{}, {"gpuBudget": 2}])
def test_a_model_is_emptied_when_idle_stays_so_across_a_restart_and_wakes(top):
    plane = ControlPlane({"m": sleeper()}, **top)
    plane.run(30, rate=2)
    plane.run(55)
    assert plane.sizes() == AWAKE
    plane.run(15)
    assert plane.sizes() == EMPTY and "idle" in plane.pool("decode").reason
    plane.restart()
    plane.run(100)
    assert plane.sizes() == EMPTY
    plane.run(STARTUP_S + 2, rate=1)
    assert plane.pool("prefill").ready == plane.pool("decode").ready == 1


def test_failed_scrapes_are_not_idleness():
    plane = ControlPlane({"m": sleeper()})
    plane.distort_traffic("m", lambda traffic: {"duration_s": 0})
    plane.run(200)
    assert plane.sizes() == AWAKE


def test_a_paused_autoscaler_still_wakes_a_model():
    plane = ControlPlane({"m": sleeper()})
    plane.run(70)
    plane.call("Pause")
    plane.run(3, rate=1)
    assert plane.sizes() == AWAKE


def test_a_variant_without_traffic_holds_no_gpu_until_its_rollout():
    plane = ControlPlane({"m": model(), "next": sleeper(variantOf="m")})
    plane.run(70, rate=2)
    assert plane.sizes("next") == EMPTY
    plane.call("Rollout", variant="next", steps=[0.5], hold_s=600)
    plane.run(STARTUP_S + 5, rate=2)
    assert plane.shares["next"] == 0.5 and plane.pool("decode", "next").ready


async def test_held_requests_go_only_when_the_frontend_has_been_ready_for_a_tick():
    plane = ControlPlane({"m": sleeper()})
    await asyncio.to_thread(plane.run, 2, rate=1)
    controller, answers = plane.controller, iter([True, False, True, True])

    async def serves(*_):
        return next(answers)

    waker, admitted = Waker(serves), []
    for _ in range(4):
        await waker.open_ready(controller.decision, controller.observed, {"m": SimpleNamespace(idle_s=0)})
        admitted.append(await waker.admit("m", 0))
    assert admitted == [False, False, False, True]
