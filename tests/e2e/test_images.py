"""The Dockerfiles, built on a bare Debian tree, with the mock engine. scripts/check_gpu_image.py has the gpu engine."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace

import httpx
import psutil
import pytest

from orchestrator.backends.local.engine_env import envoy_program
from orchestrator.backends.local.host import LOOPBACK, claim_free_port
from orchestrator.launch.command import WorkerPorts
from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from orchestrator.shared.source_names import MOCK_TOKENIZER
from scripts.images import NOT_ROOT, Images
from tests.support.client import ask
from tests.support.launch import site_for
from tests.support.specs import write_spec
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.images, pytest.mark.timeout(1200)]
MOCK = {"engine": {"kind": "mock"}, "pools": {"aggregated": {}}}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    yield Images(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def worker(images):
    return images.build("worker", ENGINE="mock")


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    return tmp_path / "shared"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@contextmanager
def started(command):
    process = psutil.Popen(command, stdin=subprocess.DEVNULL)
    try:
        yield process
    finally:
        family = [*process.children(recursive=True), process] if process.poll() is None else []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, 10)


def assert_served_without_root(port, processes):
    def attempt():
        assert all(process.poll() is None for process in processes)
        with suppress(AssertionError, httpx.TransportError):
            return ask(f"http://{LOOPBACK}:{port}", "Hello", 5)

    assert wait_for(attempt, 120).usage["completion_tokens"] == 5
    servers = [child for top in processes for child in top.children(True) if child.name().startswith("python")]
    assert {server.uids().effective for server in servers} == {65532}


def test_the_worker_image_serves_with_a_pods_commands(images, worker, shared, stack):
    discovery = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(shared / "discovery")}
    site = replace(site_for(shared, **MOCK), model_path=MOCK_TOKENIZER, discovery=discovery)
    port, *others = (claim_free_port(stack) for _ in range(1 + len(fields(WorkerPorts))))
    processes = []
    for command in frontend_command(site, LOOPBACK, port), worker_command(site, Role.AGGREGATED, WorkerPorts(*others)):
        container = stack.enter_context(images.container(worker))
        runner = images.runner(container, shared, user=NOT_ROOT, environment=command.environment)
        processes.append(stack.enter_context(started([*runner, "python", "-P", *command.arguments])))
    assert_served_without_root(port, processes)


def test_the_controller_image_serves_with_the_worker_images_engine(images, worker, shared, stack):
    with images.container(worker) as container:
        subprocess.run([*images.runner(container, shared), "cp", "-a", "/opt/engine", shared], check=True)
    shutil.copy(envoy_program(print), shared)  # which `up` would otherwise download
    with ExitStack() as claim:  # `up` claims it anew
        port = claim_free_port(claim)
    container = stack.enter_context(images.container(images.build("controller")))
    runner = images.runner(container, shared, environment={"HOME": str(shared), "PATH": f"{shared}:/opt/trimtab/bin"})
    up = ["trimtab", "up", write_spec(shared, **MOCK), f"--port={port}", f"--engine-python={shared}/engine/bin/python"]
    assert_served_without_root(port, [stack.enter_context(started([*runner, *up]))])
