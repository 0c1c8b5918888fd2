"""`verify` on real vLLM, NIXL and LMCache, while each thing that it checks is broken in turn."""

import psutil
import pytest

from orchestrator.control.api.client import ControlClient
from orchestrator.spec.engine_args import KEEP_ALL_KV
from tests.support.deployment import running
from tests.support.load import repeatedly
from tests.support.sabotage import SabotagedEngine
from tests.support.specs import QUICK_CPU, write_spec

pytestmark = [pytest.mark.cpu_engine, pytest.mark.cpu_only, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("verify")


@pytest.fixture(scope="module")
def engine(cpu_python, folder):
    engine = SabotagedEngine(cpu_python, folder)
    engine.edit("vllm", "^--enable-prefix-caching$", "--no-enable-prefix-caching")
    engine.edit("vllm", "^--kv-events-config=.*", "")
    engine.edit("vllm", "^--block-size=64$", "--block-size=32")
    return engine


@pytest.fixture(scope="module")
def deployment(folder, engine):
    spec = write_spec(
        folder,
        engine=QUICK_CPU | {"blockSize": 64, "env": {"UCX_TLS": "tcp,self"}},
        targets={"ttft": "20ms", "itl": "2s"},
        pools={"prefill": {"max": 1}, "decode": {"max": 1}},
        cache={"cpu": "256Mi", "disk": {"size": "1Gi", "path": "kv"}},
    )
    with running(spec, f"--engine-python={engine.path}") as deployment:
        yield deployment


@pytest.fixture
def up(deployment):
    """With a decode worker that can read from prefill."""
    words = psutil.Process(deployment.processes()["decode-0"]["pid"]).cmdline()
    if KEEP_ALL_KV in words or not any(word.startswith("--kv-transfer-config") for word in words):
        restart_decode(deployment)
    return deployment


def restart_decode(up):
    up.kill_and_await_restart("decode-0", 400)
    up.wait_until_answered("hello")


def failing(up):
    return {name for name, verdict in up.verify().items() if verdict == "fail"}


def problems(up):
    return " ".join(ControlClient(up.controller).call("GetStatus")["problems"])


FROM_THE_START = {"KV routing", "block size", "transfer speed", "targets when idle"}


def test_no_kv_events_another_block_size_and_a_link_too_slow_for_the_target(up):
    assert failing(up) == FROM_THE_START
    assert "no KV" not in problems(up)


def test_a_disk_that_returns_wrong_kv(up, folder):
    spoilt = set(folder.glob("kv/*/*/kv/*.data"))

    def spoil():
        for file in set(folder.glob("kv/*/*/kv/*.data")) - spoilt:
            with file.open("r+b") as content:
                content.write(b"\x42" * file.stat().st_size)  # every value is about 48
            spoilt.add(file)

    with repeatedly(spoil, 0.2):
        assert failing(up) == FROM_THE_START | {"same answer"}


def test_a_disk_that_keeps_nothing(up, folder):
    def lose():
        for file in folder.glob("kv/*/*/kv/*.data"):
            file.unlink()

    with repeatedly(lose, 0.2):
        assert failing(up) == FROM_THE_START | {"disk tier"}


def test_a_ram_tier_that_keeps_nothing(up):
    with repeatedly(lambda: up.clear_ram_tier("prefill-0"), 0.5):
        assert failing(up) == FROM_THE_START | {"RAM tier"}


@pytest.mark.parametrize("edit", [("^--kv-transfer-config=.*", ""), ("^--no-enable-prefix-caching$", KEEP_ALL_KV)])
def test_a_decode_worker_that_computes_its_prompts_anew(deployment, engine, edit):
    """Without a connector, or with a setting for which NIXL refuses the handshake."""
    with engine.edited("--disaggregation-mode=decode", *edit):
        restart_decode(deployment)
    assert "prefill to decode" in failing(deployment)
    deployment.wait_for(lambda: "decode-0 gets no KV from prefill" in problems(deployment))
