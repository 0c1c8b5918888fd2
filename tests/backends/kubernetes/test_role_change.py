"""Pods that change their role, on a real API server."""

import signal
from contextlib import suppress

import httpx
import pytest

from tests.support.client import metric
from tests.support.cluster.release import Release
from tests.support.load import errors, load
from tests.support.roles import COMPONENTS
from tests.support.specs import model_section

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


def values(prefill, decode):
    pools = {"prefill": {"initial": prefill}, "decode": {"initial": decode}}
    model = model_section(engine={"kind": "mock"}, roleChange=True, pools=pools)
    one = {"replicas": 1}
    return {"models": {"m": model}, "gateway": one, "kubernetes": {"controller": one, "frontend": one}}


def test_a_pod_keeps_running_through_a_change_and_keeps_its_role_through_a_restart(node):
    def pods(role):
        return {pod["metadata"]["name"]: pod["status"].get("podIP") for pod in release.items("pods", component=role)}

    def serves(name, role):
        labels = {"dynamo_component": COMPONENTS[role], "dynamo_endpoint": "generate"}
        pod = node.pods[name]
        with suppress(httpx.HTTPError):
            return metric(f"http://{pod.ip}:9090", "dynamo_component_requests_total", **labels)

    release = Release(node, "roles")
    release.install(values(2, 1), "--wait")
    release.wait_until_answered()
    before = pods("prefill")
    processes = {name: node.pods[name].process for name in (*before, *pods("decode"))}
    with load(release.url(), 5, answer_tokens=100) as outcomes:
        release.wait_for(lambda: all(serves(name, "prefill") for name in before))
        assert release.command("pin", "--ratio", "1:2").returncode == 0
        (moved,) = release.wait_for(lambda: before.keys() & pods("decode").keys())
        release.wait_for(lambda: serves(moved, "decode"))
    assert not errors(outcomes) and all(process.poll() is None for process in processes.values())
    assert {*pods("prefill"), *pods("decode")} == processes.keys()

    release.delete_pods("controller")
    node.pods[moved].send(signal.SIGKILL)
    release.wait_for(lambda: node.pods[moved].process is not processes[moved])
    with load(release.url(), 5, answer_tokens=100):
        release.wait_for(lambda: serves(moved, "decode"))
    assert moved in pods("decode") and not serves(moved, "prefill")
