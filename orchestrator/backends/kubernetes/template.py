"""Builds what every pod has in common: resources, placement on GPU nodes, and last the user's own patches.

Patches merge as in `kubectl patch`. The chart's `trimtab.merge` does the same for the chart's own pods.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.security import NON_ROOT_ID, confined, pod_context
from orchestrator.spec.gpus import NODE_LABELS
from orchestrator.spec.kubernetes import MAIN, Kubernetes, Native, Pod
from orchestrator.spec.model import Spec

# The lists whose entries merge, and by which key. Any other list is replaced.
MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes"), "name"),
    **dict.fromkeys(("imagePullSecrets", "resourceClaims", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# An entry of these has one source, so the patch's takes the place of ours.
ONE_SOURCE = ("env", "volumes")
_DIRECTIVE = "$patch"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
GPU = "nvidia.com/gpu"


def merged(base: Any, patch: Native) -> Native:
    """Raises `ValueError` for a patch that has no meaning."""
    result = dict(base) if isinstance(base, dict) and patch.get(_DIRECTIVE) != "replace" else {}
    for key, value in patch.items():
        if key == _DIRECTIVE and value == "replace":
            continue
        if str(key).startswith("$"):
            raise ValueError(f"{key}: the only directives are `$patch: delete` and `$patch: replace`")
        if value is None or (isinstance(value, dict) and value.get(_DIRECTIVE) == "delete"):
            result.pop(key, None)
        elif key in MERGE_KEYS and list in (type(value), type(result.get(key))):  # a label, too, can be called `env`
            result[key] = _merged_list(key, result.get(key, []), value)
        else:
            result[key] = merged(result.get(key), value) if isinstance(value, dict) else value
    return result


def _merged_list(name: str, base: list[Native], patch: Any) -> list[Native]:
    key, replace_all = MERGE_KEYS[name], {_DIRECTIVE: "replace"}
    if not isinstance(patch, list):
        raise ValueError(f"{name} must be a list")
    result = [] if replace_all in patch else list(base)
    for entry in (entry for entry in patch if entry != replace_all):
        if not isinstance(entry, dict) or key not in entry:
            raise ValueError(f"each entry of {name} needs the key {key}")
        index = next((index for index, old in enumerate(result) if old.get(key) == entry[key]), len(result))
        old = result[index] if index < len(result) else {}
        if name in ONE_SOURCE:
            old = {field: value for field, value in old.items() if field in entry}
        result[index : index + 1] = [] if entry.get(_DIRECTIVE) == "delete" else [merged(old, entry)]
    return result


def on_nodes_with(gpu: str, pod: Pod, settings: Kubernetes) -> Pod:
    """A pod that names a GPU's label itself is left as it is."""
    if gpu in settings.gpu_nodes:
        return pod.model_copy(update={"node_selector": settings.gpu_nodes[gpu] | pod.node_selector})
    wanted = [{"key": key, "operator": "In", "values": of[gpu]} for key, of in NODE_LABELS.items() if gpu in of]
    nodes = pod.affinity.get("nodeAffinity") or {}
    terms = (nodes.get(_REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    named = {*pod.node_selector, *(rule.get("key") for term in terms for rule in term.get("matchExpressions") or ())}
    if not wanted or named & NODE_LABELS.keys():
        return pod
    # A node must match one term, and all that it says.
    either = [
        term | {"matchExpressions": [*(term.get("matchExpressions") or ()), it]} for term in terms for it in wanted
    ]
    affinity = pod.affinity | {"nodeAffinity": nodes | {_REQUIRED: {"nodeSelectorTerms": either}}}
    return pod.model_copy(update={"affinity": affinity})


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
    body = _with_confined_containers(template["spec"], user)
    return {"metadata": template["metadata"], "spec": _with_the_cpu_limit_of_main(body, workload.sidecars)}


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


def _with_the_cpu_limit_of_main(body: Native, own_sidecars: list[Native]) -> Native:
    """A quota asks for one on every container, and a user's patch knows only of the main one."""
    main = next(container for container in body["containers"] if container["name"] == MAIN)
    if not (own_sidecars and (limit := main.get("resources", {}).get("limits", {}).get("cpu"))):
        return body
    ours, usual = {sidecar["name"] for sidecar in own_sidecars}, {"resources": {"limits": {"cpu": limit}}}
    containers = [merged(usual, one) if one["name"] in ours else one for one in body.get("initContainers", ())]
    return body | {"initContainers": containers}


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
