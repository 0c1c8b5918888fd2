"""The control commands, against `up`."""

import json
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from orchestrator.control.api.client import ControlClient
from tests.support.certificates import make_certificate
from tests.support.deployment import TRIMTAB, running, trimtab
from tests.support.load import load
from tests.support.specs import linear_profile, write_spec

pytestmark = pytest.mark.slow

MOCK = {"kind": "mock"}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    pools = {"prefill": {"max": 4}, "decode": {"max": 4}}
    with running(
        write_spec(folder, {"gpuBudget": 4}, engine=MOCK, pools=pools, simulated={"profile": linear_profile(folder)})
    ) as up:
        yield up


@pytest.fixture
def up(deployment):
    """With one worker in each pool, and no override."""
    deployment.pin(prefill=1, decode=1)
    deployment.wait_for(lambda: [len(deployment.workers(role, None)) for role in ("prefill", "decode")] == [1, 1])
    for method in ("Resume", "Unpin"):
        ControlClient(deployment.controller).call(method)
    return deployment


def command(up, *arguments):
    run = trimtab(*arguments, "--json", "--controller", up.controller)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)["models"]["m"]["pools"]


def test_paused_it_advises_and_resumed_it_acts(up, tmp_path):
    command(up, "pause")
    with load(up.url, 3, 1400):
        up.wait_for(lambda: command(up, "status")["prefill"]["advised"] > 1)
        assert len(up.workers("prefill", None)) == 1 and "paused: it would go to" in up.output()
        command(up, "resume")
        up.wait_for(lambda: len(up.workers("prefill")) > 1)
    text = trimtab("status", "--controller", up.controller).stdout
    assert "mean TTFT" in text and "prefill 1 → " in text


def test_a_pin_survives_the_controller_and_another_expires(up):
    command(up, "pin", "prefill=1", "decode=2")
    up.kill_and_await_restart("controller")
    up.wait_for(lambda: (len(up.workers("prefill", None)), len(up.workers("decode"))) == (1, 2))
    assert command(up, "status")["decode"]["pin"]["pools"] == {"decode": 2}
    assert "pin" not in command(up, "unpin", "decode")["decode"]
    assert "until_s" in command(up, "pin", "prefill=1", "--for=2s")["prefill"]["pin"]
    up.wait_for(lambda: "pin" not in command(up, "status")["prefill"])


def test_a_pinned_ratio_holds_and_bench_records_the_pools(up, tmp_path):
    command(up, "pin", "--ratio=2:6")
    up.wait_for(lambda: len(up.workers("decode")) == 3)
    run = trimtab(
        "bench",
        up.url,
        "--model=m",
        "--workload=chat",
        "--duration=4s",
        "--output-tokens=5",
        "--json",
        "--controller",
        up.controller,
        "--out",
        tmp_path,
    )
    result = json.loads(run.stdout)
    assert (result["engine"], result["failed"], result["timeline"][0]["desired"]) == (
        "mock",
        0,
        {"prefill": 1, "decode": 3},
    )
    assert result["gpu_hours"] > 0


def test_a_pin_that_cannot_be_is_refused_with_the_reason(up):
    run = trimtab("pin", "prefill=2", "decode=3", "--controller", up.controller)
    assert run.returncode == 2 and "needs 5 GPUs, and the budget is 4" in run.stderr


def test_watch_keeps_reporting(up):
    with subprocess.Popen(
        [*TRIMTAB, "status", "--watch", "--json", "--controller", up.controller], stdout=subprocess.PIPE
    ) as watch:
        first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        watch.terminate()
    assert first["time_s"] < second["time_s"]


def test_the_standard_services_are_there(up):
    with grpc.insecure_channel(up.controller) as channel:
        assert "trimtab.v1.Control" in ProtoReflectionDescriptorDatabase(channel).get_services()
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_tls_a_token_and_advisory_mode(tmp_path):
    spec, tls = write_spec(tmp_path, engine=MOCK), make_certificate(tmp_path / "tls", "IP:127.0.0.1")
    assert "needs a token" in trimtab("up", spec, "--control-host=0.0.0.0").stderr
    with running(spec, f"--control-tls={tls}", "--advisory", env={"TRIMTAB_TOKEN": "right"}) as up:

        def status(token, *arguments):
            return trimtab("status", "--controller", up.controller, *arguments, env={"TRIMTAB_TOKEN": token})

        up.wait_for(lambda: "Scaling is advisory" in status("right", "--ca", tls / "tls.crt").stdout)
        assert "token is wrong" in status("wrong", "--ca", tls / "tls.crt").stderr
        assert "No controller answers" in status("right").stderr
