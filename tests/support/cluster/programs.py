"""Kubernetes, etcd and Helm from conda-forge, and the images' contents from their own install steps."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import rattler
from platformdirs import user_cache_path
from uv import find_uv_bin

from orchestrator.backends.local.engine_env import envoy_program

PACKAGES = ["kubernetes-server=1.34", "kubernetes-helm=4.2", "etcd"]


def cluster_programs():
    prefix = user_cache_path("trimtab-tests", ensure_exists=True) / "-".join(PACKAGES)

    async def install():
        records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    if not (prefix / "complete").exists():
        asyncio.run(install())
        (prefix / "complete").touch()
    return prefix / "bin"


def build_images(folder):
    """The folder of programs for each image, by the start of its name."""
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(find_uv_bin()).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "UV_REFRESH_PACKAGE": "trimtab"}
    subprocess.run(["sh", "docker/install-controller.sh", folder / "controller"], env=environment, check=True)
    subprocess.run(["sh", "docker/install-worker.sh", folder / "worker", "mock"], env=environment, check=True)
    return {
        "trimtab-controller": folder / "controller/bin",
        "trimtab-worker": folder / "worker/bin",
        "envoyproxy/envoy": envoy_program(print).parent,
    }
