import os

import pytest

from orchestrator.backends.local.engine_env import engine_python
from orchestrator.spec.choices import EngineKind

# Container images often set this, and each of the many commands here would then compile its libraries anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

OPTIONAL = {
    "cpu_engine": "also test real vLLM on the CPU (downloads 7 GB)",
    "cluster": "also test against a real Kubernetes API server (needs root)",
}


def pytest_addoption(parser):
    for marker, meaning in OPTIONAL.items():
        parser.addoption(f"--{marker.replace('_', '-')}", action="store_true", help=meaning)


def pytest_collection_modifyitems(config, items):
    for marker in OPTIONAL:
        if not config.getoption(marker):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session")
def mock_python():
    return engine_python(EngineKind.MOCK, print)


@pytest.fixture(scope="session")
def cpu_python():
    return engine_python(EngineKind.CPU, print)
