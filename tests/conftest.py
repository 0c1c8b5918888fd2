import os

import pytest

from orchestrator.backends.local.engine_env import engine_python
from orchestrator.spec.choices import EngineKind
from tests.support import gpus

pytest_plugins = ["tests.support.offline"]

# Container images often set this, and each of the many commands here would then compile its libraries anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

OPTIONAL = {
    "cpu_engine": "also test real vLLM on the CPU (downloads 7 GB)",
    "gpu_engine": "run the real engine's tests on this machine's GPUs instead (downloads 10 GB)",
    "cluster": "also test against a real Kubernetes API server (needs root)",
    "images": "also build the images and try the gpu engine's installation (needs root, debootstrap and buildah)",
}


def pytest_addoption(parser):
    for marker, meaning in OPTIONAL.items():
        parser.addoption(f"--{marker.replace('_', '-')}", action="store_true", help=meaning)


def pytest_configure(config):
    if config.getoption("gpu_engine"):
        if config.getoption("cpu_engine"):
            raise pytest.UsageError("--cpu-engine and --gpu-engine run the same tests. Give one at a time.")
        gpus.take_over()
        config.option.reportchars += "s"  # what was skipped for want of GPUs is not proved


def pytest_collection_modifyitems(config, items):
    left_out = {marker for marker in OPTIONAL if not config.getoption(marker)}
    if config.getoption("gpu_engine"):
        left_out = left_out - {"cpu_engine"} | {"cpu_only"}
    kept = [item for item in items if not any(map(item.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(scope="session")
def mock_python():
    return engine_python(EngineKind.MOCK, print)


@pytest.fixture(scope="session")
def cpu_python():
    """The real engine's, which under --gpu-engine is the one for GPUs."""
    return engine_python(EngineKind.GPU if gpus.in_use else EngineKind.CPU, print)
