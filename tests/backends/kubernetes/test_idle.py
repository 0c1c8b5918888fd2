"""Scale to zero under Helm."""

from contextlib import suppress

import httpx
import pytest

from tests.support.client import ask
from tests.support.cluster.release import Release
from tests.support.specs import model_section

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def test_an_idle_model_has_no_worker_pod_wakes_and_can_be_upgraded_while_idle(node):
    release, one = Release(node, "idle"), {"replicas": 1}
    pools = {role: {"min": 0, "max": 1} for role in ("prefill", "decode")}
    model = model_section(engine={"kind": "mock"}, pools=pools, idleAfter="8s")
    values = {"models": {"m": model}, "gateway": one, "kubernetes": {"controller": one, "frontend": one}}

    def listed():
        with suppress(httpx.TransportError):
            return [model["id"] for model in httpx.get(f"{release.url('gateway')}/v1/models").json()["data"]]

    def sleep_and_wake():
        release.wait_for(lambda: release.replicas("prefill") == release.replicas("decode") == [0], 180)
        release.wait_for(lambda: not any(release.items("pods", component=role) for role in pools))
        release.wait_until_serving()
        assert release.wait_for(listed) == ["m"]
        assert ask(release.url("gateway"), "hello", 3).usage["completion_tokens"] == 3

    release.install(values)
    sleep_and_wake()
    release.wait_for(lambda: release.replicas("decode") == [0])
    (before,) = (found["metadata"]["name"] for found in release.items("deployments", component="decode"))
    model["engine"]["blockSize"] = 64
    release.install(values)
    release.wait_for(lambda: before not in {found["metadata"]["name"] for found in release.items("deployments")}, 180)
    sleep_and_wake()
