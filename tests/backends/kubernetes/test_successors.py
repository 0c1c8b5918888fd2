"""Pods on leaving nodes, and workers whose pods are not all placed, in virtual time."""

import math

import pytest

from orchestrator.backends.kubernetes.names import ANY_RELEASE, GROUP, SURGE, disruption_budget
from orchestrator.backends.kubernetes.objects import model_objects
from orchestrator.backends.kubernetes.revisions import GPUS, Group, gather
from orchestrator.backends.kubernetes.spanning import for_each_worker, missing_places
from orchestrator.backends.kubernetes.successors import LEAVING_SINCE, Notice, Succession, with_evictions_held
from orchestrator.spec.model import Spec
from tests.support.specs import model_section

LABELS, TIMEOUT_S = {"pool": "decode"}, 900


def pod(name, node, is_ready=True, labels=LABELS, **annotations):
    conditions = {
        "Ready": (is_ready and bool(node), None),
        "PodScheduled": (bool(node), None if node else "Insufficient GPUs"),
    }
    return {
        "name": name,
        "uid": name,
        "node": node,
        "ip": node and f"10.0.0.{len(name)}",
        "labels": labels,
        "annotations": annotations,
        "conditions": conditions,
        "deadline_s": math.inf,
        "created_s": 0,
        "finished": False,
        "failure": None,
        "waits_for": None if node else "Insufficient GPUs",
    }


def after(waited_s, others, size, notice=Notice.PLANNED, free_gpus=math.inf, surge=0):
    """Of a pool with the pod `old` on a leaving node: its replicas, whether that is deleted, and the pass."""
    seen = {"annotations": {GPUS: "8", SURGE: str(surge)}, "spec": {"replicas": size + surge}, "conditions": {}}
    group = Group(seen, [pod("old", "leaving", **{LEAVING_SINCE: "0"}), *others])
    succession = Succession({"leaving": notice}, waited_s, TIMEOUT_S, free_gpus)
    body = {"metadata": {"name": "pool"}, "spec": {"replicas": size, "selector": {"matchLabels": LABELS}}}
    replicas = succession.with_successors(body, group)["spec"]["replicas"]
    return replicas, bool(succession.released), succession


def test_the_successor_starts_at_once_and_the_old_pod_leaves_when_that_is_ready():
    assert after(0, [], 1)[:2] == (2, False)
    assert after(60, [pod("new", "other", is_ready=False)], 1, surge=1)[:2] == (2, False)
    assert after(90, [pod("new", "other")], 1, surge=1)[:2] == (1, True)


@pytest.mark.parametrize(("notice", "limit_s"), [(Notice.PLANNED, TIMEOUT_S), (Notice.SPOT, 60)])
def test_without_a_successor_it_leaves_when_its_time_is_up_and_status_says_why(notice, limit_s):
    others = [pod("peer", "other"), pod("new", None, is_ready=False)]
    replicas, is_deleted, succession = after(limit_s - 1, others, 2, notice, surge=1)
    assert (replicas, is_deleted) == (3, False) and "Insufficient GPUs" in str(succession.problems)
    assert after(limit_s + 1, others, 2, notice, surge=1)[:2] == (2, True)


def test_a_cordon_alone_never_ends_a_pool_and_yet_blocks_no_drain_for_ever():
    def evictions_allowed(waited_s):
        _, is_deleted, succession = after(waited_s, [pod("new", None, is_ready=False)], 1, surge=1)
        assert not is_deleted
        budget = with_evictions_held(disruption_budget(ANY_RELEASE, "b", LABELS), succession.evictable)
        return budget["spec"]["maxUnavailable"]

    assert (evictions_allowed(TIMEOUT_S - 1), evictions_allowed(TIMEOUT_S + 1)) == (0, "100%")


def test_the_gpu_budget_holds():
    assert after(0, [pod("peer", "other")], 2, free_gpus=7)[:2] == (2, True)
    replicas, is_deleted, succession = after(0, [], 1, free_gpus=7)
    assert (replicas, is_deleted) == (1, False) and "gpuBudget" in str(succession.problems)


def spanning_pool(gang=None):
    model = model_section(pools={"decode": {"gpus": 16, "nodes": 2}})
    spec = Spec.model_validate({"models": {"m": model}, "kubernetes": {"gang": gang}})
    return model_objects(ANY_RELEASE, spec, "m").deployments["decode"]


def seen_as(bodies, nodes):
    """The pool's group, if its worker's pods were on these nodes."""
    deployments = [
        {**body["metadata"], "uid": "", "spec": body["spec"], "conditions": {}, "deadline_s": math.inf}
        for body in bodies
    ]
    labels = bodies[-1]["spec"]["template"]["metadata"]["labels"]
    pods = [pod("p" * (rank + 1), node, labels=labels) for rank, node in enumerate(nodes)]
    (revision,) = gather(deployments, pods, 0)["trimtab-m"].values()
    return revision["decode"]


def test_a_worker_that_cannot_be_placed_whole_gives_up_its_gpus_and_tries_again():
    def bodies_at(now_s, group):
        return [body for body, _ in for_each_worker(pool, group.pods, (), now_s, placement_s=600)]

    pool = spanning_pool()
    half_placed = seen_as(bodies_at(0, Group()), ["a", None])
    assert (half_placed.counts().pending, half_placed.waits_for()) == (1, "Insufficient GPUs")
    assert [bodies_at(now_s, half_placed)[1]["spec"]["replicas"] for now_s in (599, 601)] == [2, 0]
    resting = seen_as(bodies_at(601, half_placed), [])
    assert resting.counts().pending == 1 and "given up its GPUs" in resting.waits_for()
    assert [bodies_at(now_s, resting)[1]["spec"]["replicas"] for now_s in (890, 1510)] == [0, 2]
    assert bodies_at(9999, seen_as(bodies_at(0, Group()), [None, None]))[1]["spec"]["replicas"] == 2  # it holds none


def test_a_worker_is_ready_only_when_every_member_has_its_place():
    group = seen_as([body for body, _ in for_each_worker(spanning_pool(), [])], ["a", "b"])
    assert not group.ready() and [name for name, _ in missing_places(group.pods[0])] == ["p", "pp"]


def test_each_worker_is_a_gang_of_its_own():
    pool = spanning_pool({"scheduler": "kueue", "queue": "gpus"})
    pool["spec"]["replicas"] = 2
    _, *templates = (body["spec"]["template"]["metadata"] for body, _ in for_each_worker(pool, []))
    assert len({one["labels"]["kueue.x-k8s.io/pod-group-name"] for one in templates}) == 2
    assert all(one["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2" for one in templates)
    assert len({one["labels"][GROUP] for one in templates}) == 2

    _, (body, _) = for_each_worker(spanning_pool({"scheduler": "volcano"}), [])
    assert body["metadata"]["annotations"]["scheduling.volcano.sh/group-min-member"] == "2"
    assert body["spec"]["template"]["spec"]["schedulerName"] == "volcano"
