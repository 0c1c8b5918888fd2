"""The part of a GPU worker's checks that `trimtab doctor` needs before any engine is installed: the driver's check."""

import ctypes
import json
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

NAMES = ("versions", "driver", "cache", "compiler", "extensions")
DRIVER = "libcuda.so.1"
_FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_MIN_CAPABILITY = (7, 5)  # of CUDA 13 and of FlashInfer
_CAPABILITY_ATTRIBUTES = (75, 76)


class Unfit(Exception):
    """Why a GPU worker cannot run here, and the fix, in one line."""


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["pass", "fail", "skipped"]
    detail: str


def finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "pass", check())
    except Unfit as cause:
        return Finding(name, "fail", " ".join(str(cause).split()))


def run_checks_in(python: str | Path, environment: Mapping[str, str], package: str) -> list[Finding]:
    """In a process of their own. `package` is what that Python calls the worker package."""
    try:
        run = subprocess.run([python, "-P", "-m", f"{package}.gpu", "--json"], env=environment, capture_output=True)
    except OSError as error:
        return [Finding("checks", "fail", f"cannot run {python}: {error.strerror}")]
    with suppress(ValueError, IndexError, TypeError):
        return [Finding(**fields) for fields in json.loads(run.stdout.splitlines()[-1])]
    last_words = run.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
    return [Finding("checks", "fail", f"they ended with status {run.returncode} in {python}: {last_words}")]


def check_driver(cuda_major: int) -> str:
    """Asks NVIDIA's library itself, as torch will. nvidia-smi can work where that does not."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError as error:
        raise Unfit(f"NVIDIA's driver is missing ({error}). Install it, or give the container a GPU") from None
    major, minor = divmod(_number(driver, "cuDriverGetVersion") // 10, 100)
    if major < cuda_major:
        release = f"driver {_FIRST_DRIVER[cuda_major]} or later" if cuda_major in _FIRST_DRIVER else "a later driver"
        raise Unfit(f"the driver runs CUDA {major}.{minor}, and the engine needs {cuda_major}. Install {release}")
    _call(driver, "cuInit", 0)
    gpus = [_gpu(driver, _number(driver, "cuDeviceGet", index)) for index in range(_number(driver, "cuDeviceGetCount"))]
    if not gpus:
        raise Unfit("the driver shows no GPU. See CUDA_VISIBLE_DEVICES")
    return f"CUDA {major}.{minor}, with {', '.join(gpus)}"


def _gpu(driver: ctypes.CDLL, device: int) -> str:
    name = ctypes.create_string_buffer(256)
    _call(driver, "cuDeviceGetName", name, len(name), device)
    major, minor = (_number(driver, "cuDeviceGetAttribute", part, device) for part in _CAPABILITY_ATTRIBUTES)
    gpu = f"{name.value.decode()} (compute capability {major}.{minor})"
    if (major, minor) < _MIN_CAPABILITY:
        raise Unfit(f"{gpu} is too old. The engine needs Turing or later")
    return gpu


def _number(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
    number = ctypes.c_int()
    _call(driver, function, ctypes.byref(number), *arguments)
    return number.value


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := driver[function](*arguments):
        cause = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(cause))
        words = (cause.value or b"unknown error").decode()
        raise Unfit(f"{function} fails with error {status}: {words}. See nvidia-smi and CUDA_VISIBLE_DEVICES")
