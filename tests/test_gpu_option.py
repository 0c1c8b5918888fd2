import os
import subprocess
import sys

import pytest

from orchestrator.spec.load import load_spec
from tests.support import gpus
from tests.support.fake_driver import fake_gpus
from tests.support.specs import QUICK_CPU, offline_model, write_spec

pytestmark = pytest.mark.slow


def collect(environment):
    command = [sys.executable, "-m", "pytest", "--gpu-engine", "--collect-only", "-q", "tests/e2e"]
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_without_a_gpu_it_is_refused(tmp_path):
    run = collect(fake_gpus(tmp_path, 0))
    assert run.returncode and "--gpu-engine needs an NVIDIA GPU" in run.stderr


def test_it_selects_the_real_engines_tests_but_for_those_that_need_a_slow_one(tmp_path):
    selected = collect(fake_gpus(tmp_path, 2)).stdout
    assert "test_kv_moves_over_nixl" in selected and "test_gpu.py" in selected
    assert "test_a_missed_target_adds_a_worker" not in selected


def test_a_spec_moves_with_its_sizes_if_there_are_gpus_enough(tmp_path, monkeypatch):
    spec = write_spec(tmp_path, source=offline_model(tmp_path), engine=QUICK_CPU, pools={"prefill": {"max": 1}})
    monkeypatch.setattr(gpus, "in_use", ["a", "b"])
    before, after = (load_spec(file).spec.models["m"] for file in (spec, gpus.move_to_gpus(spec)))
    assert after.engine.kind == "gpu" and after.pools == before.pools
    assert after.engine.model_dump(exclude={"kind", "args"}) == before.engine.model_dump(exclude={"kind", "args"})
    monkeypatch.setattr(gpus, "in_use", ["a"])
    with pytest.raises(pytest.skip.Exception, match="needs 2 GPUs"):
        gpus.move_to_gpus(spec)
