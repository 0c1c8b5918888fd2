"""What every pod gets: resources, placement, a security context, and last the user's own patches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.patch import merged
from orchestrator.backends.kubernetes.security import NON_ROOT_ID, confined, pod_context
from orchestrator.spec.kubernetes import Native, Pod
from orchestrator.spec.model import Spec

GPU = "nvidia.com/gpu"
MAIN = "main"


@dataclass
class Workload:
    """A main container, and what its pod must offer it."""

    container: Native
    grace_s: float
    requests: dict[str, str]
    volumes: dict[str, tuple[str, Native]] = field(default_factory=dict)  # name: mount path and source
    peers: Mapping[str, str] | None = None  # the labels of the pods to spread over nodes
    user: int = NON_ROOT_ID
    calls_api_server: bool = True
    annotations: Mapping[str, str] = field(default_factory=dict)
    sidecars: list[Native] = field(default_factory=list)  # trimtab's own, which get the same volumes


def pod_template(release: Release, workload: Workload, pod: Pod, spec: Spec) -> Native:
    """Raises `ValueError` for a patch that cannot be merged."""
    requests = workload.requests | pod.resources
    # A CPU limit would throttle the engine's loop, and one on storage would count the downloaded model too.
    limits = {name: amount for name, amount in requests.items() if name not in ("cpu", "ephemeral-storage")}
    mounts = [{"name": name, "mountPath": path} for name, (path, _) in workload.volumes.items()]

    def completed(container: Native) -> Native:
        image = _in_registry(container["image"], spec.helm_global.get("imageRegistry"))
        return container | {"image": image, "volumeMounts": mounts, "terminationMessagePolicy": "FallbackToLogsOnError"}

    sidecars = [*map(completed, workload.sidecars), *pod.sidecars]
    main: Native = completed(workload.container) | {
        "name": MAIN,
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [*mounts, *pod.volume_mounts],
    }
    if pod.lock_memory:
        main["securityContext"] = main.get("securityContext", {}) | {"capabilities": {"add": ["IPC_LOCK"]}}
    volumes = [*({"name": name, **source} for name, (_, source) in workload.volumes.items()), *pod.volumes]
    # The kubelet makes a hostPath for root alone, and such a pod passes no Pod Security level anyway.
    user = None if any("hostPath" in volume for volume in volumes) else workload.user
    on_gpu_nodes = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] if GPU in requests else []
    body = {
        "serviceAccountName": release.own("worker"),
        "securityContext": pod_context(user),
        "terminationGracePeriodSeconds": math.ceil(workload.grace_s),
        "imagePullSecrets": [{"name": name} for name in spec.kubernetes.image_pull_secrets],
        "nodeSelector": pod.node_selector,
        "tolerations": [*on_gpu_nodes, *pod.tolerations],
        "affinity": pod.affinity,
        "topologySpreadConstraints": workload.peers and [_spread(workload.peers)],
        "priorityClassName": pod.priority_class_name,
        "runtimeClassName": pod.runtime_class_name,
        "initContainers": [sidecar | {"restartPolicy": "Always"} for sidecar in sidecars],
        "containers": [without_empty(main)],
        "volumes": volumes,
    }
    # A Service called `vllm` would otherwise set VLLM_PORT, which vLLM reads.
    body = without_empty(body) | {"enableServiceLinks": False}
    if not workload.calls_api_server:
        body["automountServiceAccountToken"] = False
    metadata = without_empty({"annotations": {**pod.annotations, **workload.annotations}, "labels": spec.common_labels})
    template = merged(merged({"metadata": metadata, "spec": body}, spec.kubernetes.pod.patch), pod.patch)
    if not all(
        isinstance(template.setdefault("metadata", {}).get(part, {}), dict) for part in ("labels", "annotations")
    ):
        raise ValueError("labels and annotations must have the shape of a mapping")
    return {"metadata": template["metadata"], "spec": _with_confined_containers(template["spec"], user)}


def without_empty(mapping: Mapping[str, Any]) -> Native:
    return {name: value for name, value in mapping.items() if value}


def _with_confined_containers(body: Native, user: int | None) -> Native:
    if not any(container["name"] == MAIN for container in body.get("containers", ())):
        raise ValueError(f"the container {MAIN} must stay")
    for kind in {"initContainers", "containers"} & body.keys():
        for container in body[kind]:
            if "image" not in container:
                raise ValueError(f"the container {container.get('name')} has no image; trimtab's own is called {MAIN}")
        if user is not None:
            body = body | {kind: [confined(container) for container in body[kind]]}
    return body


def _spread(labels: Mapping[str, str]) -> Native:
    over_nodes = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    return over_nodes | {"labelSelector": {"matchLabels": labels}}


def _in_registry(image: str, registry: object) -> str:
    """As the chart's `trimtab.image`. By Docker's rule, the first part is a registry if it looks like a host."""
    if not registry:
        return image
    first, _, rest = image.partition("/")
    has_registry = rest and ("." in first or ":" in first or first == "localhost")
    return f"{str(registry).removesuffix('/')}/{rest if has_registry else image}"
