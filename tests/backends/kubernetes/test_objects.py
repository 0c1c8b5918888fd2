import json
import re

import pytest

from orchestrator.backends.kubernetes.names import MODEL, Release
from orchestrator.backends.kubernetes.objects import desired_state
from orchestrator.errors import InputError
from orchestrator.spec.document import parse_document
from orchestrator.spec.units import GIB
from tests.support.specs import model_section

CACHE = {"cpu": "96Gi", "disk": {"size": "1Ti", "path": "/kv"}}


def objects(**keys):
    document = parse_document(json.dumps({"models": {"m": model_section(**keys)}}).encode(), "values")
    return desired_state(document, Release("r", "default")).models["m"]


def pod(component, **keys):
    return objects(**keys).deployments[component]["spec"]["template"]["spec"]


def test_a_pod_asks_for_its_gpus_its_tiers_and_its_shared_memory():
    prefill = pod("prefill", cache=CACHE, pools={"prefill": {"gpus": 4}}, engine={"drainTimeout": "5m"})
    requests = prefill["containers"][0]["resources"]["requests"]
    volumes = {volume["name"]: volume.get("emptyDir") for volume in prefill["volumes"]}
    assert requests["nvidia.com/gpu"] == "4" and volumes["shm"] == {"medium": "Memory", "sizeLimit": str(8 * GIB)}
    assert int(requests["memory"]) > (96 + 8) * GIB
    assert int(requests["ephemeral-storage"]) == int(volumes["kv"]["sizeLimit"]) > 1024 * GIB
    assert prefill["terminationGracePeriodSeconds"] > 300


def test_a_change_to_one_pool_renews_all_and_a_change_of_bounds_or_targets_none():
    first = objects().revision
    assert objects(pools={"decode": {"max": 30}}, targets={"ttft": "9s", "itl": "1s"}).revision == first
    for change in ({"engine": {"kvCacheDtype": "fp8"}}, {"engine": {"image": "x"}}, {"pools": {"decode": {"gpus": 2}}}):
        changed = objects(**change)
        namespaces = set(re.findall(r'"DYN_NAMESPACE", "value": "([^"]+)"', json.dumps(changed.deployments)))
        assert changed.revision != first and namespaces == {f"r-m-{changed.revision}"}


def test_frontends_share_their_view_of_the_load():
    assert "--router-replica-sync" in pod("frontend")["containers"][0]["command"]


def test_users_text_is_not_expanded_by_the_kubelet():
    container = pod("decode", engine={"args": ["--x=$(HF_TOKEN)"]})["containers"][0]
    assert "--x=$$(HF_TOKEN)" in container["command"]


def test_every_model_name_gets_a_valid_name_of_its_own():
    names = [Release("r", "n").base(model) for model in ("Qwen/Qwen3", "qwen-qwen3", "x" * 128, "controller", "1.5")]
    assert len({*names, "r-controller"}) == 6 and all(re.fullmatch(r"[a-z][a-z0-9-]{0,42}[a-z0-9]", n) for n in names)


def test_a_relative_path_is_refused():
    with pytest.raises(InputError, match="source: in a pod, a path must start with /"):
        objects(source="./model")


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"containers": []}, "`metadata` and `spec`"),
        ({"spec": {"containers": {"name": "main"}}}, "containers must be a list"),
        ({"spec": {"containers": [{"image": "x"}]}}, "needs the key name"),
        ({"spec": {"containers": [{"name": "worker", "envFrom": []}]}}, "trimtab's own is called main"),
        ({"spec": {"containers": [{"name": "main", "$patch": "delete"}]}}, "main must stay"),
        ({"spec": {"$retainKeys": []}}, "the only directives"),
        ({"spec": {"securityContext": "none"}}, "shape"),
        ({"metadata": {"labels": ["a"]}}, "shape"),
    ],
)
def test_a_patch_that_cannot_be_merged_is_refused_with_its_place(patch, message):
    with pytest.raises(InputError, match=f"models.m.pools.decode.pod.*{message}"):
        objects(pools={"decode": {"pod": {"patch": patch}}})


def test_a_patch_of_labels_keeps_the_revision_and_cannot_hide_a_pod_from_its_deployment():
    patched = objects(pools={"decode": {"pod": {"patch": {"metadata": {"labels": {MODEL: "x", "team": "a"}}}}}})
    spec = patched.deployments["decode"]["spec"]
    assert patched.revision == objects().revision
    assert spec["template"]["metadata"]["labels"] == spec["selector"]["matchLabels"] | {"team": "a"}


def test_a_patchs_source_of_a_volume_takes_the_place_of_ours():
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": "c"}}
    assert volume in pod("decode", pools={"decode": {"pod": {"patch": {"spec": {"volumes": [volume]}}}}})["volumes"]


def test_a_pod_with_a_host_path_runs_as_its_image_says_since_only_root_can_write_there():
    on_host = pod("prefill", cache=CACHE | {"disk": CACHE["disk"] | {"volume": "hostPath"}})
    assert "runAsUser" not in json.dumps(on_host) and pod("prefill", cache=CACHE)["securityContext"]["runAsUser"]


def test_a_model_called_like_anothers_discovery_keeps_its_own_service():
    release = Release("r", "n")
    assert release.base("a-discovery") == release.inner_service("a", "discovery", ["a"])
    assert release.base("a-discovery") != release.inner_service("a", "discovery", ["a", "a-discovery"])


@pytest.mark.parametrize(
    "source", ["wandb://team/lora:live", "wandb://team/project/lora", "models:/lora", "models://a@b"]
)
def test_a_registrys_source_must_be_whole(source):
    with pytest.raises(InputError, match=r"adapters.a: write it as"):
        objects(adapters={"a": source})


@pytest.mark.parametrize("source", ["gs://b/m", "https://example.com/m", "hf://org/m", "S3:/b/m", "s3://", "file:///m"])
def test_a_source_that_cannot_be_fetched_is_refused(source):
    with pytest.raises(InputError, match=r"adapters.a: .*s3://BUCKET/FOLDER"):
        objects(adapters={"a": source})
