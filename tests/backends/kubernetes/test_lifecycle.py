"""Events in a release's life. The tests share one release, and each pins the sizes that it starts from."""

import copy
import json
import re
import signal
from pathlib import Path

import httpx
import pytest

from orchestrator.backends.kubernetes.revisions import SETTINGS
from tests.support.cluster.release import Release
from tests.support.load import errors, load
from tests.support.specs import linear_profile, model_section
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
ROLES = ("prefill", "decode")


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    """The last good ones. An upgrade changes them in place, since going back would take another."""
    simulated = {"profile": linear_profile(tmp_path_factory.mktemp("profile"), 0.25, 25, 0.004), "kvBlocks": 400}
    model = model_section(
        engine={"kind": "mock", "blockSize": 64},
        targets={"ttft": "3s", "itl": "60ms"},
        pools={"prefill": {"max": 3}, "decode": {"max": 3}},
        simulated=simulated,
    )
    return {"models": {"m": model}}


@pytest.fixture(scope="module")
def installed(node, values):
    release = Release(node, "one")
    release.install(values)
    return release


@pytest.fixture
def release(installed, values):
    installed.wait_until_answered()
    yield installed
    installed.node.has_room = lambda pod: True
    if values.pop("gpuBudget", None) or installed.status()["problems"]:
        installed.install(values)
        installed.wait_for(lambda: not installed.status()["problems"] and "gpu_budget" not in installed.status())


def pin(release, size):
    release.wait_for(lambda: release.command("pin", f"prefill={size}", f"decode={size}").returncode == 0)
    release.wait_for(
        lambda: all(ready(release, role) == len(release.items("pods", component=role)) == size for role in ROLES), 180
    )


def ready(release, component):
    return sum(found["status"].get("readyReplicas", 0) for found in release.items("deployments", component=component))


def pool(release, role):
    return release.status()["models"]["m"]["pools"][role]


def test_it_installs_and_streams_an_answer_through_both_pools(release):
    record = release.record_of(release.wait_until_answered())
    assert record["prefill_worker"].startswith("one-m-prefill") and record["decode_worker"].startswith("one-m-decode")


def test_helm_test_verifies_it(release):
    run = release.plane.helm("test", "one", "--timeout=90s")
    assert run.returncode == 0, run.stderr
    log = (release.node.folder / "one-verify/log").read_text()
    assert "pass        m: KV routing" in log and "pass        m: gateway: answered through 2 of 2" in log


def test_both_pools_grow_under_load_and_shrink_when_idle(release):
    pin(release, 1)
    assert release.command("unpin").returncode == 0
    with load(release.url(), 4, 1500, 60) as outcomes:
        release.wait_for(lambda: all(ready(release, role) >= 2 for role in ROLES), 180)
    assert not errors(outcomes)
    assert all(re.search(rf"{role} 1 → \d \((load|missed target)", release.events()) for role in ROLES)
    release.wait_for(lambda: all(len(release.items("pods", component=role)) == 1 for role in ROLES), 400)


def test_every_monitored_name_exists(release):
    def missing():
        scraped = "".join(httpx.get(f"http://{address}:9090/metrics").text for address in addresses)
        return {name for name in names if not re.search(rf"^{name}[ {{]", scraped, re.M)}

    monitoring = "".join(path.read_text() for path in Path("helm/trimtab/files").iterdir())
    names = set(re.findall(r"\b(?:trimtab|dynamo)_\w+", monitoring))
    names.add("envoy_http_downstream_rq_total")
    pods = (pod for part in ("controller", "frontend", "gateway") for pod in release.items("pods", component=part))
    addresses = [pod["status"]["podIP"] for pod in pods]
    assert all(
        httpx.get(f"http://{at}:9090/{path}").is_error for at in addresses for path in ("v1/models", "config_dump")
    )
    assert len(names) > 10
    with load(release.url(), 4):
        wait_for(lambda: not missing(), 60, missing, pause_s=1)


def test_nothing_is_written_while_nothing_changes(release):
    def writes():
        return [path.partition("?")[0] for path in release.plane.writes_by("one-controller")[before:]]

    pin(release, 1)
    release.wait_until_serving()
    before = len(release.plane.writes_by("one-controller"))
    release.wait_for(lambda: sum("/leases/" in path for path in writes()) >= 8)
    # The autoscaler's state changes with time alone, and each of its documents is saved once a minute.
    others = [path for path in writes() if "/leases/" not in path]
    assert all("/configmaps/one-memory-" in path for path in others) and len(others) == len(set(others))


def test_the_control_commands_work_and_need_the_token(release):
    pin(release, 1)
    assert "token is wrong" in release.command("status", token="guess").stderr
    assert "outside the spec's bounds" in release.command("pin", "decode=9").stderr
    assert "paused" in release.command("pause").stdout
    assert "automatic" in release.command("resume").stdout
    assert "pinned ratio" in release.command("pin", "--ratio", "1:1").stdout
    assert release.command("unpin").returncode == 0 and "pin" not in pool(release, "decode")


