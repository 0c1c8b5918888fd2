"""Finds the CUDA toolkit with which FlashInfer and DeepGEMM compile kernels while vLLM starts."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.shared.gpu_checks import DRIVER, Unfit

DRIVER_STUB = "lib64/stubs/libcuda.so"
_STUB_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY


def package_folder(name: str) -> Path:
    """Without importing the package, which takes seconds."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.submodule_search_locations):
        raise Unfit(f"{name} is not installed in {sys.prefix}. Use the gpu engine's image or environment")
    return Path(spec.submodule_search_locations[0])


def cuda_major() -> int:
    """That which torch is built for."""
    version = runpy.run_path(str(package_folder("torch") / "version.py"))["cuda"]
    if not version:
        raise Unfit(f"the torch in {sys.prefix} is built without CUDA. Use the gpu engine's image or environment")
    return int(version.partition(".")[0])


def use_toolkit(links: Path) -> Path:
    """Selects the first toolkit that suits torch, for this process and its children. `links` may be made for it."""
    major, on_path = cuda_major(), shutil.which("nvcc")
    wheels = package_folder("torch").parent / "nvidia" / f"cu{major}"
    places = [os.environ.get("CUDA_HOME"), wheels, on_path and Path(on_path).resolve().parents[1], "/usr/local/cuda"]
    refusals = []
    for home in dict.fromkeys(Path(place) for place in places if place and Path(place, "bin/nvcc").exists()):
        if flaw := _flaw(home, major):
            refusals.append(f"{home} {flaw}")
            continue
        home = _linked(wheels, links) if home == wheels else home
        os.environ["CUDA_HOME"] = str(home)
        # vLLM turns most of FlashInfer off unless nvcc is on PATH. ninja lies beside Python.
        os.environ["PATH"] = os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()])
        return home
    found = f" ({'; '.join(refusals)})" if refusals else ""
    raise Unfit(f"there is no nvcc for CUDA {major}{found}. Install the CUDA toolkit, and name it in CUDA_HOME")


def _flaw(home: Path, major: int) -> str | None:
    try:
        compiler = re.search(r"release (\d+)\.(\d+)", run_compiler(home / "bin/nvcc", "--version"))
        headers = re.search(r"#define CUDA_VERSION (\d+)", (home / "include/cuda.h").read_text())
    except (OSError, Unfit) as error:
        return f"is incomplete: {error}"
    if not (compiler and headers):
        return "does not tell its version"
    release, declared = (int(compiler[1]), int(compiler[2])), divmod(int(headers[1]) // 10, 100)
    if release != declared:
        return f"has nvcc {release[0]}.{release[1]} but the headers of {declared[0]}.{declared[1]}"
    return None if release[0] == major else f"is CUDA {release[0]}.{release[1]}"


def _linked(wheels: Path, home: Path) -> Path:
    """NVIDIA's wheels lack what a linker looks for: `lib64`, names without versions, and a stub of the driver."""
    if (home / DRIVER_STUB).exists():
        return home
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        draft = Path(scratch, "cuda")
        (draft / DRIVER_STUB).parent.mkdir(parents=True)
        for name in ("bin", "include", "nvvm"):
            (draft / name).symlink_to(wheels / name)
        for library in (wheels / "lib").iterdir():
            for name in {library.name, re.sub(r"\.so\..*", ".so", library.name)}:
                (draft / "lib64" / name).symlink_to(library)
        declarations = run_compiler(cxx(), "-E", "-xc", wheels / "include/cuda.h")
        build_stub(draft / DRIVER_STUB, DRIVER, re.findall(r"CUresult\s+(cu\w+)\s*\(", declarations))
        with suppress(OSError):  # another worker was quicker
            draft.rename(home)
    return home


def build_stub(file: Path, soname: str, functions: Iterable[str]) -> None:
    """A library whose functions all fail. Linking against it makes a program ask for the real one."""
    source = "".join(f"int {name}(void) {{ return {_STUB_ERROR}; }}\n" for name in sorted(set(functions)))
    run_compiler(cxx(), "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", file, "-xc", "-", source=source)


def cxx() -> str:
    return os.environ.get("CXX", "c++")


def run_compiler(program: str | Path, *arguments: str | Path, source: str = "") -> str:
    try:
        run = subprocess.run([program, *arguments], input=source, capture_output=True, text=True)
    except OSError as error:
        raise Unfit(f"cannot run {program}: {error.strerror}. Install g++") from None
    if run.returncode:
        lines = run.stderr.strip().splitlines() or [f"status {run.returncode}"]
        raise Unfit(f"{program} fails: {next((line for line in lines if 'error' in line), lines[0]).strip()}")
    return run.stdout
