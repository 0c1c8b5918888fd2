"""What gives stored KV its meaning: the weights, the layout and the engine. KV of another identity is never loaded."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

_MODEL_FILES = ("*config.json", "*.safetensors", "*.bin", "*.pt", "*.gguf", "*.py")
_SAMPLES_PER_FILE, _SAMPLE_BYTES = 128, 4096  # reading all of a large model twice would add minutes to each start
_KV_FORMAT = 2  # raise it when stored KV gets another meaning, or when what an earlier release stored may be wrong
_SHA256_DIGITS = 64


def weights_digest(model: Path) -> str:
    """The same for every copy of a folder. It samples each file, so it can miss a change to a very small part."""
    digest = hashlib.sha256()
    for path in _files(model):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:16]


def stored_kv_identity(layout: str, model: Path) -> str:
    """Stricter, since a cache that is dropped in error costs only time: any file that was written anew counts."""
    is_hub_commit = model.parent.name == "snapshots"  # which never changes, however often it is downloaded
    written = model.name if is_hub_commit else [path.stat().st_mtime_ns for path in _files(model)]
    return _identity(layout, weights_digest(model), written)[:16]


def shared_kv_identity(layout: str, model: Path, devices: object) -> str:
    """The same on every machine, so it cannot go by when a file was written, and covers every byte of the weights."""

    def content(path: Path) -> str:
        blob = path.resolve()
        if blob.parent.name == "blobs" and len(blob.name) == _SHA256_DIGITS:  # the hub has hashed it already
            return blob.name
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return _identity(layout, list(threads.map(content, _files(model))), devices)


def _identity(*parts: object) -> str:
    packages = sorted(f"{package.name} {package.version}" for package in distributions())
    return hashlib.sha256(repr((_KV_FORMAT, *parts, packages)).encode()).hexdigest()


def _files(model: Path) -> list[Path]:
    return sorted(path for pattern in _MODEL_FILES for path in model.glob(pattern))
