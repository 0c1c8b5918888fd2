"""The Valkey shards that a release runs, with a real Valkey in each pod."""

import time

import pytest

from orchestrator.worker.shared_cache.store import Refusal
from orchestrator.worker.shared_cache.valkey import Valkey
from tests.support.cluster.release import Release
from tests.support.specs import model_section
from tests.support.valkey import valkey_programs

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


def values(shared, **engine):
    model = model_section(source="/models/m", engine={"kind": "cpu"} | engine, cache={"cpu": "1Gi", "shared": shared})
    one = {"replicas": 1}
    return {"models": {"m": model}, "gateway": one, "kubernetes": {"controller": one, "frontend": one}}


def test_the_shards_need_their_password_outlive_a_revision_and_leave_with_their_key(node):
    def shards():
        return {pod["metadata"]["uid"] for pod in release.items("pods", component="shared-cache")}

    def ready_shards():
        return sum(
            one["status"].get("readyReplicas", 0) for one in release.items("deployments", component="shared-cache")
        )

    node.images["valkey/valkey"] = valkey_programs()
    node.has_room = lambda pod: "trimtab.dev/revision" not in pod["metadata"]["labels"]  # no image here has vLLM
    release = Release(node, "kv")
    release.install(values({"size": "8Gi"}))
    release.wait_for(lambda: ready_shards() == 2, 180)
    first, url = shards(), f"valkey://{release.address('m-cache-1')}"

    def answer_to(password):
        try:
            return Valkey(url, password, "m").find(["a"], time.monotonic() + 10)
        except Refusal as refusal:
            return str(refusal)
        except OSError:  # the Service has yet to find its pod
            return None

    assert release.wait_for(lambda: answer_to(release.secret("shared-cache")["password"].decode())) == [False]
    assert "NOAUTH" in answer_to(None)
    (prefill,) = release.items("deployments", component="prefill")
    variables = {one["name"]: one for one in prefill["spec"]["template"]["spec"]["containers"][0]["env"]}
    assert "valkey://kv-m-cache-1:6379" in variables["TRIMTAB_SHARED_CACHE_URLS"]["value"]
    assert variables["TRIMTAB_SHARED_CACHE_PASSWORD"]["valueFrom"]["secretKeyRef"]["name"] == "kv-shared-cache"

    release.install(values({"size": "8Gi"}, maxModelLen=999))
    release.wait_for(lambda: names_of(release, "prefill") - {prefill["metadata"]["name"]})
    assert shards() == first
    release.install(values(None))
    release.wait_for(lambda: not shards())


def names_of(release, component):
    return {one["metadata"]["name"] for one in release.items("deployments", component=component)}
