import json
import signal
import subprocess

import numpy as np
import pytest

from orchestrator.simulator.dynamo import write_requests
from orchestrator.sizing.profile import read_profile
from orchestrator.traffic.request import Request
from orchestrator.traffic.trace import read_trace
from tests.support.client import ask
from tests.support.deployment import TRIMTAB, running, trimtab
from tests.support.specs import linear_profile, offline_model, write_spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    simulated = {"profile": linear_profile(folder, 0.1, 20, 0.001), "kvBlocks": 4000}
    pools = {"prefill": {"max": 1}, "decode": {"max": 1}}
    spec = write_spec(
        folder, {"gateway": {}}, engine={"kind": "mock", "blockSize": 64}, simulated=simulated, pools=pools
    )
    with running(spec) as up:
        up.wait_until_answered("hello")
        yield up


def recorder(up, *flags):
    command = [*TRIMTAB, "record", "--controller", up.controller, *map(str, flags)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "Recording" in process.stderr.readline()
    return process


def test_a_recorded_bench_gives_back_its_trace_and_the_workers_timings(up, tmp_path):
    sent = [Request(n / 3, 1100 + 450 * (n % 7), 30 + n % 11, (n % 4, 10 + n % 4)) for n in range(60)]
    write_requests(sent, tmp_path / "sent.jsonl")
    process = recorder(up, "--for=1h", "--out", tmp_path / "got.jsonl.gz", "--profile", tmp_path / "got.npz")
    bench = trimtab("bench", up.url, "--model=m", "--trace", tmp_path / "sent.jsonl", "--out", tmp_path, "--json")
    up.wait_for(lambda: up.usage("")["requests"] > len(sent))
    process.send_signal(signal.SIGINT)
    assert "60 requests over" in process.communicate(timeout=30)[0] and process.returncode == 0

    original, got = read_trace(tmp_path / "sent.jsonl"), read_trace(tmp_path / "got.jsonl.gz")
    assert not got.irregular and got.start_s
    assert np.median([abs(a.due_s - b.due_s) for a, b in zip(sent, got.requests, strict=True)]) < 0.5
    for a, b in zip(*(sorted(request[1:3] for request in trace.requests) for trace in (original, got)), strict=True):
        assert 0 <= b[0] - a[0] < 40 and b[1] == a[1]  # the chat template adds some
    assert got.facts()["shared_share"] == pytest.approx(original.facts()["shared_share"], abs=0.03)

    keys = {"engine": {"blockSize": 64}, "simulated": {"profile": "got.npz"}, "source": offline_model(tmp_path)}
    spec = write_spec(tmp_path, pools={"prefill": {"max": 1}, "decode": {"max": 1}}, **keys)
    run = trimtab("simulate", spec, "--trace", tmp_path / "got.jsonl.gz", "--out", tmp_path, "--json")
    replayed, profile = json.loads(run.stdout), read_profile(tmp_path / "got.npz")
    assert replayed["cached_share"] == pytest.approx(json.loads(bench.stdout)["cached_share"], abs=0.03)
    assert replayed["notes"] == [] and profile.kv_tokens == (256_000, 256_000) and profile.startup_s > 0
    assert np.interp(2000, profile.prompt_tokens, profile.prefill_ms) == pytest.approx(220, rel=0.3)


def test_it_goes_on_across_a_restart_of_the_controller_and_keeps_no_text(up, tmp_path):
    trace = tmp_path / "got.jsonl"
    process = recorder(up, "--out", trace)
    ask(up.url, "a secret", 3)
    up.kill_and_await_restart("controller")
    up.record_of(ask(up.url, "another secret", 4))
    process.send_signal(signal.SIGINT)
    assert "note" not in process.communicate(timeout=30)[0]
    assert [request.output_tokens for request in read_trace(trace).requests] == [3, 4]
    assert "secret" not in trace.read_text()


def test_it_replaces_no_file_and_leaves_no_empty_one(up, tmp_path):
    (tmp_path / "old").write_text("mine")
    taken = trimtab("record", "--for=1s", "--out", tmp_path / "old", "--controller", up.controller)
    assert taken.returncode == 2 and (tmp_path / "old").read_text() == "mine"
    quiet = trimtab("record", "--for=1s", "--out", tmp_path / "new", "--controller", up.controller)
    assert quiet.returncode == 1 and "No request" in quiet.stderr and not (tmp_path / "new").exists()
