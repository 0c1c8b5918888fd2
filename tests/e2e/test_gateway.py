"""Real Envoy before mock pools."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from orchestrator.control.api.client import ControlClient
from orchestrator.shared.prometheus import RUNNING_REQUESTS
from tests.support import gateway_checks as checks
from tests.support.client import metric
from tests.support.deployment import running, trimtab
from tests.support.gateway_checks import KEYS, bearer, post
from tests.support.load import errors, load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gateway")


@pytest.fixture(scope="module")
def deployment(folder):
    (folder / "keys").write_text(yaml.safe_dump(KEYS))
    gateway = checks.LIMITS | {"keysFile": "keys"}
    (folder / "spec.yaml").write_text(yaml.safe_dump({"models": checks.models(folder), "gateway": gateway}))
    with running(folder / "spec.yaml") as deployment:
        yield deployment


@pytest.fixture
def up(deployment, folder):
    """With the spec's keys and weights."""
    (folder / "keys").write_text(yaml.safe_dump(KEYS))
    controller = ControlClient(deployment.controller)
    if controller.call("GetStatus")["models"]["good"]["share"] != 0.1:
        controller.call("Rollout", variant="good", abort=True)
    deployment.wait_for(lambda: post(deployment.url, "bob").headers.get("x-variant") == "m")
    return deployment


@pytest.fixture
def command(up):
    return lambda *arguments: trimtab(*arguments, "--controller", up.controller)


@pytest.mark.parametrize("check", [checks.check_models, checks.check_errors, checks.check_weights])
def test_models_errors_and_weights(up, check):
    check(up.url)


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses"])
def test_mock_answers_a_request_that_states_no_length(up, path):
    given = {"completions": {"prompt": "hi"}, "responses": {"input": "hi"}}
    body = given.get(path, {"messages": [{"role": "user", "content": "hi"}], "stop": [], "tools": []})
    answer = httpx.post(f"{up.url}/v1/{path}", json=body | {"model": "m"}, headers=bearer("alice"))
    assert answer.is_success and answer.json()["usage"]["total_tokens"] > 64


def test_a_client_cannot_choose_its_worker(up):
    hints = {"backend_instance_id": 1, "decode_worker_id": 1}
    assert post(
        up.url, headers={"x-dynamo-worker-instance-id": "1", "x-worker-instance-id": "1"}, nvext=hints
    ).is_success


def test_a_client_that_hangs_up_frees_its_worker(up):
    def running_requests():
        workers = [name for name in up.workers("aggregated") if name.startswith("other-")]
        return sum(metric(up.port_url(worker), RUNNING_REQUESTS) for worker in workers)

    body = {
        "model": "other",
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 7000,
        "stream": True,
        "ignore_eos": True,
    }
    with httpx.stream("POST", f"{up.url}/v1/chat/completions", json=body, headers=bearer("alice")) as answer:
        lines = answer.iter_lines()
        next(lines)
        up.wait_for(lambda: running_requests() == 1)
    up.wait_for(lambda: running_requests() == 0, 10)


def test_a_stream_of_30_s_survives_new_weights_and_keys(up, folder, command):
    def revoke_bob():
        (folder / "keys").write_text(yaml.safe_dump({client: key for client, key in KEYS.items() if client != "bob"}))

    checks.check_a_long_stream_survives_changes(up.url, command, revoke_bob)


def test_a_healthy_rollout_completes_across_a_controller_restart(up, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["alice"])
    with load(up.url, 12) as outcomes, ThreadPoolExecutor() as threads:
        rollout = threads.submit(command, "rollout", "good", "--steps=40,100", "--hold=4s")
        up.wait_for(lambda: "is watched at 40%" in up.output())
        up.signal("controller", signal.SIGSTOP)
        answered = len(outcomes)
        up.wait_for(lambda: len(outcomes) > answered + 20)
        up.kill_and_await_restart("controller")
        assert rollout.result().stdout == "The rollout of good is done, at 100%\n"
    assert not errors(outcomes)
    assert {post(up.url).headers["x-variant"] for _ in range(20)} == {"good"}


def test_a_rollout_to_a_slow_variant_rolls_back_and_says_why(up, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["alice"])
    with load(up.url, 10, model="other") as outcomes:
        run = command("rollout", "bad", "--steps=50,100", "--hold=1m")
    assert run.returncode == 1 and "rolled back to 0%" in run.stdout and "missed a latency target" in run.stdout
    assert not errors(outcomes)
    assert {post(up.url, model="other").headers["x-variant"] for _ in range(20)} == {"other"}
