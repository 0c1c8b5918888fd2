import json
import subprocess

import pytest
import yaml

from tests.support.cluster.release import COLLECTIONS, Release
from tests.support.deployment import trimtab
from tests.support.specs import model_section, write_spec

pytestmark = pytest.mark.cluster


def test_the_production_example_passes_the_api_servers_validation(node, tmp_path):
    pod = {"sidecars": [{"name": "log", "image": "busybox"}], "tolerations": [{"operator": "Exists"}]}
    specs = ["examples/kubernetes.yaml"]
    for volume in ("emptyDir", "claim"):
        (tmp_path / volume).mkdir()
        cache = {"cpu": "96Gi", "disk": {"size": "1Ti", "path": "/kv", "volume": volume}}
        top = {"kubernetes": {"hubTokenSecret": "hub", "modelCache": {"claim": "models"}}}
        specs.append(write_spec(tmp_path / volume, top, cache=cache, pools={"aggregated": {"pod": pod}}))
    objects = [body for spec in specs for body in yaml.safe_load_all(trimtab("render", spec).stdout)]
    assert len(objects) == 20
    for body in objects:
        kind = f"{body['kind'].lower()}s"
        path = f"{COLLECTIONS.get(kind, '/api/v1')}/namespaces/default/{kind}"
        answer = node.api.post(path, json=body, params={"dryRun": "All", "fieldValidation": "Strict"})
        assert answer.status_code == 201 and "warning" not in answer.headers, answer.text


def test_a_misspelt_value_fails_at_install(node):
    run = Release(node, "typo").apply({"models": {"m": model_section(pools={"prefill": {"maxx": 3}})}})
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
