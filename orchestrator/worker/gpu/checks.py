"""The checks that a worker passes before it fetches its model, and that `trimtab doctor` shows."""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .caches import use_compile_cache
from .compiler import check_compiler
from .driver import check_driver
from .extensions import check_extensions
from .toolkit import DRIVER, DRIVER_STUB, Unfit, cuda_major, use_toolkit
from .versions import check_versions

NAMES = ("versions", "driver", "cache", "compiler", "extensions")
SKIP_CHECKS = "TRIMTAB_SKIP_CHECKS"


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
