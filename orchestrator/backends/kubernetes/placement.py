"""Puts a pool's pods on nodes that have its type of GPU."""

from orchestrator.spec.gpus import NODE_LABELS
from orchestrator.spec.kubernetes import Kubernetes, Pod

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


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
