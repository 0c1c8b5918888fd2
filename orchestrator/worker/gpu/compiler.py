"""Builds and links one small kernel in the way that FlashInfer does, and one file in the way that Triton does."""

import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

from .toolkit import Unfit, cxx, run_compiler

_KERNEL = "__global__ void kernel(float *x) { *x = 1; }\nvoid launch(float *x) { kernel<<<1, 1>>>(x); }\n"


def check_compiler(home: Path) -> str:
    chosen = os.environ.get("CC")
    c_compiler = chosen or shutil.which("gcc") or "clang"
    if not all(map(shutil.which, (c_compiler, cxx()))):
        raise Unfit(f"kernels need a C and a C++ compiler, and {c_compiler} or {cxx()} is missing. Install g++")
    if not shutil.which("ninja"):
        raise Unfit("FlashInfer needs ninja, which is not on PATH. Install it")
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise Unfit(f"Triton needs Python's headers, and {headers} lacks them. Install python3-dev")
    run_compiler(c_compiler, "-fsyntax-only", f"-I{headers}", "-xc", "-", source="#include <Python.h>\n")
    with tempfile.TemporaryDirectory() as scratch:
        source, compiled, library = (Path(scratch, f"kernel.{suffix}") for suffix in ("cu", "o", "so"))
        source.write_text(_KERNEL)
        host = ["-ccbin", chosen] if chosen else []
        run_compiler(home / "bin/nvcc", *host, "--compiler-options=-fPIC", "-c", source, "-o", compiled)
        libraries = [f"-L{home}/lib64", f"-L{home}/lib64/stubs", "-lcudart", "-lcuda"]
        run_compiler(cxx(), "-shared", compiled, *libraries, "-o", library)
    return f"{home}/bin/nvcc builds a kernel"
