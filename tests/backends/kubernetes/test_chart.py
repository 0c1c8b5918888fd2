import json
import shutil
import subprocess

import pytest
import yaml

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.objects import desired_state
from orchestrator.spec.document import parse_document
from orchestrator.spec.kubernetes import Database
from tests.support.cluster.chart import all_objects, chart_objects, templates
from tests.support.cluster.release import COLLECTIONS
from tests.support.deployment import trimtab
from tests.support.specs import model_section, write_spec

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("release", ["r" * 53, "r" * 52, "1st.try"])
def test_any_release_name_gives_valid_names_on_which_the_chart_and_the_controller_agree(plane, tmp_path, release):
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        yaml.safe_dump({"models": {name: model_section() for name in ("a", "a-discovery", "a-discovery-x")}})
    )
    objects = all_objects(plane, spec, release)
    names = [(body["kind"], body["metadata"]["name"]) for body in objects]
    assert len(set(names)) == len(names) and ("Service", Release(release, "").own("controller")) in names
    services = [body for body in objects if body["kind"] == "Service"]
    plane.kubectl(
        "create",
        "--dry-run=server",
        "--filename=-",
        stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": services}),
    )


def test_as_a_subchart_it_takes_the_parents_registry_and_labels_or_installs_nothing(plane, tmp_path):
    shutil.copytree("helm/trimtab", tmp_path / "parent/charts/trimtab")
    (tmp_path / "parent/Chart.yaml").write_text("{apiVersion: v2, name: parent, version: 1.0.0}")

    def rendered(**keys):
        ours = {
            "models": {"m": model_section()},
            "gateway": {"service": {"type": "LoadBalancer"}, "anonymous": True},
        } | keys
        values = {"global": {"imageRegistry": "mirror.example.com/", "other": 1}, "trimtab": ours}
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        return chart_objects(plane, tmp_path / "values.yaml", chart=tmp_path / "parent")

    assert rendered(enabled=False) == []
    images = {"workerImage": "localhost:5000/team/worker:1", "controller": {"image": "old.example.com/controller:1"}}
    objects = rendered(enabled=True, commonLabels={"team": "search", "app.kubernetes.io/name": "x"}, kubernetes=images)
    (text,) = [body["data"]["spec"] for body in objects if body["kind"] == "ConfigMap"]
    objects += desired_state(parse_document(text.encode(), "values"), Release("r", "default")).objects()
    pods = templates(objects).values()
    assert {pod["spec"]["containers"][0]["image"].removeprefix("mirror.example.com") for pod in pods} == {
        "/postgres:17",
        "/team/worker:1",
        "/controller:1",
        "/envoyproxy/envoy:v1.40.2",
    }
    for labels in (body["metadata"]["labels"] for body in (*objects, *pods)):
        assert labels["team"] == "search" and labels.get("app.kubernetes.io/name", "trimtab") == "trimtab"
    assert [
        body["spec"].get("type")
        for body in objects
        if body["metadata"]["name"] == "r-gateway" and body["kind"] == "Service"
    ] == ["LoadBalancer"]


def test_an_account_that_a_patch_names_gets_the_rights_that_its_pods_need(plane, tmp_path):
    spec = write_spec(tmp_path, pools={"decode": {"pod": {"patch": {"spec": {"serviceAccountName": "models"}}}}})
    bindings = [body for body in chart_objects(plane, spec) if body["kind"] == "RoleBinding"]
    assert sorted([subject["name"] for subject in body["subjects"]] for body in bindings) == [
        ["r-controller"],
        ["r-worker", "models"],
    ]


@pytest.mark.parametrize(
    ("keys", "holders"),
    [
        ({"source": "org/m"}, {"controller", "prefill", "decode"}),
        ({"source": f"org/m@{'1' * 40}"}, {"prefill", "decode"}),
        ({"source": "s3://models/m", "adapters": {"a": "org/a"}}, {"controller", "prefill", "decode"}),
        ({"source": "s3://models/m"}, set()),
        ({"source": "/models/m"}, set()),
        ({"engine": {"kind": "mock"}}, set()),
    ],
)
def test_only_the_pods_that_ask_the_hub_get_its_token(plane, tmp_path, keys, holders):
    spec = write_spec(tmp_path, {"kubernetes": {"hubTokenSecret": "hub"}}, **keys)
    assert {
        name for name, pod in templates(all_objects(plane, spec)).items() if "HF_TOKEN" in json.dumps(pod)
    } == holders


