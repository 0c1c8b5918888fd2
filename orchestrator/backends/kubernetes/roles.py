"""With `roleChange`, one Deployment runs the workers of both pools, and a pod's component label is its role.

Everything else here sees a Deployment for each pool, under the same name. This module joins the two before they are
applied, and takes the joined one apart when it is read. A worker follows its label through a file that the kubelet
keeps current, so the role outlives both the container and the controller.
"""

import json
from collections.abc import Iterable, Iterator

from orchestrator.backends.kubernetes.names import COMPONENT, MOVABLE_WORKER, SIZES, SURGE, WANTED, with_metadata
from orchestrator.pools import MOVABLE, Role
from orchestrator.spec.kubernetes import Native

_OWN = (WANTED, SURGE)  # the annotations that each pool has for itself
_Size = tuple[int, dict[str, str]]  # a pool's replicas, and those annotations


def joined(bodies: Iterable[Native]) -> list[Native]:
    by_name: dict[tuple[str, str], list[Native]] = {}
    for body in bodies:
        by_name.setdefault((body["kind"], body["metadata"]["name"]), []).append(body)
    return [_as_one(alike) if is_movable(alike[0]) else alike[0] for alike in by_name.values()]


def is_movable(deployment: Native) -> bool:
    return MOVABLE_WORKER in deployment["spec"].get("selector", {}).get("matchLabels", {})


def role_of(deployment: Native) -> Role:
    return Role(deployment["spec"]["selector"]["matchLabels"][COMPONENT])


def taken_apart(seen: Native) -> Iterator[Native]:
    """`seen` is a Deployment as the cache keeps it."""
    if not is_movable(seen):
        yield seen
        return
    for role, (replicas, annotations) in _sizes_in(seen).items():
        selector = {"matchLabels": seen["spec"]["selector"]["matchLabels"] | {COMPONENT: role.value}}
        spec = seen["spec"] | {"selector": selector, "replicas": replicas}
        yield seen | {"spec": spec, "annotations": seen["annotations"] | annotations}


def _as_one(pools: list[Native]) -> Native:
    sizes: dict[Role, _Size] = {
        role_of(one): (one["spec"]["replicas"], {key: text for key, text in _annotations(one).items() if key in _OWN})
        for one in pools
    }
    body = pools[0]
    template, selector = body["spec"]["template"], body["spec"]["selector"]["matchLabels"]
    spec = body["spec"] | {
        "replicas": sum(replicas for replicas, _ in sizes.values()),
        "selector": {"matchLabels": {label: value for label, value in selector.items() if label != COMPONENT}},
        # A new pod gets its true role long before it has loaded its weights.
        "template": with_metadata(template, labels=template["metadata"]["labels"] | {COMPONENT: Role.DECODE.value}),
    }
    annotations = {key: text for key, text in _annotations(body).items() if key not in _OWN}
    labels = body["metadata"]["labels"] | {COMPONENT: "worker"}
    return with_metadata(body, labels=labels, annotations=annotations | {SIZES: json.dumps(sizes)}) | {"spec": spec}


def _annotations(body: Native) -> dict[str, str]:
    return dict(body["metadata"].get("annotations") or {})


def _sizes_in(seen: Native) -> dict[Role, _Size]:
    try:
        stated = json.loads(seen["annotations"][SIZES])
        return {role: (int(stated[role][0]), dict(stated[role][1])) for role in MOVABLE}
    except (LookupError, TypeError, ValueError):  # someone has edited it
        replicas = seen["spec"]["replicas"]
        return {Role.PREFILL: (replicas // 2, {}), Role.DECODE: (replicas - replicas // 2, {})}
