"""A gpu worker's checks, on made-up engines and drivers. test_gpu_install.py has the real engine."""

import json
import os
import subprocess
import sys

import pytest

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.pods import worker_pod
from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from orchestrator.shared.worker_api import COMPILE_CACHE
from orchestrator.spec.kubernetes import Kubernetes
from orchestrator.spec.model import Spec
from orchestrator.worker.gpu.checks import SKIP_CHECKS, TESTED, uses_gpus
from tests.support.deployment import trimtab
from tests.support.fake_driver import compile_library, fake_driver
from tests.support.launch import PORTS, site_for

pytestmark = pytest.mark.slow


class Engine:
    """An environment whose packages hold nothing but their versions."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        self.packages = next(folder.glob("env/lib/*/site-packages"))
        self.write("torch/__init__.py")
        self.write("torch/version.py", "cuda = '13.0'")
        for name, version in TESTED.items():
            self.install(name, version)

    def write(self, name, text=""):
        file = self.packages / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def install(self, name, version):
        self.write(f"{name.replace('-', '_')}-0.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")

    def doctor(self, **environment):
        environment = {COMPILE_CACHE: str(self.folder / "compiled")} | environment
        run = trimtab("doctor", "--json", f"--engine-python={self.folder}/env/bin/python", env=environment)
        checks = {check["name"]: f"{check['verdict']}: {check['detail']}" for check in json.loads(run.stdout)["checks"]}
        assert run.returncode == any(line.startswith("fail") for line in checks.values())
        return checks


@pytest.fixture
def engine(tmp_path):
    return Engine(tmp_path)


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        ({}, "pass: CUDA 13.0, with Fake (compute capability 9.0), Fake (compute capability 9.0)"),
        ({"version": 12_080}, "fail: the driver runs CUDA 12.8, and the engine needs 13. Install driver 580 or later"),
        ({"status": 802}, "fail: cuInit fails with error 802: system not yet initialized"),
        ({"count": 0}, "fail: the driver shows no GPU"),
        ({"major": 7}, "fail: Fake (compute capability 7.0) is too old"),
    ],
)
def test_the_driver_is_described_or_its_fault_named(engine, tmp_path, driver, expected):
    assert engine.doctor(**fake_driver(tmp_path, **driver))["driver"].startswith(expected)


def test_another_version_is_refused_unless_the_check_is_skipped_and_a_builds_mark_is_no_other(engine):
    engine.install("vllm", f"{TESTED['vllm']}+cu130")
    assert engine.doctor()["versions"].startswith("pass")
    engine.install("vllm", "0.30.0")
    assert engine.doctor()["versions"].startswith(f"fail: vllm is 0.30.0, not {TESTED['vllm']}.")
    assert engine.doctor(**{SKIP_CHECKS: "versions, driver"})["versions"].startswith("skipped")
    assert "no check is called 'version'" in engine.doctor(**{SKIP_CHECKS: "version"})["checks"]


def test_an_extension_that_is_built_for_another_torch_is_named_with_its_symbol(engine):
    engine.write("vllm/__init__.py")
    compile_library(engine.packages / "vllm/_C_stable_libtorch.so", "void newer(void); void call(void) { newer(); }")
    assert "vllm's _C_stable_libtorch.so does not load: undefined symbol: newer" in engine.doctor()["extensions"]


def test_checks_that_crash_fail(engine):
    engine.write("torch/__init__.py", "import os; os.abort()")
    assert engine.doctor()["checks"].startswith("fail: they ended with status -6")


def test_a_cache_that_cannot_be_made_is_named(engine):
    assert COMPILE_CACHE in engine.doctor(**{COMPILE_CACHE: str(engine.write("file"))})["cache"]


def test_another_engine_gets_another_compile_cache(engine):
    first = engine.doctor()["cache"]
    assert engine.doctor()["cache"] == first
    engine.install("triton", "9")
    assert engine.doctor()["cache"] != first


@pytest.mark.parametrize(
    ("release", "headers", "flaw"),
    [("13.5", 13_000, "has nvcc 13.5 but the headers of 13.0"), ("12.4", 12_040, "is CUDA 12.4")],
)
def test_a_toolkit_that_does_not_suit_torch_is_not_used(engine, release, headers, flaw):
    engine.write("torch/version.py", "cuda = '99.0'")  # so that no toolkit of this machine suits it either
    engine.write("cuda/include/cuda.h", f"#define CUDA_VERSION {headers}\n")
    engine.write("cuda/bin/nvcc", f"#!/bin/sh\necho 'release {release}, V0'\n").chmod(0o755)
    line = engine.doctor(CUDA_HOME=str(engine.packages / "cuda"))["compiler"]
    assert line.startswith("fail: there is no nvcc for CUDA 99") and f"{engine.packages}/cuda {flaw}" in line


def test_doctor_downloads_no_engine_for_a_driver_that_cannot_run_it(tmp_path):
    run = trimtab("doctor", env=fake_driver(tmp_path, version=12_080) | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert run.returncode == 1 and "driver 580" in run.stdout and not list(tmp_path.glob("cache/trimtab/*"))


def test_a_worker_ends_with_one_line_before_it_fetches_its_model(tmp_path):
    command = [sys.executable, "-m", "orchestrator.worker", "vllm", "--fetch=nobody/nothing", "--"]
    environment = {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "1", COMPILE_CACHE: str(tmp_path)}
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1 and line.startswith("error: versions: ") and "vllm is missing" in line


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_only_the_gpu_engines_workers_check_themselves(tmp_path, kind):
    command = worker_command(site_for(tmp_path, engine={"kind": kind}), Role.DECODE, PORTS)
    assert uses_gpus(command.environment) is (kind == "gpu")


def test_a_pod_keeps_its_compile_cache_with_its_models_unless_the_spec_names_a_folder(tmp_path):
    def container(**keys):
        settings = Kubernetes.model_validate({"modelCache": {"claim": "kept"}})
        site = site_for(tmp_path, **keys)
        pod = worker_pod(Release("r", "n"), site, Role.DECODE, Spec(models={"m": site.model}, kubernetes=settings))[
            "spec"
        ]
        (volume,) = [volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
        (main,) = pod["containers"]
        (mount,) = [mount["mountPath"] for mount in main["volumeMounts"] if mount["name"] == volume]
        return mount, [variable["value"] for variable in main["env"] if variable["name"] == COMPILE_CACHE]

    mount, folders = container()
    assert folders == [f"{mount}/compiled"]
    assert container(engine={"env": {COMPILE_CACHE: "/mine"}})[1] == ["/mine"]
