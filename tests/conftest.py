import os

import pytest

from orchestrator.backends.local.engine_env import engine_python
from orchestrator.spec.choices import EngineKind
from tests.support import gpus

pytest_plugins = ["tests.support.offline"]

# Container images often set this, and each of the many commands here would then compile its libraries anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

TIERS = {
    "slow": "also run the other mock deployments and the long simulations",
    "cpu_engine": "also test real vLLM on the CPU (downloads 7 GB)",
    "gpu_engine": "run the real engine's tests on this machine's GPUs instead (downloads 10 GB)",
    "cluster": "also test against a real Kubernetes API server (needs root)",
    "large_engine": "also run the real vLLM tests that need the whole machine (needs root)",
    "images": "also build the images and try the gpu engine's installation (needs root, debootstrap and buildah)",
}


def pytest_addoption(parser):
    for marker, meaning in TIERS.items():
        parser.addoption(f"--{marker.replace('_', '-')}", action="store_true", help=meaning)
    parser.addoption("--all", action="store_true", help="every test that needs no GPU, but for --large-engine")


def pytest_configure(config):
    if config.getoption("gpu_engine"):
        if config.getoption("cpu_engine"):
            raise pytest.UsageError("--cpu-engine and --gpu-engine run the same tests. Give one at a time.")
        gpus.take_over()
        config.option.reportchars += "s"  # what was skipped for want of GPUs is not proved


def markers_left_out(config):
    chosen = {marker for marker in TIERS if config.getoption(marker)}
    if config.getoption("all"):
        chosen |= TIERS.keys() - {"gpu_engine", "large_engine"}
    if chosen or all(".py" in argument for argument in config.args):
        chosen.add("slow")
    left_out = TIERS.keys() - chosen
    return left_out - {"cpu_engine"} | {"cpu_only"} if "gpu_engine" in chosen else left_out


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = markers_left_out(config)
    kept = [item for item in items if not any(map(item.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    # By the end of the engine's lane, the other lanes have given their memory back.
    items[:] = sorted(kept, key=lambda item: bool(item.get_closest_marker("much_memory")))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(lane_of(item)))


def lane_of(item):
    """For `-n 3`. The real engine's tests compute, and the others mostly wait. There is memory for one of each."""
    if any(map(item.get_closest_marker, ("cpu_engine", "gpu_engine"))) or item.path.name == "test_gpu_install.py":
        return "engine"
    return "cluster" if item.get_closest_marker("cluster") else "other"


@pytest.fixture(scope="session")
def mock_python():
    return engine_python(EngineKind.MOCK, print)


@pytest.fixture(scope="session")
def cpu_python():
    """The real engine's, which under --gpu-engine is the one for GPUs."""
    return engine_python(EngineKind.GPU if gpus.in_use else EngineKind.CPU, print)
