"""Gathers Deployments and Pods into each model's revisions, and says why a pod is not turning ready."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.names import SURGE, WANTED
from orchestrator.backends.kubernetes.roles import taken_apart
from orchestrator.backends.kubernetes.spanning import as_whole_workers
from orchestrator.backends.upgrade import Attempt
from orchestrator.pools import WorkerCounts
from orchestrator.spec.kubernetes import Native

GPUS, COMMITS = "trimtab.dev/gpus", "trimtab.dev/commits"
ATTEMPT = "trimtab.dev/attempt"  # on the frontends' Deployment of a revision that has yet to serve
# Of a pod: digests of what it must be restarted for, of its whole template and of its certificates; and its settings.
RUNNING, WHOLE, TRUSTED, SETTINGS = (f"trimtab.dev/{name}" for name in ("running", "template", "trusted", "settings"))
_KUBELET_DELAY_S = 15  # from the end of a pod's grace period until a live kubelet has removed it
_MAX_LOG_CHARACTERS = 500
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")


@dataclass
class Group:
    """One Deployment and its pods."""

    deployment: Native | None = None
    pods: list[Native] = field(default_factory=list)
    lost: list[Native] = field(default_factory=list)  # with their node, from which no word of their end will come

    def annotation(self, name: str) -> str:
        return str(self.deployment["annotations"].get(name, "")) if self.deployment else ""

    def number(self, annotation: str) -> int:
        return int(text) if (text := self.annotation(annotation)).isdecimal() else 0

    @property
    def wanted(self) -> int | None:
        """The policy's size for the pool, which an upgrade may hold it back from."""
        return self.number(WANTED) if self.annotation(WANTED).isdecimal() else None

    @property
    def replicas(self) -> int:
        """Without those that it has only while pods on leaving nodes wait for their successors."""
        return max(self.deployment["spec"]["replicas"] - self.number(SURGE), 0) if self.deployment else 0

    def waits_for(self) -> str | None:
        if self.deployment and condition(self.deployment, "ReplicaFailure"):
            return str(self.deployment["conditions"]["ReplicaFailure"][1])
        return next(filter(None, (pod["waits_for"] for pod in self.staying())), None)

    def staying(self) -> list[Native]:
        return [pod for pod in self.pods if pod["deadline_s"] == math.inf]

    def ready(self) -> list[Native]:
        return [pod for pod in self.staying() if condition(pod, "Ready")]

    def outdated(self, running: str) -> list[Native]:
        return [pod for pod in self.staying() if pod["annotations"].get(RUNNING) != running]

    def present(self) -> WorkerCounts:
        """The pods that there are, however many there should be."""
        return WorkerCounts(len(self.ready()), len(self.staying()) - len(self.ready()))

    def counts(self) -> WorkerCounts:
        staying = self.staying()
        ready = min(len(self.ready()), self.replicas)
        pending = sum(bool(pod["waits_for"]) for pod in staying)
        if self.deployment and condition(self.deployment, "ReplicaFailure"):  # a quota, for instance
            pending += max(self.replicas - len(staying), 0)
        pending = min(pending, self.replicas - ready)
        draining = len(self.pods) - min(len(staying), self.replicas)
        return WorkerCounts(ready, self.replicas - ready - pending, pending, draining)


Revision = dict[str, Group]  # by component


Running = dict[str, dict[str, Revision]]  # by the model's base name, and then by revision; "" for what has none


def condition(seen: Native, kind: str) -> bool | None:
    return bool(seen["conditions"][kind][0]) if kind in seen["conditions"] else None


def attempt_of(revision: Revision) -> Attempt | None:
    try:
        return msgspec.json.decode(revision.get(names.FRONTEND, Group()).annotation(ATTEMPT), type=Attempt)
    except msgspec.DecodeError:
        return None


def is_in_use(revision: Revision) -> bool:
    return any(group.replicas or group.pods for group in revision.values())


def gather(deployments: Iterable[Native], pods: Iterable[Native], now_s: float) -> Running:
    running: Running = defaultdict(lambda: defaultdict(lambda: defaultdict(Group)))

    def group_of(labels: dict[str, str]) -> Group:
        return running[labels.get(names.MODEL, "")][labels.get(names.REVISION, "")][labels.get(names.COMPONENT, "")]

    deployments, pods = as_whole_workers(deployments, (pod for pod in pods if not pod["finished"]), now_s)
    for deployment in (part for whole in deployments for part in taken_apart(whole)):
        group_of(deployment["spec"]["selector"].get("matchLabels", {})).deployment = deployment  # which nobody can edit
    for pod in pods:
        group = group_of(pod["labels"])
        (group.lost if now_s > pod["deadline_s"] + _KUBELET_DELAY_S else group.pods).append(pod)
    return running


def pod_failure(status: Native) -> str | None:
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state, name = container.get("state", {}), container["name"]
        waiting, ended = state.get("waiting", {}), state.get("terminated")
        if container.get("ready") or (ended and not ended["exitCode"] and not container.get("restartCount")):
            continue
        if waiting.get("reason") not in (None, "CrashLoopBackOff", *_ON_ITS_WAY):
            return f"{name} cannot start: {waiting['reason']}: {waiting.get('message', '')}".rstrip(": ")
        if ended := ended or container.get("lastState", {}).get("terminated"):
            log = " ".join(ended.get("message", "").split())[-_MAX_LOG_CHARACTERS:]
            return f"{name} ended with {ended.get('reason', 'Error')}, exit code {ended['exitCode']}: {log}".rstrip(
                ": "
            )
    return None


def what_it_waits_for(status: Native) -> str | None:
    """Why a pod stays Pending, if not just for the usual steps of its start."""
    for found in status.get("conditions") or ():
        if found["type"] == "PodScheduled" and found["status"] == "False":
            return str(found.get("message") or found.get("reason") or "a node")
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    reasons = (container.get("state", {}).get("waiting", {}).get("reason") for container in containers)
    return next((reason for reason in reasons if reason not in (None, "CrashLoopBackOff", *_ON_ITS_WAY)), None)


def problems_of(group: Group) -> dict[str, str]:
    """By what they are about. Pods with one cause make one problem, so that a thousand cannot flood the events."""
    found: dict[str, str] = {}
    if (deployment := group.deployment) and condition(deployment, "ReplicaFailure"):
        found[deployment["name"]] = (
            f"{deployment['name']} cannot make pods: {deployment['conditions']['ReplicaFailure'][1]}"
        )
    causes = [(pod, "is lost: it outlasted its grace period, and no longer counts") for pod in group.lost]
    for pod in group.staying():
        if condition(pod, "PodScheduled") is False:
            causes.append((pod, f"is pending: {pod['conditions']['PodScheduled'][1]}"))
        elif pod["failure"]:
            causes.append((pod, f"fails: {pod['failure']}"))
    for pod, cause in sorted(causes, key=lambda pair: pair[0]["name"]):
        kind = cause.split(":", 2)[:2]  # without the log, in which times and addresses differ
        found.setdefault(f"{pod['name'].rpartition('-')[0]} {kind}", f"{pod['name']} {cause}")
    return found
