"""Keeps all that is compiled while vLLM starts under one folder, so that the next start can reuse it."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

from orchestrator.shared.gpu_checks import Unfit
from orchestrator.shared.worker_api import COMPILE_CACHE

from .toolkit import package_folder

# Left alone, these scatter over the home folder and /tmp, neither of which outlives a pod.
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",  # torch.compile's graphs, DeepGEMM's kernels and FlashInfer's tuning
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "CUTE_DSL_CACHE_DIR": "cute",
    "TILELANG_CACHE_DIR": "tilelang",
    "HUMMING_CACHE_DIR": "humming",
    "CUDA_CACHE_PATH": "driver",
}


def use_compile_cache() -> Path:
    """The cache's folder for this engine, which this process and its children use from now on."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trimtab/compiled").expanduser()
    root = Path(os.environ.get(COMPILE_CACHE) or usual).absolute()
    folder = root / _engine_digest()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Unfit(f"cannot write to {folder}: {error.strerror}. Name another folder in {COMPILE_CACHE}") from None
    for variable, name in _FOLDERS.items():
        os.environ.setdefault(variable, str(folder / name))
    return folder


def _engine_digest() -> str:
    """Two engines that shared a folder, as during an upgrade, would keep rebuilding each other's kernels."""
    packages = package_folder("torch").parent
    versions = sorted(record.name for record in packages.glob("*.dist-info"))
    return hashlib.sha256(repr([str(packages), sys.version, versions]).encode()).hexdigest()[:12]
