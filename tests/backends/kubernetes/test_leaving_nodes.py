"""Nodes that leave, and workers that span nodes, with running mock pods on a real API server."""

import signal

import pytest

from tests.support.cluster.release import Release
from tests.support.load import errors, load
from tests.support.specs import model_section

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def release(node):
    pools = {"prefill": {"max": 1}, "decode": {"gpus": 16, "nodes": 2, "max": 2}}
    model = model_section(engine={"kind": "mock"}, pools=pools, simulated={"startup": "3s"})
    one, release = {"replicas": 1}, Release(node, "fleet")
    release.install({"models": {"m": model}, "gateway": one, "kubernetes": {"frontend": one}}, "--wait")
    release.wait_until_answered()
    return release


def names_of(pods):
    return {pod["metadata"]["name"] for pod in pods}


def test_draining_the_node_of_every_pod_loses_no_request(release):
    before, leader = [pod for pod in release.items("pods") if pod["spec"]["nodeName"] == "node"], release.leader()
    components = {pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in before}
    assert components >= {"prefill", "decode", "frontend", "gateway", "controller"} and leader in names_of(before)
    with load(release.url(), 4, answer_tokens=150) as outcomes:
        release.plane.kubectl("drain", "node", "--delete-emptydir-data", "--timeout=5m")
        answered = len(outcomes)
        release.wait_for(lambda: len(outcomes) > answered + 8)
    assert not errors(outcomes) and release.leader() != leader
    assert "node" not in {pod["spec"].get("nodeName") for pod in release.items("pods")}
    release.wait_for(lambda: len(release.items("pods", component="decode")) == 2 and not release.status()["problems"])


def test_a_worker_on_two_nodes_is_counted_restarted_and_drained_as_one(release):
    def decode():
        return release.status()["models"]["m"]["pools"]["decode"]

    release.wait_for(lambda: release.command("pin", "decode=2").returncode == 0)
    release.wait_for(lambda: decode()["ready"] == 2)
    pods = release.items("pods", component="decode")
    assert len(pods) == 4 and release.status()["gpus"] == 33
    group = names_of(pod for pod in pods if pod["metadata"]["labels"] == pods[0]["metadata"]["labels"])
    processes = {name: release.node.pods[name].process for name in names_of(pods)}
    with load(release.url(), 4, answer_tokens=150) as outcomes:
        release.wait_for(lambda: outcomes)
        release.node.pods[max(group)].send(signal.SIGKILL)
        release.wait_for(lambda: all(release.node.pods[name].process is not processes[name] for name in group))
        release.wait_for(lambda: decode()["ready"] == 2)
        assert all(process.poll() is None for name, process in processes.items() if name not in group)

        moved = release.streams_moved()
        release.command("pin", "decode=1")
        release.wait_for(lambda: len(release.items("pods", component="decode")) == 2)
    assert not errors(outcomes) and release.streams_moved() == moved
    assert names_of(release.items("pods", component="decode")) in (group, names_of(pods) - group)