def test_a_frozen_worker_is_killed_long_before_its_drain_timeout_and_serves_again(release):
    def decoder():
        return release.record_of(release.wait_until_answered())["decode_worker"]

    def both_decoders():
        seen = set()
        return release.wait_for(lambda: seen.add(decoder()) or (len(seen) == 2 and seen))

    pin(release, 2)
    before = both_decoders()
    pod = release.node.pods[release.items("pods", component="decode")[0]["metadata"]["name"]]
    frozen = pod.process
    pod.send(signal.SIGSTOP)
    release.wait_for(lambda: pod.process is not frozen)
    release.wait_for(lambda: ready(release, "decode") == 2)
    assert frozen.returncode == -signal.SIGKILL and both_decoders() == before


def test_a_frontend_that_hangs_as_it_starts_is_replaced_long_before_its_startup_timeout(release):
    def new_process():
        pods = (pod for name, pod in release.node.pods.copy().items() if "-frontend-" in name and name not in before)
        return next((pod for pod in pods if pod.process), None)

    pin(release, 1)
    release.wait_for(lambda: ready(release, "frontend") == 2)
    before = set(release.node.pods)
    leaving = release.items("pods", component="frontend")[0]["metadata"]["name"]
    release.api.delete(f"/api/v1/namespaces/default/pods/{leaving}").raise_for_status()
    hung = wait_for(new_process, pause_s=0.02)
    hung.send(signal.SIGSTOP)
    release.wait_for(lambda: f"{hung.pod['metadata']['name']} has not found the ready workers" in release.events(), 120)
    release.wait_for(lambda: ready(release, "frontend") == 2)
    hung.send(signal.SIGKILL)
    release.wait_until_gone({leaving, hung.pod["metadata"]["name"]})


@pytest.mark.parametrize(("budget", "block_size"), [(8, 32), (4, 128)], ids=["with room", "without room"])
def test_an_upgrade_under_load_keeps_the_sizes_and_the_budget_and_fails_no_request(release, values, budget, block_size):
    pin(release, 2)
    (old,) = release.items("deployments", component="decode")
    values["gpuBudget"], values["models"]["m"]["engine"]["blockSize"] = budget, block_size

    def is_done():
        components = [pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in release.items("pods")]
        assert sum(component in ROLES for component in components) <= budget
        names = [found["metadata"]["name"] for found in release.items("deployments", component="decode")]
        return old["metadata"]["name"] not in names and [ready(release, role) for role in ROLES] == [2, 2]

    moved = release.streams_moved()
    with load(release.url(), 1.5, 300, 100) as outcomes:
        release.install(values)
        release.wait_for(is_done, 400)
    assert not errors(outcomes) and release.streams_moved() == moved


def test_timeouts_restart_nothing_and_one_pools_annotation_replaces_its_pods_alone_within_the_budget(release, values):
    def pods(*components):
        return {pod["metadata"]["name"]: pod for part in components for pod in release.items("pods", component=part)}

    def is_done():
        assert len(pods(*ROLES)) <= 5
        return ["new" in pod["metadata"]["annotations"] for pod in pods("decode").values()] == [True, True]

    pin(release, 2)
    others, model = ("prefill", "frontend", "gateway"), values["models"]["m"]
    before, kept = pods("decode").keys(), pods(*others).keys()
    model["engine"]["drainTimeout"], values["kubernetes"] = "7m", {"startupTimeout": "1h"}
    release.install(values, "--wait", "--timeout=60s")
    release.wait_for(lambda: all("420" in pod["metadata"]["annotations"][SETTINGS] for pod in pods(*ROLES).values()))
    assert pods("decode").keys() == before
    model["pools"]["decode"]["pod"], values["gpuBudget"] = {"annotations": {"new": "yes"}}, 5
    with load(release.url(), 2) as outcomes:
        release.install(values)
        release.wait_for(is_done, 180)
    assert not errors(outcomes) and pods(*others).keys() == kept
    assert {pod["spec"]["terminationGracePeriodSeconds"] for pod in pods("decode").values()} == {452}
    assert len(release.items("replicasets", component="decode")) == 1


def test_a_spec_that_is_invalid_in_a_deeper_way_changes_nothing_and_says_why(release, values):
    pin(release, 2)
    before, broken = release.items("deployments", component="decode"), copy.deepcopy(values)
    broken["models"]["m"]["pools"]["decode"]["pod"] = {"tolerations": [{"operator": "Sometimes"}]}
    release.install(broken)
    release.wait_for(lambda: "Sometimes" in release.events())
    broken["models"]["m"]["pools"]["decode"] = {"min": 3, "max": 2}
    release.install(broken)
    release.wait_for(lambda: "min (3) is above max (2)" in release.events())
    assert release.items("deployments", component="decode") == before


