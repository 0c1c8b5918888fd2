"""Real vLLM workers that span two pods, each with a network namespace and a /dev/shm of its own."""

import signal
from pathlib import Path

import pytest

from orchestrator.backends.local.programs import copy_worker_package
from orchestrator.signals.worker_metrics import FAILED_READS, READS
from tests.support.client import ask, metric
from tests.support.cluster.release import Release
from tests.support.engine import run_in_engine
from tests.support.load import repeatedly
from tests.support.specs import QUICK_CPU, SMALL_MODEL, model_section

pytestmark = [pytest.mark.large_engine, pytest.mark.timeout(1500)]
PROMPTS = [f"{question} " * 12 for question in ("Which fruit is yellow?", "Count the planets.", "Name a long river.")]
STARTUP_S = 600


@pytest.fixture(scope="module")
def model(cpu_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    run_in_engine(cpu_python, folder, Path("tests/support/tiny_moe.py").absolute(), folder / "model", SMALL_MODEL)
    return str(folder / "model")


@pytest.fixture(scope="module")
def cpu_node(cpu_python, node, tmp_path_factory):
    copy_worker_package(folder := tmp_path_factory.mktemp("image"))
    (folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH={folder}/path exec {cpu_python} "$@"\n')
    (folder / "python").chmod(0o755)
    node.images["cpu-worker"] = folder
    return node


def serving(node, name, model, pools):
    engine, targets = QUICK_CPU | {"image": "cpu-worker", "maxModelLen": 256}, {"ttft": "60s", "itl": "10s"}
    one, release = {"replicas": 1}, Release(node, name)
    section = model_section(source=model, engine=engine, targets=targets, pools=pools)
    release.install({"models": {"m": section}, "gateway": one, "kubernetes": {"controller": one, "frontend": one}})
    release.wait_for(
        lambda: len(ready(release)) == sum(p.get("min", 1) * p.get("nodes", 1) for p in pools.values()), STARTUP_S
    )
    release.wait_until_answered()
    return release


def ready(release, *roles):
    pods = (
        pod for role in roles or ("prefill", "decode", "aggregated") for pod in release.items("pods", component=role)
    )
    return [
        pod
        for pod in pods
        if {"Ready": "True"}.items() <= {c["type"]: c["status"] for c in pod["status"].get("conditions", ())}.items()
    ]


def answers(release):
    return [ask(release.url(), prompt, 8).text for prompt in PROMPTS]


def uninstall(release):
    names = {pod["metadata"]["name"] for pod in ready(release)}
    release.plane.helm("uninstall", release.name)
    release.wait_until_gone(names, 120)


@pytest.fixture(scope="module")
def on_one_node(cpu_node, model):
    release = serving(cpu_node, "one", model, {"aggregated": {"max": 1}})
    found = answers(release)
    uninstall(release)
    assert len(set(found)) == len(PROMPTS)
    return found


def read_kv(pods):
    urls = [f"http://{pod['status']['podIP']}:9090" for pod in pods]
    return sum(metric(url, READS) for url in urls) and not any(metric(url, FAILED_READS) for url in urls)


@pytest.mark.parametrize(
    ("name", "layout"), [("tensors", {}), ("experts", {"dataParallel": 2, "expertParallel": True})], ids=["TP", "EP"]
)
def test_it_answers_as_one_node_does_and_comes_back_whole_when_a_member_is_killed(
    cpu_node, model, on_one_node, name, layout
):
    decode = {"gpus": 2, "nodes": 2, "min": 2, "max": 2} | layout
    release = serving(cpu_node, name, model, {"prefill": {"max": 1}, "decode": decode})
    members = ready(release, "decode")
    assert answers(release) == on_one_node and read_kv(members)

    victim = next(
        pod["metadata"] for pod in members if '"rank": 1' in pod["metadata"]["annotations"]["trimtab.dev/place"]
    )
    group = [pod["metadata"]["name"] for pod in members if pod["metadata"]["labels"] == victim["labels"]]
    before = {pod["metadata"]["name"]: cpu_node.pods[pod["metadata"]["name"]].process for pod in members}
    heard = []
    with repeatedly(lambda: heard.append(answers(release)), 2):
        release.wait_for(lambda: heard)
        cpu_node.pods[victim["name"]].send(signal.SIGKILL)
        release.wait_for(lambda: all(cpu_node.pods[pod].process is not before[pod] for pod in group))
        release.wait_for(lambda: len(ready(release, "decode")) < 4)
        release.wait_for(lambda: len(ready(release, "decode")) == 4, STARTUP_S)
        restarted = [pod for pod in ready(release, "decode") if pod["metadata"]["name"] in group]
        release.wait_for(lambda: read_kv(restarted), 120)
    assert all(texts == on_one_node for texts in heard)
    assert len(group) == 2 and all(process.poll() is None for pod, process in before.items() if pod not in group)
    uninstall(release)
