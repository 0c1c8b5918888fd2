"""Runs a gpu worker's checks on this machine, in the environment that `up` would give it."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from orchestrator.backends.local.engine_env import GPU_CUDA_MAJOR, engine_python, given_python, is_installed
from orchestrator.backends.local.programs import copy_worker_package, engine_environment
from orchestrator.shared.gpu_checks import NAMES, Finding, check_driver, finding, run_checks_in
from orchestrator.shared.worker_api import WORKER_PACKAGE
from orchestrator.spec.choices import EngineKind


def examine(given: Path | None, say: Callable[[str], None]) -> list[Finding]:
    if not given and not is_installed(EngineKind.GPU):
        driver = finding("driver", lambda: check_driver(GPU_CUDA_MAJOR))
        if driver.verdict == "fail":  # which is not worth a download of gigabytes to learn again
            unchecked = "the engine is installed once the driver passes"
            return [driver if name == driver.name else Finding(name, "skipped", unchecked) for name in NAMES]
    python = given_python(given) if given else engine_python(EngineKind.GPU, say)
    with tempfile.TemporaryDirectory() as scratch:
        copy_worker_package(Path(scratch))
        return run_checks_in(python, engine_environment(python, Path(scratch), {}), WORKER_PACKAGE)