def test_helm_waits_for_the_controllers_verdict_on_the_spec(release, values):
    broken = copy.deepcopy(values)
    broken["models"]["m"]["pools"]["decode"] = {"min": 9, "max": 4}
    run = release.apply(broken, "--wait", "--timeout=15s")
    assert run.returncode == 1 and "one-gate" in run.stderr
    check = release.command("status", "--check")
    assert check.returncode == 1 and "min (9) is above max (4)" in check.stdout
    release.install(values, "--wait", "--timeout=90s")
    release.wait_until_serving()
    assert release.command("status", "--check").returncode == 0


def test_helm_fails_for_an_image_that_cannot_be_pulled_and_rolls_back(release, values):
    wrong = values | {"kubernetes": values.get("kubernetes", {}) | {"workerImage": "absent:1"}}
    with load(release.url(), 2) as outcomes:
        run = release.apply(wrong, "--wait", "--rollback-on-failure", "--timeout=25s")
        assert run.returncode == 1 and "one-gate" in run.stderr
        release.wait_until_serving()
    assert not errors(outcomes)


def test_a_controller_that_may_not_hold_the_lease_says_so_and_is_unready(release, values):
    def readiness():
        pods = release.items("pods", component="controller")
        return [httpx.get(f"http://{pod['status']['podIP']}:9090/ready").text for pod in pods]

    role = json.loads(release.plane.kubectl("get", "role", "one-controller", "--output=json"))
    rules = [rule for rule in role["rules"] if rule["resources"] != ["leases"]]
    patch = ("patch", "role", "one-controller", "--field-manager=helm", "--patch")
    release.plane.kubectl(*patch, json.dumps({"rules": rules}))
    try:
        release.wait_for(lambda: all('cannot get resource "leases"' in cause for cause in readiness()))
        release.wait_for(lambda: "No controller can lead" in release.events())
    finally:
        release.plane.kubectl(*patch, json.dumps({"rules": role["rules"]}))
    release.wait_for(lambda: not any(readiness()) and not release.status()["problems"])


def test_serving_and_pins_outlive_all_controllers_even_with_a_refused_spec(release, values):
    pin(release, 2)
    first, broken = release.leader(), copy.deepcopy(values)
    broken["models"]["m"]["pools"]["decode"] = {"min": 4, "max": 2}
    release.install(broken)
    release.wait_for(lambda: release.status()["problems"])
    with load(release.url(), 2) as outcomes:
        for pod in release.items("pods", component="controller"):
            release.api.delete(f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}")
            release.node.pods[pod["metadata"]["name"]].send(signal.SIGKILL)
        release.wait_for(lambda: release.leader() not in (first, None))
        assert "above max" in release.status()["problems"][0]
        assert (pool(release, "decode")["reason"], release.replicas("decode")) == ("pinned", [2])
        release.install(values)
        release.wait_for(lambda: not release.status()["problems"])
    assert not errors(outcomes)


def test_serving_and_control_outlive_a_restart_of_the_api_server(release):
    pin(release, 2)
    with load(release.url(), 2) as outcomes:
        release.plane.kill("kube-apiserver")
        answered = len(outcomes)
        release.wait_for(lambda: len(outcomes) > answered + 24)  # longer than a leader trusts its Lease
        release.plane.start_api_server()
        pin(release, 1)
    assert not errors(outcomes)


def test_a_pending_pod_is_reported_and_does_not_stop_the_other_pool(release):
    pin(release, 1)
    release.node.has_room = lambda pod: "one-prefill" not in pod["metadata"]["name"].replace("-m-", "-")
    release.command("pin", "prefill=2", "decode=2")
    release.wait_for(lambda: ready(release, "decode") == 2 and "Insufficient nvidia.com/gpu" in release.events())
    assert pool(release, "prefill")["pending"] == 1
    release.command("pin", "prefill=1", "decode=1")
    (staying,) = release.wait_for(lambda: len(pods := release.items("pods", component="prefill")) == 1 and pods)
    assert staying["status"]["phase"] == "Running"


def test_two_releases_share_a_namespace_and_uninstall_leaves_no_workload(release, values):
    other = Release(release.node, "two")
    settings = {"controller": {"replicas": 1}, "frontend": {"replicas": 1}}
    other.install(values | {"kubernetes": settings}, "--wait")
    assert [ready(other, component) for component in (*ROLES, "frontend")] == [1, 1, 1]
    assert other.record_of(other.wait_until_answered())["decode_worker"].startswith("two-")
    assert release.plane.helm("uninstall", "two").returncode == 0
    kinds = ("pods", "deployments", "services", "configmaps", "poddisruptionbudgets", "leases", "secrets")
    release.wait_for(lambda: not any(map(other.items, kinds)), 180)
    assert release.wait_until_answered().text
