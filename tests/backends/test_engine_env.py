import tomllib
from pathlib import Path

import pytest

from orchestrator.backends.local.engine_env import PINS
from orchestrator.spec.choices import EngineKind

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())


def pins(name):
    return [line for line in (PINS / f"{name}.txt").read_text().splitlines() if not line.startswith("#")]


@pytest.mark.parametrize("kind", EngineKind)
def test_pyproject_lists_the_pins_that_ship(kind):
    assert PROJECT["dependency-groups"][kind] == pins(kind)


def test_pyproject_lists_the_overrides_that_ship():
    assert PROJECT["tool"]["uv"]["override-dependencies"] == pins("overrides")