def test_the_production_example_passes_the_api_servers_validation(plane, tmp_path):
    pod = {"sidecars": [{"name": "log", "image": "busybox"}], "tolerations": [{"operator": "Exists"}]}
    specs = ["examples/kubernetes.yaml", "examples/deepseek-v3.yaml"]
    for scheduler in ("kueue", "volcano"):
        (tmp_path / scheduler).mkdir()
        top = {"kubernetes": {"gang": {"scheduler": scheduler}}}
        specs.append(
            write_spec(tmp_path / scheduler, top, engine={"kind": "mock"}, pools={"decode": {"gpus": 2, "nodes": 2}})
        )
    for volume in ("emptyDir", "claim"):
        (tmp_path / volume).mkdir()
        cache = {"cpu": "96Gi", "disk": {"size": "1Ti", "path": "/kv", "volume": volume}}
        top = {"kubernetes": {"hubTokenSecret": "hub", "modelCache": {"claim": "models"}}}
        specs.append(write_spec(tmp_path / volume, top, cache=cache, pools={"aggregated": {"pod": pod}}))
    objects = [
        body for spec in specs for body in yaml.safe_load_all(trimtab("render", spec, "--namespace=kube-public").stdout)
    ]
    assert len(objects) == 32 + 3 * 13
    for body in objects:
        kind = f"{body['kind'].lower()}s"
        path = f"{COLLECTIONS.get(kind, '/api/v1')}/namespaces/kube-public/{kind}"
        with plane.client() as api:
            answer = api.post(path, json=body, params={"dryRun": "All", "fieldValidation": "Strict"})
        assert answer.status_code == 201 and "warning" not in answer.headers, answer.text


def test_a_misspelt_value_fails_at_install(plane, tmp_path):
    run = plane.helm("install", "typo", "helm/trimtab", "-f", write_spec(tmp_path, pools={"prefill": {"maxx": 3}}))
    assert run.returncode == 1 and "maxx" in run.stderr


def test_the_monitoring_objects_are_for_this_release(programs):
    switches = [f"--set=kubernetes.monitoring.{name}=true" for name in ("podMonitor", "alerts", "dashboard")]
    command = [programs / "helm", "template", "r", "helm/trimtab", "-f", "examples/kubernetes.yaml", *switches]
    rendered = yaml.safe_load_all(subprocess.run(command, check=True, capture_output=True).stdout)
    objects = {(body["kind"], body["metadata"]["name"]): body for body in rendered}
    panels = json.loads(objects["ConfigMap", "r-dashboard"]["data"]["trimtab-r.json"])["panels"]
    assert len({panel["title"] for panel in panels}) == 6 and ("PodMonitor", "r") in objects
    assert all("instance='r'" in target["expr"] for panel in panels for target in panel["targets"])
    assert all('instance="r"' in rule["expr"] for rule in objects["PrometheusRule", "r"]["spec"]["groups"][0]["rules"])


@pytest.mark.parametrize(
    "exposure",
    [{"ingress": {"host": "a.example.com"}}, {"httpRoute": {"parentRefs": []}}, {"service": {"type": "NodePort"}}],
)
def test_facing_a_network_without_keys_must_be_asked_for(plane, tmp_path, exposure):
    spec = write_spec(tmp_path, {"gateway": exposure})
    for run in (plane.helm("template", "r", "helm/trimtab", "-f", spec), trimtab("check", spec)):
        assert run.returncode and "anonymous: true" in run.stderr
    assert all_objects(plane, write_spec(tmp_path, {"gateway": exposure | {"keysSecret": "keys"}}))


def test_one_patch_reaches_every_pod_and_a_parts_own_goes_over_it(plane, tmp_path):
    def limited_to(cpu):
        return {"patch": {"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": cpu}}}]}}}

    top = {"kubernetes": {"pod": limited_to("4")}}
    pods = templates(all_objects(plane, write_spec(tmp_path, top, pools={"decode": {"pod": limited_to("9")}})))
    limits = {name: pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] for name, pod in pods.items()}
    assert limits == dict.fromkeys(
        ("controller", "gate", "verify", "database", "gateway", "frontend", "prefill"), "4"
    ) | {"decode": "9"}


def test_the_database_has_the_defaults_that_the_reference_states(plane, tmp_path):
    (found,) = [body["spec"] for body in chart_objects(plane, write_spec(tmp_path)) if body["kind"] == "StatefulSet"]
    assert found["template"]["spec"]["containers"][0]["image"] == Database().image
    assert found["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] == Database().size
