"""Kubernetes, etcd, Helm and SeaweedFS from conda-forge, and the images' contents from their own install steps."""

import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from orchestrator.backends.local.engine_env import envoy_program
from tests.support.postgres import postgres_programs
from tests.support.programs import conda_programs

PACKAGES = ["kubernetes-server=1.34", "kubernetes-client=1.34", "kubernetes-helm=4.2", "etcd", "seaweedfs"]
_IMPORTS = {
    "controller": "orchestrator.control.in_cluster, orchestrator.cli, kubernetes.client.api_client",
    "worker": "trimtab_worker.__main__, dynamo.frontend.main, dynamo.mocker.main",
}


def cluster_programs():
    return conda_programs(*PACKAGES)


def build_images(folder, checkout=".", name="trimtab", constraints=None):
    """The folder of programs for each image, by its name. `constraints` are for a checkout that has none."""
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(find_uv_bin()).parent), os.environ["PATH"]])
    for image, *arguments in (("controller",), ("worker", "mock")):
        environment = os.environ | {"PATH": path, "UV_REFRESH_PACKAGE": "trimtab"}
        environment |= {"UV_CONSTRAINT": str(constraints[image])} if constraints else {}
        command = ["sh", f"docker/install-{image}.sh", folder / image, *arguments]
        subprocess.run(command, env=environment, check=True, cwd=checkout)
        # Pods cannot write bytecode, and compiling all of it takes minutes.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.run(
            [folder / image / "bin/python", "-P", "-c", f"import {_IMPORTS[image]}"], env=environment, check=True
        )
    return {
        f"{name}-controller": folder / "controller/bin",
        f"{name}-worker": folder / "worker/bin",
        "envoyproxy/envoy": envoy_program(print).parent,
        "postgres": postgres_programs(),
    }
