import pytest

from orchestrator.backends.local.engine_env import engine_python
from orchestrator.spec.choices import EngineKind


def pytest_addoption(parser):
    parser.addoption("--cpu-engine", action="store_true", help="also test real vLLM on the CPU (downloads 7 GB)")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--cpu-engine"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cpu_engine")])
        items[:] = [item for item in items if not item.get_closest_marker("cpu_engine")]


@pytest.fixture(scope="session")
def mock_python():
    return engine_python(EngineKind.MOCK, print)


@pytest.fixture(scope="session")
def cpu_python():
    return engine_python(EngineKind.CPU, print)
