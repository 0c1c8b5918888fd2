"""Replaces the pods of a node that is leaving, before they go.

Their Deployment gets a replica more for each, and each is deleted when a successor is ready or its time is up. The
disruption budgets allow no eviction meanwhile, so `kubectl drain` waits for that.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from orchestrator.backends.kubernetes.api import Api, ApiError, Informer
from orchestrator.backends.kubernetes.names import SURGE, with_metadata
from orchestrator.backends.kubernetes.revisions import GPUS, Group, condition
from orchestrator.spec.kubernetes import Native

LEAVING_SINCE = "trimtab.dev/leaving-since"
_SPOT_TAINTS = ("aws-node-termination-handler/spot-itn", "cloud.google.com/impending-node-termination")
_PLANNED_TAINTS = (
    *("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"),
    *(f"aws-node-termination-handler/{it}" for it in ("scheduled-maintenance", "asg-lifecycle-termination")),
    "aws-node-termination-handler/rebalance-recommendation",
)
_SPOT_WAIT_S = 60  # of the two minutes that AWS gives, the rest is for the drain


class Notice(Enum):
    PLANNED = auto()
    SPOT = auto()


class Nodes:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._informer: Informer | None = None
        self._notices: dict[str, Notice] = {}

    def follow(self, is_wanted: bool) -> None:
        if is_wanted and not self._informer:
            self._informer = Informer(self._api, "Node", {}, _node)
        elif self._informer and not is_wanted:
            self._informer.close()
            self._informer = None

    @property
    def problem(self) -> str | None:
        if not (self._informer and self._informer.problem and self._informer.failed_s > -math.inf):
            return None
        advice = "Give the controller the chart's ClusterRole, or set kubernetes.watchNodes: false"
        return f"Pods are not replaced before their nodes leave: {self._informer.problem}. {advice}"

    @property
    def are_watched(self) -> bool:
        return bool(self._informer and not self.problem)

    def notices(self) -> dict[str, Notice]:
        """By the names of the nodes that are leaving, as they were last seen."""
        with suppress(ApiError):
            nodes = self._informer.snapshot() if self._informer else {}
            self._notices = {name: node["notice"] for name, node in nodes.items() if node["notice"]}
        return self._notices


def _node(full: Native) -> Native:
    spec, metadata = full.get("spec", {}), full["metadata"]
    taints = {taint["key"] for taint in spec.get("taints") or ()}
    is_planned = spec.get("unschedulable") or taints.intersection(_PLANNED_TAINTS)
    notice = Notice.SPOT if taints.intersection(_SPOT_TAINTS) else Notice.PLANNED if is_planned else None
    return {"name": metadata["name"], "version": int(metadata["resourceVersion"]), "notice": notice}


@dataclass
class Succession:
    """One pass over all Deployments, which share the free GPUs. No I/O."""

    notices: dict[str, Notice]
    now_s: float
    timeout_s: float
    free_gpus: float
    released: list[Native] = field(default_factory=list)  # the pods to delete now
    marks: dict[str, str | None] = field(default_factory=dict)  # by pod, a new value of LEAVING_SINCE
    evictable: list[dict[str, str]] = field(default_factory=list)  # the labels of pods whose time is up
    problems: dict[str, str] = field(default_factory=dict)

    def leaving(self, group: Group) -> list[Native]:
        return [pod for pod in group.staying() if self._notices_of(pod)]

    def with_successors(self, body: Native, group: Group) -> Native:
        size, leaving = body["spec"]["replicas"], self.leaving(group)
        self._mark(group, leaving)
        settled = [pod for pod in group.ready() if pod not in leaving]
        overdue = [pod for pod in leaving if self._is_overdue(pod)]
        # A cordon alone must never end the serving, so the last ones stay until someone evicts them.
        serving = [pod for pod in leaving if condition(pod, "Ready") and not (settled and pod in overdue)]
        if overdue and not settled:
            self.evictable.append(body["spec"]["selector"]["matchLabels"])
        waiting = sorted(serving, key=self._since_s, reverse=True)[: max(size - len(settled), 0)]

        surge, gpus = len(waiting), group.number(GPUS)
        if gpus and self.free_gpus < math.inf:
            surge = min(surge, group.number(SURGE) + max(int(self.free_gpus // gpus), 0))
            self.free_gpus -= max(surge - group.number(SURGE), 0) * gpus
        is_whole = len(group.ready()) == len(group.pods) >= size
        if waiting and not surge and is_whole and len(group.ready()) > 1:  # without room, one at a time makes way
            waiting.pop()
        self.released += [pod for pod in leaving if pod not in waiting]

        if waiting and (cause := group.waits_for() if surge else "gpuBudget leaves no room for one"):
            name = body["metadata"]["name"]
            self.problems[f"successors of {name}"] = f"{name} has pods on a leaving node, and no successor: {cause}"
        annotations = body["metadata"].get("annotations", {}) | ({SURGE: str(surge)} if surge else {})
        with_surge = with_metadata(body, annotations=annotations) | {"spec": body["spec"] | {"replicas": size + surge}}
        return with_surge if surge else body

    def _notices_of(self, pod: Native) -> set[Notice]:
        return {self.notices[one["node"]] for one in pod.get("members", [pod]) if one["node"] in self.notices}

    def _since_s(self, pod: Native) -> float:
        return float(text) if (text := pod["annotations"].get(LEAVING_SINCE, "")).isdecimal() else self.now_s

    def _is_overdue(self, pod: Native) -> bool:
        wait_s = min(_SPOT_WAIT_S, self.timeout_s) if Notice.SPOT in self._notices_of(pod) else self.timeout_s
        return self.now_s - self._since_s(pod) > wait_s

    def _mark(self, group: Group, leaving: list[Native]) -> None:
        """On the pod, so that the next controller goes by the same clock."""
        for pod in group.staying():
            if (pod in leaving) != (LEAVING_SINCE in pod["annotations"]):
                self.marks[pod["name"]] = str(int(self.now_s)) if pod in leaving else None


def with_evictions_held(body: Native, evictable: list[dict[str, str]]) -> Native:
    """A disruption budget allows none of its pods to be evicted, until their time on a leaving node is up."""
    if body["kind"] != "PodDisruptionBudget":
        return body
    is_open = any(body["spec"]["selector"]["matchLabels"].items() <= labels.items() for labels in evictable)
    return body | {"spec": body["spec"] | {"maxUnavailable": "100%" if is_open else 0}}
