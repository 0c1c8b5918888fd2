"""Patches and Pod Security, against kubectl's merge and the API server's admission."""

import json
import re

import pytest

from tests.support.cluster.chart import all_objects, templates
from tests.support.deployment import trimtab
from tests.support.specs import write_spec
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
PATCHES = [
    {"metadata": {"labels": {"env": "prod"}}, "spec": {"nodeSelector": {"env": "prod"}}},
    {"spec": {"securityContext": {"runAsUser": 1_000_680_000}}},
    {"metadata": {"labels": {"team": "search"}}, "spec": {"serviceAccountName": "models", "schedulerName": "kai"}},
    {"spec": {"securityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": 0}}},
    {"spec": {"securityContext": {"$patch": "replace", "runAsNonRoot": True}, "tolerations": [{"operator": "Exists"}]}},
    {
        "spec": {
            "containers": [
                {"name": "main", "resources": {"limits": {"cpu": "2"}}, "envFrom": [{"secretRef": {"name": "s3"}}]}
            ]
        }
    },
    {
        "spec": {
            "containers": [
                {"name": "main", "env": [{"name": "POD_UID", "$patch": "delete"}, {"name": "NEW", "value": "1"}]}
            ]
        }
    },
    {"spec": {"containers": [{"name": "main", "env": [{"name": "POD_NAME", "value": "x", "valueFrom": None}]}]}},
    {
        "spec": {
            "containers": [{"name": "main", "ports": [{"containerPort": 9090, "hostIP": "::"}, {"containerPort": 1}]}]
        }
    },
    {
        "spec": {
            "topologySpreadConstraints": [
                {"topologyKey": "kubernetes.io/hostname", "maxSkew": 2},
                {"topologyKey": "zone"},
            ]
        }
    },
    {"spec": {"topologySpreadConstraints": [{"$patch": "replace"}, {"topologyKey": "zone", "maxSkew": 3}]}},
    {"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "h100"}], "enableServiceLinks": True}},
]


def in_any_order(value):
    if isinstance(value, dict):
        return {key: in_any_order(inner) for key, inner in value.items() if inner}
    return (
        sorted(map(in_any_order, value), key=lambda inner: json.dumps(inner, sort_keys=True))
        if isinstance(value, list)
        else value
    )


def patched(folder, patch, roles=()):
    pod = {"pod": {"patch": patch}}
    settings = {"gateway": pod, "kubernetes": {"controller": pod, "frontend": pod}}
    return write_spec(folder, settings, pools=dict.fromkeys(roles, pod))


def admission(plane, template, namespace="default"):
    pod = {"metadata": {"generateName": "p"}, "spec": template["spec"] | {"serviceAccountName": "default"}}
    with plane.client() as api:
        wait_for(lambda: api.get(f"/api/v1/namespaces/{namespace}/serviceaccounts/default").is_success)
        return api.post(f"/api/v1/namespaces/{namespace}/pods", json=pod, params={"dryRun": "All"})


@pytest.mark.parametrize("patch", PATCHES)
def test_the_chart_and_the_controller_merge_a_patch_as_kubectl_does(plane, tmp_path, patch):
    plain = templates(all_objects(plane, patched(tmp_path, {})))
    ours = templates(all_objects(plane, patched(tmp_path, patch)))
    for component in ("controller", "frontend"):
        body = json.dumps(
            {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "t"}, "template": plain[component]}
        )
        arguments = ("--local", "--filename=-", "--output=json", "--patch", json.dumps({"template": patch}))
        theirs = json.loads(plane.kubectl("patch", *arguments, stdin=body))["template"]
        assert (
            in_any_order(ours[component]["spec"])
            == in_any_order(theirs["spec"])
            != in_any_order(plain[component]["spec"])
        )
        assert ours[component]["metadata"]["labels"].get("team") == theirs["metadata"]["labels"].get("team")


def test_a_patch_of_what_only_the_controllers_have_leaves_the_charts_other_pods_valid(plane, tmp_path):
    spread = {"topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
    main = {"name": "main", "livenessProbe": {"failureThreshold": 9}, "resources": {"limits": {"cpu": 1}}}
    patch = {"spec": {"topologySpreadConstraints": [spread], "containers": [{"name": "log", "image": "x"}, main]}}
    pods = templates(all_objects(plane, patched(tmp_path, patch)))
    for name, containers in (("controller", 2), ("gate", 1), ("verify", 1)):
        assert (answer := admission(plane, pods[name])).status_code == 201, answer.text
        assert len(pods[name]["spec"]["containers"]) == containers
        assert pods[name]["spec"]["containers"][0]["resources"]["limits"]["cpu"] == 1


def test_every_pod_passes_restricted_with_the_containers_that_a_patch_adds(plane, tmp_path):
    added = {"spec": {"initContainers": [{"name": "warm", "image": "busybox"}]}}
    pods = templates(all_objects(plane, patched(tmp_path, added, ("prefill", "decode"))))
    assert pods.keys() == {"controller", "gate", "verify", "database", "gateway", "frontend", "prefill", "decode"}
    pods["database"]["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "of-its-set"}}]
    for template in pods.values():
        assert (answer := admission(plane, template)).status_code == 201, answer.text


@pytest.mark.parametrize(
    ("pod", "level"),
    [
        ({"resources": {"rdma/ib": 1}}, "restricted"),
        ({"sidecars": [{"name": "log", "image": "busybox"}]}, "restricted"),
        ({"patch": {"spec": {"securityContext": {"runAsNonRoot": False, "runAsUser": 0}}}}, "baseline"),
        ({"volumes": [{"name": "n", "nfs": {"server": "s", "path": "/"}}]}, "baseline"),
        ({"lockMemory": True}, "privileged"),
        ({"volumes": [{"name": "h", "hostPath": {"path": "/models"}}]}, "privileged"),
        ({"sidecars": [{"name": "fuse", "image": "f", "securityContext": {"privileged": True}}]}, "privileged"),
        ({"patch": {"spec": {"hostIPC": True}}}, "privileged"),
    ],
)
def test_check_names_the_level_that_admission_asks_for(plane, tmp_path, pod, level):
    spec = write_spec(tmp_path, pools={"aggregated": {"pod": pod}})
    template = templates(all_objects(plane, spec))["aggregated"]

    def admits(enforced):
        labels = {"pod-security.kubernetes.io/enforce": enforced}
        with plane.client() as api:
            api.post("/api/v1/namespaces", json={"metadata": {"name": enforced, "labels": labels}})
        return admission(plane, template, enforced).status_code == 201

    assert next(filter(admits, ("restricted", "baseline", "privileged"))) == level
    assert re.findall(r"needs Pod Security `(\w+)`", trimtab("check", spec).stdout) == [level] * (level != "restricted")
