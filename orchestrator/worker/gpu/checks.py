"""The checks that a worker passes before it fetches its model, and that `trimtab doctor` shows.

Their names are private.
"""

import ctypes
import importlib
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from orchestrator.shared.gpu_checks import DRIVER, Finding, Unfit, check_driver, finding, run_checks_in

from .caches import use_compile_cache
from .toolkit import DRIVER_STUB, cuda_major, cxx, package_folder, run_compiler, use_toolkit

TESTED = {
    "ai-dynamo": "1.6.1",
    "ai-dynamo-runtime": "1.6.1",
    "vllm": "0.31.0",
    "nixl": "1.4.1",
    "lmcache": "0.5.7rc2",
}
_EXTENSIONS = {
    "vllm": ["_C_stable_libtorch.*", "_moe_C_stable_libtorch.*", "vllm_flash_attn/_vllm_fa2_C.*"],
    "lmcache": ["cuda_ops.*", "lmcache_native.*", "lmcache_fs.*"],
    "nixl_cu{major}": ["_bindings.*"],
}
_KERNEL = "__global__ void kernel(float *x) { *x = 1; }\nvoid launch(float *x) { kernel<<<1, 1>>>(x); }\n"
SKIP_CHECKS = "TRIMTAB_SKIP_CHECKS"


def check_versions() -> str:
    differences = []
    for name, tested in TESTED.items():
        found = next((distribution.version for distribution in distributions(name=name)), "missing")
        if found.partition("+")[0] != tested:  # an image's own build carries a mark, such as +cu130
            differences.append(f"{name} is {found}, not {tested}")
    if differences:
        raise Unfit(f"{'; '.join(differences)}. Build the image or environment from this version of trimtab")
    return ", ".join(f"{name} {version}" for name, version in TESTED.items())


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


def set_up() -> Path:
    """Gives this process and its children their compile cache and their toolkit, whose folder it returns."""
    return use_toolkit(use_compile_cache() / "cuda")


def run_checks(skipped: Collection[str]) -> list[Finding]:
    """This starts CUDA and loads gigabytes of libraries, so it is for a process that does nothing else."""

    def run(name: str, check: Callable[[], str]) -> Finding:
        return Finding(name, "skipped", "as asked") if name in skipped else finding(name, check)

    findings = [
        run("versions", check_versions),
        run("driver", lambda: check_driver(cuda_major())),
        run("cache", lambda: str(use_compile_cache())),
    ]
    try:
        home = set_up()
    except Unfit:
        return [*findings, run("compiler", lambda: str(set_up())), run("extensions", check_extensions)]
    _load_driver_or_stub(home)
    with ThreadPoolExecutor(1) as thread:  # each takes seconds of every start
        compiler = thread.submit(run, "compiler", lambda: check_compiler(home))
        extensions = run("extensions", check_extensions)
    return [*findings, compiler.result(), extensions]


def _load_driver_or_stub(home: Path) -> None:
    """With the stub, extensions can be checked where there is no GPU, as while an image is built."""
    for library in (DRIVER, home / DRIVER_STUB):
        with suppress(OSError):
            ctypes.CDLL(str(library))
            return


def uses_gpus(environment: Mapping[str, str]) -> bool:
    """Of a vLLM worker. The `cpu` engine's are shown no device."""
    return environment.get("CUDA_VISIBLE_DEVICES") != ""


def set_up_or_exit(package: str) -> None:
    findings = run_checks_in(sys.executable, os.environ, package)
    for seen in findings:
        if seen.verdict == "fail":
            sys.exit(f"error: {seen.name}: {seen.detail}")
        print(f"INFO {seen.name}: {seen.verdict}: {seen.detail}")
    with suppress(Unfit):  # only if the check for it was skipped
        set_up()
