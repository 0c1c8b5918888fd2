"""Pod Security: the contexts that pass `restricted`, and the level that a pod needs."""

from collections.abc import Iterator

from orchestrator.spec.kubernetes import Native

NON_ROOT_ID = 65532
_SECCOMP = {"seccompProfile": {"type": "RuntimeDefault"}}
_CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_BASELINE_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "SETFCAP"),
    *("SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
_RESTRICTED_VOLUMES = {
    *("name", "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image", "persistentVolumeClaim"),
    *("projected", "secret"),
}


def pod_context(user: int | None) -> Native:
    """Without a `user`, the pod runs as its image says."""
    if user is None:
        return _SECCOMP
    owner = {"fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"}  # or each start would walk a whole model cache
    return {"runAsNonRoot": True, "runAsUser": user, "runAsGroup": user, **owner, **_SECCOMP}


def confined(container: Native) -> Native:
    """Its own settings win, and one that asks for rights which only root can use is not stopped by the pod's user."""
    own = container.get("securityContext") or {}
    if own.get("privileged") or own.get("runAsUser") == 0 or _added(own) - {"NET_BIND_SERVICE"}:
        return container | {"securityContext": {"runAsNonRoot": False, "runAsUser": 0} | own}
    return container | {"securityContext": _CONFINED | own}


def needed_level(pod: Native) -> tuple[str, str] | None:
    """Unless it is `restricted`: the level, and a reason for it. Rare settings, such as sysctls, are not looked at."""
    containers = [*pod.get("initContainers", ()), *pod["containers"]]
    for level, reasons in (("privileged", _against_baseline), ("baseline", _against_restricted)):
        if reason := next(reasons(pod, containers), None):
            return level, reason
    return None


def _against_baseline(pod: Native, containers: list[Native]) -> Iterator[str]:
    yield from (f"the hostPath volume {volume['name']}" for volume in pod.get("volumes", ()) if "hostPath" in volume)
    yield from (key for key in ("hostNetwork", "hostPID", "hostIPC") if pod.get(key))
    for container in containers:
        context = _context(pod, container)
        yield from (f"the capability {name}" for name in sorted(_added(context) - _BASELINE_CAPABILITIES))
        yield from ("a hostPort" for port in container.get("ports", ()) if port.get("hostPort"))
        if context.get("privileged") or context.get("seccompProfile", {}).get("type") == "Unconfined":
            yield f"the securityContext of {container['name']}"


def _against_restricted(pod: Native, containers: list[Native]) -> Iterator[str]:
    yield from (
        f"the volume {volume['name']}" for volume in pod.get("volumes", ()) if volume.keys() - _RESTRICTED_VOLUMES
    )
    for container in containers:
        context = _context(pod, container)
        is_non_root = context.get("runAsNonRoot") and context.get("runAsUser") != 0
        drops_all = "ALL" in context.get("capabilities", {}).get("drop", ()) and _added(context) <= {"NET_BIND_SERVICE"}
        if not (
            is_non_root
            and drops_all
            and context.get("allowPrivilegeEscalation") is False
            and "seccompProfile" in context
        ):
            yield f"the securityContext of {container['name']}"


def _context(pod: Native, container: Native) -> Native:
    return {**pod.get("securityContext", {}), **container.get("securityContext", {})}


def _added(context: Native) -> set[str]:
    return set(context.get("capabilities", {}).get("add", ()))
