import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from orchestrator.backends.local.engine_env import constraints_of, pins
from orchestrator.spec.choices import EngineKind
from orchestrator.worker.gpu.checks import TESTED
from scripts.constraints import CONTROL_PLANE, ENGINES

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())


def as_versions(requirements):
    return {canonicalize_name(one.name): one.specifier for one in map(Requirement, requirements)}


def assert_pinned(requirements, constraints):
    pinned = as_versions(constraints.read_text().splitlines())
    assert all(re.fullmatch(r"==[\w.]+", str(version)) for version in pinned.values())
    for name, allowed in as_versions(requirements).items():
        assert str(pinned.get(name))[2:] in allowed, f"{name}; run: uv run python -m scripts.constraints"


@pytest.mark.parametrize("kind", ENGINES)
def test_an_engines_constraints_pin_what_it_asks_for(kind):
    assert_pinned(pins(kind), constraints_of(kind))


def test_the_control_planes_constraints_pin_what_it_asks_for_and_uv_run_has_the_same():
    assert_pinned([*PROJECT["project"]["dependencies"], *PROJECT["dependency-groups"]["dev"]], CONTROL_PLANE)
    assert PROJECT["tool"]["uv"]["constraint-dependencies"] == CONTROL_PLANE.read_text().split()


def test_an_engine_is_installed_with_its_constraints_and_nothing_else(mock_python):
    listing = subprocess.check_output([find_uv_bin(), "pip", "freeze", f"--python={mock_python}"], text=True)
    assert as_versions(listing.split()).items() <= as_versions(constraints_of("mock").read_text().split()).items()


@pytest.mark.parametrize("kind", [EngineKind.CPU, EngineKind.GPU])
def test_the_cpu_engine_tests_the_versions_that_a_gpu_worker_insists_on(kind):
    pinned = {re.match(r"[\w-]+", pin)[0].removesuffix("-cpu"): pin.partition("==")[2] for pin in pins(kind)}
    pinned["ai-dynamo-runtime"] = pinned["ai-dynamo"]
    assert {name: pinned[name] for name in TESTED} == TESTED
