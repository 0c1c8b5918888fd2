"""What happens to a release on a cluster with rules and other tenants, a pass at a time."""

import asyncio
import json
from contextlib import closing

import pytest

from orchestrator.backends.base import OVERRIDES
from orchestrator.backends.kubernetes import revisions
from orchestrator.backends.kubernetes.api import ApiError
from orchestrator.backends.kubernetes.lease import Lease
from orchestrator.backends.kubernetes.names import REVISION
from orchestrator.pools import Role, WorkerCounts
from tests.support.cluster.stepped import READY, Stepped
from tests.support.specs import model_section
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
OURS = ("deployments", "services", "poddisruptionbudgets")
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}]}


def values(*names, top=None, **keys):
    model = model_section(**{"source": "/models/m"} | keys)
    return {"models": dict.fromkeys(names or ["m"], model), "gateway": {}} | (top or {})


def failing(waiting, last_state=None):
    status = {"name": "main", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
    return {"containerStatuses": [status | {"state": {"waiting": waiting}, "lastState": last_state or {}}]}


def image_of(pod):
    return pod["spec"]["containers"][0]["image"]


def content(release):
    bodies = (body for kind in OURS for body in release.items(kind))
    found = {
        (json.dumps(body["spec"].get("ports")), body["metadata"]["name"], "template" in body["spec"]): body
        for body in bodies
    }
    return {key: (body["metadata"]["labels"], body["spec"]) for key, body in found.items()}


@pytest.fixture
def release(plane):
    with closing(Stepped(plane)) as release:
        yield release


@pytest.fixture
def serving(release):
    release.install(values())
    release.settle()
    return release


@pytest.mark.parametrize(
    "edit",
    [
        "scale deployment/r-gateway --replicas=0",
        "scale deployment/DECODE --replicas=5",
        "set image deployment/DECODE main=other",
        "annotate deployment/DECODE --overwrite trimtab.dev/wanted=7",
        "label deployment/DECODE trimtab.dev/revision- app.kubernetes.io/instance-",
        "set selector service/r-m app=other",
        'patch service/r-m --type=json --patch=[{"op":"replace","path":"/spec/ports/0/port","value":81}]',
        'patch poddisruptionbudget/r-m-decode --patch={"spec":{"maxUnavailable":5}}',
        "delete deployment/DECODE",
    ],
)
def test_drift_is_undone_with_an_event(serving, edit):
    serving.sizes = {Role.DECODE: 2}
    (decode,) = serving.run_until(lambda: [name for name, size in serving.replicas("decode").items() if size == 2])
    serving.sizes, before = {}, content(serving)
    serving.kubectl(*edit.replace("DECODE", decode).split())
    serving.run_until(lambda: content(serving) == before and serving.events(), 10)
    (event,) = serving.events()
    assert "which is undone" in event


def test_what_others_add_is_left_alone_and_then_nothing_is_written(serving):
    serving.kubectl("rollout", "restart", "deployment/r-gateway")
    serving.kubectl("annotate", "service/r-m", "mesh=on")
    passes = []

    def is_quiet():
        passes.append(len(serving.writes()))
        return len(passes) > 10 and passes[-1] == passes[-10]

    serving.run_until(is_quiet)
    assert "restartedAt" in str(serving.get("deployments", "r-gateway")["spec"]) and not serving.events()
    assert serving.get("services", "r-m")["metadata"]["annotations"] == {"mesh": "on"}


def test_a_full_quota_holds_up_only_what_it_refuses(serving):
    serving.kubectl("create", "quota", "q", f"--hard=services={len(serving.items('services'))}")
    wait_for(lambda: serving.get("resourcequotas", "q")["status"].get("used"))
    serving.install(values("m", "new"))
    serving.sizes = {Role.DECODE: 3}
    serving.run_until(lambda: list(serving.replicas("decode").values()) == [3, 3] and serving.problems)
    assert "Service r-new cannot be written" in serving.problems and "exceeded quota" in serving.problems
    assert serving.phase == "Progressing"
    serving.kubectl("delete", "quota", "q")
    serving.settle()


def test_a_quota_on_cpu_limits_is_shown_and_can_be_met(release):
    release.kubectl("create", "quota", "q", "--hard=limits.cpu=100")
    release.install(values())
    release.run_until(lambda: "r-gateway cannot make pods" in release.problems and "limits.cpu" in release.problems)
    release.run_until(lambda: release.observed.fleet["m"].pools[Role.DECODE] == WorkerCounts(pending=1))
    pod = {"pod": {"patch": {"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": 2}}}]}}}}
    top = {"gateway": pod, "kubernetes": {"controller": pod, "frontend": pod}}
    release.install(values(top=top, pools={"prefill": pod, "decode": pod}))
    release.run_until(
        lambda: release.phase == "Serving" and all(release.items("pods", c) for c in ("controller", "gate"))
    )


