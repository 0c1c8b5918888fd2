import re
import tomllib
from pathlib import Path

import pytest

from orchestrator.backends.local.engine_env import pins
from orchestrator.spec.choices import EngineKind
from orchestrator.worker.gpu.versions import TESTED

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())


@pytest.mark.parametrize("kind", EngineKind)
def test_pyproject_lists_the_pins_that_ship(kind):
    assert PROJECT["dependency-groups"][kind] == pins(kind)


def test_pyproject_lists_the_overrides_that_ship():
    assert PROJECT["tool"]["uv"]["override-dependencies"] == pins("overrides")


@pytest.mark.parametrize("kind", [EngineKind.CPU, EngineKind.GPU])
def test_the_cpu_engine_tests_the_versions_that_a_gpu_worker_insists_on(kind):
    pinned = {re.match(r"[\w-]+", pin)[0].removesuffix("-cpu"): pin.partition("==")[2] for pin in pins(kind)}
    pinned["ai-dynamo-runtime"] = pinned["ai-dynamo"]
    assert {name: pinned[name] for name in TESTED} == TESTED
