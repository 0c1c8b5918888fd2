"""Each of these gives one message. `trimtab()` sees to it that no process stays."""

import socket

import numpy as np
import pytest

from orchestrator.sizing.profile import Profile
from tests.support.deployment import trimtab
from tests.support.specs import offline_model, write_spec

pytestmark = pytest.mark.slow

MOCK = {"kind": "mock"}


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"engine": {"kind": "tpu"}}, 2, "engine.kind: should be 'mock', 'cpu' or 'gpu'"),
        ({"engine": MOCK, "source": "./absent"}, 2, "absent does not exist"),
        ({"engine": MOCK, "simulated": {"tokenizer": "org/absent"}}, 2, "the hub did not give org/absent"),
        ({"engine": {"kind": "gpu"}}, 1, "needs an NVIDIA GPU"),
        ({"engine": {"kind": "cpu"}, "cache": {"cpu": "100Ti"}}, 1, "of memory"),
    ],
)
def test_up_refuses_before_anything_starts(tmp_path, keys, status, message):
    run = trimtab("up", write_spec(tmp_path, **keys), "--port=0", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (run.returncode, run.stdout) == (status, "")
    assert message in run.stderr.splitlines()[-1]


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = trimtab("up", write_spec(tmp_path, engine=MOCK, source=offline_model(tmp_path)), f"--port={port}")
    assert (run.returncode, run.stderr) == (
        1,
        f"Cannot listen on 127.0.0.1:{port}: Address already in use. Change --port or --host.\n",
    )


def test_a_worker_that_cannot_start_shows_the_cause_from_its_log(tmp_path):
    Profile(*[np.array(["1"])] * 5).save(tmp_path / "bad.npz")  # text, which only Dynamo refuses
    spec = write_spec(tmp_path, engine=MOCK, source=offline_model(tmp_path), simulated={"profile": "bad.npz"})
    run = trimtab("up", spec, "--port=0", f"--logs={tmp_path}")
    assert run.returncode == 1
    assert run.stderr.count("cannot start: ") == 1
    assert "Error" in run.stderr and f"Its log is {tmp_path}" in run.stderr
