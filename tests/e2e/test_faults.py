"""Faults under load, on mock pools. Requests finish or fail fast, none hangs, and all recovers by itself."""

import signal

import pytest

from orchestrator.control.api.client import ControlClient
from tests.support.client import metric
from tests.support.deployment import running
from tests.support.gateway_checks import post
from tests.support.load import errors, load, repeatedly
from tests.support.sabotage import SabotagedEngine
from tests.support.specs import linear_profile, write_spec

pytestmark = pytest.mark.slow

PAIR = {"min": 2, "max": 2}
MAX_WAITING = 10


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    keys = {
        "engine": {"kind": "mock"},
        "pools": {"prefill": PAIR, "decode": PAIR},
        "router": {"maxWaiting": MAX_WAITING},
    }
    with running(write_spec(folder, simulated={"profile": linear_profile(folder)}, **keys)) as deployment:
        yield deployment


@pytest.fixture(autouse=True)
def recovered(request):
    if "up" in request.fixturenames:
        request.getfixturevalue("up").wait_until_answered("hello")


def more_end(up, outcomes, count=10):
    before = len(outcomes)
    up.wait_for(lambda: len(outcomes) >= before + count)


@pytest.mark.parametrize("victim", ["decode-0", "prefill-0", "controller"])
def test_a_killed_process_costs_no_request(up, victim):
    with load(up.url, 4, 1200, 60) as outcomes:
        more_end(up, outcomes)
        up.kill_and_await_restart(victim)
        more_end(up, outcomes)
    assert not errors(outcomes)


def test_a_killed_frontend_fails_its_requests_at_once_and_comes_back(up):
    with load(up.url, 4, 200, 60) as outcomes:
        more_end(up, outcomes)
        up.kill_and_await_restart("frontend")
        up.wait_for(lambda: errors(outcomes) and not any(outcome.error for outcome in outcomes[-8:]))
    assert {error for _, error in errors(outcomes)} <= {"cut stream", "cannot connect", "HTTP 404", "HTTP 503"}


def test_a_frozen_worker_is_replaced_and_its_requests_move(up):
    with load(up.url, 2, 200, 60) as outcomes:
        more_end(up, outcomes, 4)
        frozen = up.signal("decode-1", signal.SIGSTOP)
        up.wait_for(lambda: (now := up.processes()["decode-1"])["pid"] != frozen and now["state"] == "ready")
    assert not errors(outcomes) and "decode-1 has not answered" in up.output()


def test_when_metrics_time_out_the_pools_hold_and_it_is_shown(up):
    def reason():
        return ControlClient(up.controller).call("GetStatus")["models"]["m"]["pools"]["decode"]["reason"]

    with load(up.url, 2) as outcomes:
        up.wait_for(lambda: reason() != "no metrics")
        up.signal("frontend", signal.SIGSTOP)
        up.wait_for(lambda: reason() == "no metrics", 15)
        up.signal("frontend", signal.SIGCONT)
        up.wait_for(lambda: reason() != "no metrics")
    assert not errors(outcomes)


def test_ten_times_the_capacity_is_shed_and_then_all_is_well(up):
    def note_the_queue():
        waiting.append(
            metric(up.frontend_url(), "dynamo_frontend_router_queue_pending_requests", worker_type="prefill")
        )

    waiting = []
    # Two workers read 3.8 such prompts a second.
    with load(up.url, 38, 2000, 5) as outcomes, repeatedly(note_the_queue, 0.3):
        more_end(up, outcomes, 250)
    assert {error for _, error in errors(outcomes)} == {"HTTP 503"}
    assert sum(not outcome.error for outcome in outcomes) > 15 and 0 < max(waiting) <= 2 * MAX_WAITING
    with load(up.url, 2) as outcomes:
        more_end(up, outcomes, 4)
    assert not errors(outcomes)


def test_a_frozen_worker_does_not_hold_up_a_drain(tmp_path):
    with running(write_spec(tmp_path, engine={"kind": "mock"})) as up:
        up.signal("prefill-0", signal.SIGSTOP)
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(120) == 0 and "prefill-0 has not answered" in up.output()


def test_a_model_without_a_decode_worker_is_unavailable_and_not_unknown(tmp_path, mock_python):
    engine = SabotagedEngine(mock_python, tmp_path)
    spec = write_spec(tmp_path, engine={"kind": "mock"})
    with running(spec, f"--engine-python={engine.path}") as up:
        engine.edit("mocker", "^--delay=.*", "--delay=600")
        up.signal("decode-0", signal.SIGTERM)
        refusal = up.wait_for(
            lambda: (answer := post(up.url)).is_error and "no worker just now" in answer.text and answer
        )
        assert (refusal.status_code, post(up.url, model="absent").status_code) == (503, 404)
