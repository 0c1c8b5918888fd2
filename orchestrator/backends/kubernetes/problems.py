"""Why pods are not on their way to being ready, in Kubernetes' own words."""

from orchestrator.backends.kubernetes.revisions import Group, condition
from orchestrator.spec.kubernetes import Native

_MAX_LOG_CHARACTERS = 500
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")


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
