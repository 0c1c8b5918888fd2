"""`up` as a server: its spec is edited, and its parts freeze."""

import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml

from orchestrator.control.api.client import ControlClient
from orchestrator.sizing.profile import Profile
from tests.support.client import ask, metric
from tests.support.deployment import running
from tests.support.load import errors, load
from tests.support.specs import model_section, write_spec
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

MOCK = {"kind": "mock"}
ONE_EACH = {"prefill": {"max": 1}, "decode": {"max": 1}}


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are too long for a socket's path
        yield Path(name)


def problems(up):
    return " ".join(ControlClient(up.controller).call("GetStatus")["problems"])


def pids(up):
    return {name: seen["pid"] for name, seen in up.processes().items()}


def test_sizes_and_targets_change_without_a_new_worker_and_a_bad_spec_is_refused_with_the_reason(tmp_path, scratch):
    with running(write_spec(tmp_path, engine=MOCK, pools=ONE_EACH), env={"TMPDIR": str(scratch)}) as up:
        before = pids(up)
        write_spec(tmp_path, engine=MOCK, pools={"decode": {"min": 2}}, targets={"ttft": "7s", "itl": "50ms"})
        up.wait_for(lambda: len(up.workers("decode")) == 2)
        assert "models.m.pools.decode.min" in up.output() and metric(up.metrics, "trimtab_ttft_target_seconds") == 7
        write_spec(tmp_path, engine=MOCK, pools={"decode": {"min": 9, "max": 4}})
        up.wait_for(lambda: "min (9) is above max (4)" in up.output())
        up.wait_for(lambda: "refused" in problems(up))
        write_spec(tmp_path, engine=MOCK, targets={"ttft": "7s", "itl": "50ms"})
        up.wait_for(lambda: not problems(up) and up.workers("frontend", None) == ["frontend-1"])
        assert pids(up).items() >= {name: before[name] for name in ("gateway", "prefill-0", "controller")}.items()
        answer, size = ask(up.url, "hello", 4), sum(log.stat().st_size for log in up.logs.glob("*.log"))
        up.wait_for(lambda: up.usage("")["output_tokens"] == answer.usage["completion_tokens"])
        for _ in range(50):
            ask(up.url, "hello")
        assert sum(log.stat().st_size for log in up.logs.glob("*.log")) - size < 50 * 1500
    wait_for(lambda: not list(scratch.iterdir()), 10, lambda: list(scratch.iterdir()))


def test_workers_frontends_and_models_come_and_go_and_no_request_fails(tmp_path):
    def edit(others=None, **keys):
        models = {"m": model_section(**{"engine": MOCK, "pools": ONE_EACH} | keys), **(others or {})}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"models": models}))
        return tmp_path / "spec.yaml"

    def replaced(before):
        return {name for name, pid in before.items() if pid not in pids(up).values()}

    with running(edit()) as up, load(up.url, 5, 200, 100) as outcomes:
        before = pids(up)
        edit({"new": model_section(engine=MOCK, pools={"aggregated": {}})}, router={"maxWaiting": 99})
        up.wait_until_answered("hello", model="new")
        up.wait_for(lambda: replaced(before) == {"frontend"})
        Profile(*[np.array(["1"])] * 5).save(tmp_path / "bad.npz")  # text, which only Dynamo refuses
        edit(simulated={"profile": "bad.npz"})
        up.wait_for(lambda: "The old pools of m go on serving" in problems(up))
        assert replaced(before) == {"frontend"}
        edit(engine=MOCK | {"blockSize": 64}, pools={"aggregated": {"max": 1}})
        up.wait_for(lambda: len(pids(up)) == 5 and up.workers("aggregated") == ["aggregated-0"])
        assert replaced(before) == {"frontend", "prefill-0", "decode-0"} and not problems(up)
        assert [model["id"] for model in httpx.get(f"{up.url}/v1/models").json()["data"]] == ["m"]
    assert len(outcomes) > 30 and not errors(outcomes)


def test_a_frozen_gateway_and_controller_are_replaced_and_a_deleted_key_then_stops_working(tmp_path):
    def status():
        with suppress(httpx.TransportError):
            return httpx.get(
                f"{up.url}/v1/models", headers={"x-api-key": "sk-web-0123456789abcdef"}, timeout=1
            ).status_code

    (tmp_path / "keys").write_text("web: sk-web-0123456789abcdef")
    spec = write_spec(tmp_path, {"gateway": {"keysFile": "keys"}}, engine=MOCK, pools={"aggregated": {}})
    with running(spec) as up:
        assert status() == 200
        for name in ("gateway", "controller"):
            up.signal(name, signal.SIGSTOP)
        (tmp_path / "keys").write_text("web:")
        up.wait_for(lambda: status() == 401, 90)
        assert up.output().count("has not answered") == 2
