"""The real gpu engine, as `up` installs it, as far as it goes without a GPU."""

import json
import subprocess

import pytest

from orchestrator.backends.local.engine_env import GPU_CUDA_MAJOR, engine_python
from orchestrator.shared.worker_api import COMPILE_CACHE
from orchestrator.spec.choices import EngineKind
from orchestrator.worker.gpu.checks import SKIP_CHECKS
from tests.support.deployment import trimtab
from tests.support.fake_driver import fake_driver, fake_gpus
from tests.support.specs import offline_model, write_spec

pytestmark = pytest.mark.images


@pytest.fixture(scope="module", autouse=True)
def python():
    return engine_python(EngineKind.GPU, print)


def doctor(folder, **environment):
    run = trimtab("doctor", "--json", env={COMPILE_CACHE: str(folder), "CUDA_HOME": ""} | environment)
    return {check["name"]: check for check in json.loads(run.stdout)["checks"]}


def test_its_own_nvcc_builds_a_kernel_and_its_extensions_load(tmp_path):
    checks = doctor(tmp_path, **{SKIP_CHECKS: "driver"})
    assert [name for name, check in checks.items() if check["verdict"] != "pass"] == ["driver"], checks
    assert checks["compiler"]["detail"].startswith(str(tmp_path))  # not an nvcc that this machine happens to have
    assert f"nixl_cu{GPU_CUDA_MAJOR}" in checks["extensions"]["detail"]


def test_lmcaches_cuda_extension_imports(python):
    run = subprocess.run([python, "-P", "-c", "import torch, lmcache.cuda_ops"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_missing_cxx_is_named(tmp_path):
    compiler = doctor(tmp_path, CXX="/absent/c++", **{SKIP_CHECKS: "extensions"})["compiler"]
    assert compiler["verdict"] == "fail" and "/absent/c++" in compiler["detail"] and "g++" in compiler["detail"]


def test_up_shows_why_its_worker_cannot_start(tmp_path):
    machine = fake_gpus(tmp_path, 1) | fake_driver(tmp_path, version=12_080) | {COMPILE_CACHE: str(tmp_path)}
    spec = write_spec(tmp_path, source=offline_model(tmp_path), pools={"aggregated": {}})
    run = trimtab("up", spec, "--port=0", f"--logs={tmp_path}", env=machine | {SKIP_CHECKS: "compiler,extensions"})
    assert run.returncode == 1
    assert "cannot start: error: driver: the driver runs CUDA 12.8, and the engine needs 13." in run.stderr
