"""With `roleChange`, one Deployment runs the workers of both pools, and a pod's component label is its role.

Everything else here sees a Deployment for each pool, under the same name. This module joins the two before they are
applied, and takes the joined one apart when it is read. A worker follows its label through a file that the kubelet
keeps current, so the role outlives both the container and the controller.
"""

import json
from collections.abc import Iterable, Iterator

from orchestrator.backends.kubernetes.names import COMPONENT, MOVABLE_WORKER, SIZES, WANTED, with_metadata
from orchestrator.pools import MOVABLE, Role
from orchestrator.spec.kubernetes import Native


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
    sizes = _sizes_in(seen)
    for role in MOVABLE:
        selector = {"matchLabels": seen["spec"]["selector"]["matchLabels"] | {COMPONENT: role.value}}
        replicas, wanted = sizes[role]
        spec = seen["spec"] | {"selector": selector, "replicas": replicas}
        yield seen | {"spec": spec, "annotations": seen["annotations"] | {WANTED: wanted}}


def _as_one(pools: list[Native]) -> Native:
    sizes: dict[Role, tuple[int, str]] = {
        role_of(one): (one["spec"]["replicas"], _annotations(one).get(WANTED, "")) for one in pools
    }
    body = pools[0]
    template, selector = body["spec"]["template"], body["spec"]["selector"]["matchLabels"]
    spec = body["spec"] | {
        "replicas": sum(replicas for replicas, _ in sizes.values()),
        "selector": {"matchLabels": {label: value for label, value in selector.items() if label != COMPONENT}},
        # A new pod gets its true role long before it has loaded its weights.
        "template": with_metadata(template, labels=template["metadata"]["labels"] | {COMPONENT: Role.DECODE.value}),
    }
    annotations = {key: text for key, text in _annotations(body).items() if key != WANTED}
    labels = body["metadata"]["labels"] | {COMPONENT: "worker"}
    return with_metadata(body, labels=labels, annotations=annotations | {SIZES: json.dumps(sizes)}) | {"spec": spec}


def _annotations(body: Native) -> dict[str, str]:
    return dict(body["metadata"].get("annotations") or {})


def _sizes_in(seen: Native) -> dict[Role, tuple[int, str]]:
    """Each pool's replicas, and the size that the policy wants for it."""
    try:
        stated = json.loads(seen["annotations"][SIZES])
        return {role: (int(stated[role][0]), str(stated[role][1])) for role in MOVABLE}
    except (LookupError, TypeError, ValueError):  # someone has edited it
        replicas = seen["spec"]["replicas"]
        return {Role.PREFILL: (replicas // 2, ""), Role.DECODE: (replicas - replicas // 2, "")}
