"""Loads the compiled extensions that every worker uses. For most of them, upstream only warns and takes a slow path.

Their names are private.
"""

import ctypes
import importlib
from pathlib import Path

from .toolkit import Unfit, cuda_major, package_folder

_EXTENSIONS = {
    "vllm": ["_C_stable_libtorch.*", "_moe_C_stable_libtorch.*", "vllm_flash_attn/_vllm_fa2_C.*"],
    "lmcache": ["cuda_ops.*", "lmcache_native.*", "lmcache_fs.*"],
    "nixl_cu{major}": ["_bindings.*"],
}


def check_extensions() -> str:
    try:
        importlib.import_module("torch")  # which loads the libraries that the others are linked against
    except (ImportError, OSError) as error:
        raise Unfit(f"torch does not load: {error}") from None
    packages = {name.format(major=cuda_major()): patterns for name, patterns in _EXTENSIONS.items()}
    for name, patterns in packages.items():
        for pattern in patterns:
            _load(package_folder(name), f"{pattern}so")
    return f"those of {', '.join(packages)} load"


def _load(package: Path, pattern: str) -> None:
    file = next(package.glob(pattern), None)
    if not file:
        raise Unfit(f"{package} has no {pattern}. Install its build for CUDA")
    try:
        ctypes.CDLL(str(file))  # resolves every symbol at once
    except OSError as error:
        cause = str(error).removeprefix(f"{file}: ")
        raise Unfit(f"{package.name}'s {file.name} does not load: {cause}. Install a build for this torch") from None
