"""Loads every shared library of vLLM, LMCache, NIXL and FlashInfer with all symbols bound, each in its own process."""

import ctypes
import multiprocessing
import re
import subprocess
import sys
import tempfile
from importlib.metadata import files
from pathlib import Path

import nixl  # noqa: F401  # its plug-ins expect its libraries to be loaded
import torch
import tvm_ffi  # noqa: F401  # FlashInfer loads its kernels through it, and they expect its symbols
from trimtab_worker.gpu.toolkit import DRIVER, build_stub, package_folder

# The only symbols that may come from outside the image.
DRIVER_LIBRARIES = {DRIVER: r"cu[A-Z]\w+", "libnvidia-ml.so.1": r"nvml[A-Z]\w+"}
PYTHON = f"cpython-{sys.version_info.major}{sys.version_info.minor}"
TORCH = "torch" + "".join(torch.__version__.split(".")[:2])
LEFT_OUT = (
    rf"(?!{PYTHON})cpython-\d+|(?!{TORCH})torch\d+",  # built for other versions
    r"nixl_cu13\.libs/[^/]+$",  # bundled dependencies, which are bound when what needs them is loaded
    r"nixl_cu13\.libs/nixl/",  # a second copy of the plug-ins; NIXL loads those beside libnixl.so
    r"GPUNETIO|INFINIA|LIBFABRIC|doca|mlx5_gdp|perftest",  # NIXL's and UCX's plug-ins for vendors' SDKs, and tools
)


def libraries() -> list[Path]:
    names = ("vllm", "lmcache", "nixl-cu13", "flashinfer-python")
    shipped = [Path(file.locate()) for name in names for file in files(name) or ()]
    built = package_folder("flashinfer").parent.glob("flashinfer_jit_cache/**/*.so")
    found = [file for file in (*shipped, *built) if re.search(r"\.so(\.|$)", file.name)]
    return [file for file in found if not re.search("|".join(LEFT_OUT), str(file))]


def stand_in_for_the_driver(needed_by: list[Path]) -> None:
    wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *needed_by], text=True)
    with tempfile.TemporaryDirectory() as scratch:
        for soname, pattern in DRIVER_LIBRARIES.items():
            build_stub(Path(scratch, soname), soname, re.findall(rf" U ({pattern})", wanted))
            ctypes.CDLL(f"{scratch}/{soname}")


def failure_of(library: Path) -> str | None:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return f"{library}: {error}"
    return None


if __name__ == "__main__":
    found = libraries()
    stand_in_for_the_driver(found)
    ctypes.CDLL(str(next(package_folder("nixl").parent.glob("nixl_cu13.libs/libucs-*"))))  # it loads UCX's plug-ins
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as processes:
        failures = [failure for failure in processes.map(failure_of, found, chunksize=1) if failure]
    print(*failures, f"{len(found) - len(failures)} of {len(found)} libraries resolve their symbols", sep="\n")
    sys.exit(bool(failures))