def test_someone_elses_service_is_left_alone_and_the_clash_is_shown(release):
    release.kubectl("create", "service", "clusterip", "r-m", "--tcp=80")
    theirs = release.get("services", "r-m")
    release.install(values("m", "other"))
    release.run_until(lambda: "someone else's" in release.problems and len(release.items("pods", "decode")) == 2)
    release.install(values("other"))
    release.run_until(lambda: len(release.replicas("decode")) == 1)
    assert release.get("services", "r-m") == theirs


def test_a_service_that_the_cache_has_yet_to_see_is_not_taken_over(release, monkeypatch):
    release.install(values())
    services = release.backend._cache.reconciled["Service"]
    monkeypatch.setattr(services, "snapshot", dict)
    release.kubectl("create", "service", "clusterip", "r-m", "--tcp=80")
    theirs = release.get("services", "r-m")
    release.run_until(lambda: "spec" in release.get("services", "r-gateway"))
    assert release.get("services", "r-m") == theirs


def test_workloads_outlive_a_replaced_or_relabelled_spec_but_not_an_uninstall(serving):
    def identities():
        return {body["metadata"]["uid"] for kind in (*OURS, "pods", "leases") for body in serving.items(kind)}

    asyncio.run(serving.backend.state_store.write(OVERRIDES, "kept"))
    before = identities()
    for _ in range(2):
        serving.kubectl("replace", "--force", "--filename=-", stdin=json.dumps(serving.get("configmaps", "r-spec")))
        uid = serving.get("configmaps", "r-spec")["metadata"]["uid"]
        owned = [("services", "r-m"), ("configmaps", "r-state"), ("leases", "r-leader")]
        serving.run_until(lambda: all(uid in str(serving.get(*one)["metadata"]["ownerReferences"]) for one in owned))  # noqa: B023
    serving.kubectl(
        "label", "configmap/r-spec", "deployment/r-controller", "--overwrite", "app.kubernetes.io/instance=argo"
    )
    serving.sizes = {Role.DECODE: 2}
    serving.run_until(lambda: len(serving.items("pods", "decode")) == 2)
    assert identities() > before and not serving.problems
    assert asyncio.run(serving.backend.state_store.read(OVERRIDES)) == "kept"
    serving.helm("uninstall", "r")
    wait_for(lambda: not identities() and not serving.items("configmaps"))


def test_a_revision_that_cannot_start_spares_the_minimums_and_is_given_up(release):
    def sizes_of(revision):
        return sorted(
            size for name, size in release.replicas().items() if name.endswith(revision) and "frontend" not in name
        )

    def is_given_up():
        assert min(sizes_of(old)) >= 2
        return release.phase == "Failed"

    pools, top = {role: {"min": 2, "initial": 3} for role in ("prefill", "decode")}, {"gpuBudget": 6}
    release.install(values(top=top, pools=pools))
    release.settle()
    old = release.items("deployments", "decode")[0]["metadata"]["labels"][REVISION]
    unauthorized = failing({"reason": "ErrImagePull", "message": "401 Unauthorized"})
    release.status_of = lambda pod: unauthorized if image_of(pod) == "bad" else READY
    release.install(values(top=top | {"kubernetes": {"upgradeTimeout": "5s"}}, pools=pools, engine={"image": "bad"}))
    release.run_until(lambda: sizes_of(old) == [2, 2] and "401" in release.problems)
    release.run_until(is_given_up)
    release.replace_controller()
    release.run_until(lambda: sizes_of(old) == [3, 3] and "bad" not in map(image_of, release.items("pods")))
    assert "is given up" in release.problems and "401 Unauthorized" in release.problems

    release.sizes = {Role.DECODE: 2}
    release.run_until(lambda: sizes_of(old) == [2, 3] and release.phase == "Failed")
    release.kubectl("set", "image", f"deployment/r-m-decode-{old}", "main=other")
    release.run_until(lambda: release.events() and "other" not in map(image_of, release.items("pods")))

    release.status_of = lambda pod: READY
    release.kubectl("delete", "deployments", f"--selector={REVISION},{REVISION}!={old}")  # the docs' way to try again
    release.run_until(lambda: release.phase == "Serving" and not sizes_of(old), 60)


def test_every_problem_is_shown_in_kubernetes_words(serving):
    killed = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "message": "loading\nweights"}}
    crashing = failing({"reason": "CrashLoopBackOff", "message": "back-off 10s"}, killed)
    serving.status_of = lambda pod: crashing if image_of(pod) == "new" else UNSCHEDULABLE
    serving.sizes = {Role.PREFILL: 4}
    serving.run_until(lambda: serving.observed.fleet["m"].pools[Role.PREFILL] == WorkerCounts(ready=1, pending=3))
    assert serving.problems.count("is pending: Insufficient nvidia.com/gpu") == 1
    serving.install(values(engine={"image": "new"}))
    serving.run_until(lambda: serving.problems.count("OOMKilled, exit code 137: loading weights") == 2)
    assert "Insufficient nvidia.com/gpu" in serving.problems
    serving.run_until(lambda: "OOMKilled" in serving.get("configmaps", "r-state")["data"]["problems"])


