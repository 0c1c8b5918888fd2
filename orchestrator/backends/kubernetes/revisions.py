"""What runs, gathered from Deployments and Pods into each model's revisions."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.backends.kubernetes import names
from orchestrator.pools import WorkerCounts
from orchestrator.spec.kubernetes import Native

GPUS, WANTED, COMMITS = "trimtab.dev/gpus", "trimtab.dev/wanted", "trimtab.dev/commits"


@dataclass
class Group:
    """One Deployment and its pods."""

    deployment: Native | None = None
    pods: list[Native] = field(default_factory=list)

    def annotation(self, name: str) -> int:
        return int((self.deployment["annotations"] or {}).get(name, 0)) if self.deployment else 0

    @property
    def replicas(self) -> int:
        return self.deployment["replicas"] if self.deployment else 0

    def staying(self) -> list[Native]:
        return [pod for pod in self.pods if not pod["deletionTimestamp"]]

    def ready(self) -> list[Native]:
        return [pod for pod in self.staying() if _condition(pod, "Ready")]

    def counts(self) -> WorkerCounts:
        staying = self.staying()
        ready = min(len(self.ready()), self.replicas)
        pending = sum(_condition(pod, "PodScheduled") is False for pod in staying)
        if self.deployment and _condition(self.deployment, "ReplicaFailure"):  # a quota, for instance
            pending += max(self.replicas - len(staying), 0)
        pending = min(pending, self.replicas - ready)
        draining = len(self.pods) - min(len(staying), self.replicas)
        return WorkerCounts(ready, self.replicas - ready - pending, pending, draining)

    def trouble(self) -> str | None:
        """Why a pod is not on its way to being ready."""
        if self.deployment and _condition(self.deployment, "ReplicaFailure"):
            return f"{self.deployment['name']} cannot make pods: {self.deployment['conditions']['ReplicaFailure'][1]}"
        for pod in self.staying():
            if _condition(pod, "PodScheduled") is False:
                return f"{pod['name']} is pending: {pod['conditions']['PodScheduled'][1]}"
            if pod["failure"]:
                return f"{pod['name']} cannot start: {pod['failure']}"
        return None


Revision = dict[str, Group]  # by component


def _condition(seen: Native, kind: str) -> bool | None:
    return bool(seen["conditions"][kind][0]) if kind in seen["conditions"] else None


def gather(deployments: Iterable[Native], pods: Iterable[Native]) -> dict[str, dict[str, Revision]]:
    """By the model's base name, and then by revision."""
    models: dict[str, dict[str, Revision]] = defaultdict(lambda: defaultdict(lambda: defaultdict(Group)))

    def group_of(seen: Native) -> Group:
        labels = seen["labels"]
        if names.REVISION not in labels:
            return Group()
        return models[labels[names.MODEL]][labels[names.REVISION]][labels[names.COMPONENT]]

    for deployment in deployments:
        group_of(deployment).deployment = deployment
    for pod in pods:
        if not pod["finished"]:
            group_of(pod).pods.append(pod)
    return models
