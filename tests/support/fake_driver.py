"""A machine that seems to have NVIDIA's driver: an nvidia-smi, and a libcuda.so.1 that only describes its GPUs."""

import os
import shutil
import subprocess
import uuid

import pytest

_LIBRARY = """
#include <string.h>
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = COUNT; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Fake", size); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? MAJOR : 0; return 0; }
int cuGetErrorString(int status, const char **words) { *words = "system not yet initialized"; return 0; }
"""


def compile_library(file, source, *flags):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", file, "-xc", "-"], input=source, text=True, check=True)


def fake_gpus(folder, count):
    """The environment in which nvidia-smi lists them."""
    lines = "".join(f"echo GPU-{uuid.uuid4()}\n" for _ in range(count))
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def fake_driver(folder, version=13_000, status=0, count=2, major=9):
    """The environment in which the library is found."""
    values = {"VERSION": version, "STATUS": status, "COUNT": count, "MAJOR": major}
    compile_library(folder / "libcuda.so.1", _LIBRARY, *(f"-D{name}={value}" for name, value in values.items()))
    return {"LD_LIBRARY_PATH": str(folder)}