def test_the_pods_of_a_lost_node_are_written_off_after_their_grace_period(serving, monkeypatch):
    monkeypatch.setattr(revisions, "_KUBELET_DELAY_S", 0)
    for component in ("decode", "frontend"):
        name = serving.items("pods", component)[0]["metadata"]["name"]
        path = f"/api/v1/namespaces/{serving.namespace}/pods/{name}"
        serving.admin.post(f"{path}/binding", json={"metadata": {"name": name}, "target": {"name": "lost"}})
        serving.admin.delete(path, params={"gracePeriodSeconds": 2}).raise_for_status()
    (old,) = serving.replicas("decode")
    serving.install(values(top={"gpuBudget": 4}, engine={"image": "new"}))
    serving.run_until(lambda: old not in serving.replicas() and serving.phase == "Serving")
    assert serving.problems.count("is lost") == 2


def test_a_leader_that_stalled_cannot_overwrite_its_successors_state(serving):
    serving.kubectl("patch", "lease/r-leader", "--type=merge", '--patch={"spec":{"holderIdentity":null}}')
    with closing(serving.new_backend("next")) as successor:
        successor.lease.contend()
        asyncio.run(successor.look())
        asyncio.run(successor.state_store.write(OVERRIDES, "new"))
    assert serving.backend.lease.is_held  # as far as it knows
    with pytest.raises(ApiError, match="has been modified"):
        asyncio.run(serving.backend.state_store.write(OVERRIDES, "old"))
    assert serving.get("configmaps", "r-state")["data"]["controller"] == "new"


def test_a_lease_passes_on_only_after_its_holder_has_stopped_trusting_it(release):
    release.install(values())
    now_s, blank = 0, {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "l"}}
    first, second = (Lease(release.api(), lambda: blank, name, lambda: now_s) for name in ("a", "b"))
    first.contend()
    held = []
    for _ in range(17):
        second.contend()
        held.append((first.is_held, second.is_held))
        now_s += 1
    assert held == [(True, False)] * 10 + [(False, False)] * 5 + [(False, True)] * 2


def test_with_role_change_both_pools_are_one_deployment_whose_pods_move_within_their_revision(release):
    def roles():
        labels = (pod["metadata"] for role in ("prefill", "decode") for pod in release.items("pods", role))
        return {one["name"]: one["labels"]["app.kubernetes.io/component"] for one in labels}

    def resize(prefill, decode):
        release.sizes = {"prefill": prefill, "decode": decode}
        release.run_until(lambda: sorted(roles().values()) == ["decode"] * decode + ["prefill"] * prefill)
        release.settle()
        return roles()

    release.install(values("m", roleChange=True))
    release.settle()
    first = resize(3, 1)
    assert list(release.replicas("worker").values()) == [4]
    assert resize(1, 3).keys() == first.keys()
    assert resize(4, 1).keys() > first.keys()
    written = len(release.writes())
    release.step()
    assert len(release.writes()) == written

    kept = resize(2, 2)
    release.replace_controller()
    release.sizes = {}
    release.settle()
    assert roles() == kept

    release.install(values("m", roleChange=True, source="/models/other"))
    release.run_until(lambda: not roles().keys() & kept.keys(), 90)
    assert not resize(2, 2).keys() & kept.keys()


def test_a_worker_that_spans_nodes_is_upgraded_and_replaced_whole_within_the_budget(release):
    def workers():
        groups = {}
        for pod in release.items("pods", "decode"):
            groups.setdefault(pod["metadata"]["labels"]["trimtab.dev/group"], set()).add(pod["metadata"]["name"])
        return groups

    def replaced_by(**keys):
        before = set().union(*workers().values())
        release.install(values(top={"gpuBudget": 50}, **keys))

        def is_done():
            assert 8 * sum(release.replicas("decode").values()) <= 48
            return not before & set().union(*workers().values()) and release.phase == "Serving"

        release.run_until(is_done, 120)
        release.run_until(lambda: [len(pods) for pods in workers().values()] == [2, 2])

    decode = {"gpus": 16, "nodes": 2, "min": 2}
    release.install(values(pools={"decode": decode}))
    release.settle()
    replaced_by(pools={"decode": decode | {"pod": {"annotations": {"a": "b"}}}})
    replaced_by(pools={"decode": decode}, source="/models/other")
