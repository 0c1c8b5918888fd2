"""Who can reach which port, by the rules of NetworkPolicy. The test cluster has no network plug-in to enforce them."""

import pytest

from orchestrator.backends.kubernetes.names import COMPONENT
from tests.support.cluster.chart import all_objects, chart_objects, templates
from tests.support.specs import write_spec

pytestmark = pytest.mark.cluster
STRANGER, PROMETHEUS = "stranger", "prometheus"


def selects(selector, labels):
    has_one = (labels.get(one["key"]) in one["values"] for one in selector.get("matchExpressions", ()))
    return selector["matchLabels"].items() <= labels.items() and all(has_one)


def who_reaches(objects, target, port):
    pods = {pod["metadata"]["labels"][COMPONENT]: pod for pod in templates(objects).values()}
    names = {one["name"]: one["containerPort"] for one in pods[target]["spec"]["containers"][0].get("ports", ())}
    policies = [body["spec"] for body in objects if body["kind"] == "NetworkPolicy"]
    rules = [
        rule
        for one in policies
        if selects(one["podSelector"], pods[target]["metadata"]["labels"])
        for rule in one["ingress"]
    ]
    found = set()

    def covers(entry):
        first = names.get(entry.get("port"), entry.get("port"))
        return isinstance(first, int) and first <= port <= entry.get("endPort", first)

    for rule in (rule for rule in rules if any(map(covers, rule["ports"]))):
        for peer in rule.get("from", [{}]):
            if "podSelector" in peer:
                found |= {name for name, pod in pods.items() if selects(peer["podSelector"], pod["metadata"]["labels"])}
            else:
                found.add(PROMETHEUS if peer else STRANGER)
    return found


def test_each_port_is_open_only_to_those_who_need_it(plane, tmp_path):
    objects, dynamo = all_objects(plane, write_spec(tmp_path)), {"controller", "frontend", "prefill", "decode"}
    expected = {
        ("gateway", 8000): {STRANGER},
        ("gateway", 9090): {PROMETHEUS},
        ("gateway", 9901): set(),
        ("frontend", 8000): {"gateway", "controller"},
        ("frontend", 9090): {PROMETHEUS, *dynamo},
        ("decode", 9090): {PROMETHEUS, *dynamo},
        ("prefill", 9097): dynamo,
        ("database", 5432): {"controller"},
        ("controller", 9000): set(),
        ("controller", 9001): {"gateway"},
        ("controller", 9002): {"gateway", "frontend"},
        ("controller", 9003): {"verify"},
        ("controller", 9090): {PROMETHEUS, "gate"},
    }
    assert {place: who_reaches(objects, *place) for place in expected} == expected
    policies = [body for body in objects if body["kind"] == "NetworkPolicy"]
    with plane.client() as api:
        for body in policies:
            path = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies"
            api.post(path, json=body, params={"dryRun": "All", "fieldValidation": "Strict"}).raise_for_status()


def test_only_the_workers_that_prefill_reach_the_shared_cache(plane, tmp_path):
    objects = all_objects(plane, write_spec(tmp_path, cache={"cpu": "96Gi", "shared": {"size": "4Gi"}}))
    assert who_reaches(objects, "shared-cache", 6379) == {"prefill"}


def test_a_control_api_with_its_own_certificate_is_open_and_the_chart_renders_the_same_twice(plane, tmp_path):
    spec = write_spec(tmp_path, {"kubernetes": {"controller": {"tlsSecret": "tls", "tokenSecret": "token"}}})
    assert who_reaches(all_objects(plane, spec), "controller", 9000) == {STRANGER}
    assert chart_objects(plane, spec) == chart_objects(plane, spec)
