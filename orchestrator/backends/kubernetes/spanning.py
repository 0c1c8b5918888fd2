"""Runs a worker that spans nodes as a Deployment of its own, with a pod on each node. No I/O.

A gang scheduler can place such a Deployment whole, and deleting it drains the worker whole. The pool's own Deployment
has no replicas: it keeps the pool's size and its pod template. Everything else here sees that one Deployment, with one
pod for each worker. This module makes that view of what runs, and turns the pool's Deployment into its workers'.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from orchestrator.backends.kubernetes.names import GROUP, digest, with_metadata
from orchestrator.spec.kubernetes import Gang, Native

NODES, PLACE = "trimtab.dev/nodes", "trimtab.dev/place"  # the second is a pod's: its rank and its leader
_WORKERS, _RESTING_UNTIL = "trimtab.dev/workers", "trimtab.dev/resting-until"
_NO_GROUP = "none"  # in the pool's own Deployment, wherever a worker's has that worker's id
_KUEUE = "kueue.x-k8s.io"
_VOLCANO_SIZE, _VOLCANO_QUEUE = "scheduling.volcano.sh/group-min-member", "scheduling.volcano.sh/queue-name"
SPANNING_ANNOTATIONS = (NODES, _VOLCANO_SIZE, _VOLCANO_QUEUE)
_RESTS = "it has given up its GPUs for a while, since not all of its pods found a node"


def across_nodes(body: Native, nodes: int, gang: Gang | None) -> Native:
    """A pool's Deployment, marked as one whose workers have that many pods each."""
    template, notes = body["spec"]["template"], {NODES: str(nodes)}
    labels, annotations = (
        template["metadata"]["labels"] | {GROUP: _NO_GROUP},
        template["metadata"].get("annotations", {}),
    )
    if gang and gang.scheduler == "kueue":
        labels |= {f"{_KUEUE}/queue-name": gang.queue, f"{_KUEUE}/pod-group-name": _NO_GROUP}
        annotations = annotations | {
            f"{_KUEUE}/pod-group-total-count": str(nodes),
            f"{_KUEUE}/pod-group-serving": "true",
        }
    elif gang:  # Volcano makes a PodGroup for each ReplicaSet, by its Deployment's annotations
        notes |= {_VOLCANO_SIZE: str(nodes), _VOLCANO_QUEUE: gang.queue}
        annotations = annotations | {_VOLCANO_QUEUE: gang.queue}
        template = template | {"spec": template["spec"] | {"schedulerName": "volcano"}}
    selector = {"matchLabels": body["spec"]["selector"]["matchLabels"] | {GROUP: _NO_GROUP}}
    spec = body["spec"] | {
        "selector": selector,
        "template": with_metadata(template, labels=labels, annotations=annotations),
    }
    return with_metadata(body, annotations=body["metadata"].get("annotations", {}) | notes) | {"spec": spec}


def spans_nodes(body: Native) -> bool:
    return GROUP in body["spec"].get("selector", {}).get("matchLabels", {})


def as_whole_workers(
    deployments: Iterable[Native], pods: Iterable[Native], now_s: float
) -> tuple[list[Native], list[Native]]:
    """Both are as the cache keeps them. A worker's pod has its real ones as `members`, and its own `deployment`."""
    by_group: dict[str | None, list[Native]] = defaultdict(list)
    for pod in pods:
        by_group[pod["labels"].get(GROUP)].append(pod)
    deployments, whole_pods = list(deployments), by_group.pop(None, [])
    own = {_group_of(one): one for one in deployments if _group_of(one) not in (None, _NO_GROUP)}
    whole_pods += [_as_one_pod(own.get(group), by_group[group], now_s) for group in own.keys() | by_group.keys()]
    return [_with_its_size(one, own.values()) for one in deployments if _group_of(one) not in own], whole_pods


def for_each_worker(
    body: Native,
    workers: list[Native],
    dismissed: Collection[str] = (),
    now_s: float = 0,
    placement_s: float = math.inf,
) -> Iterator[tuple[Native, Native | None]]:
    """The Deployments for a pool's `body`, each with the worker that runs of it. `dismissed` are workers' names."""
    size, name, annotations = body["spec"]["replicas"], body["metadata"]["name"], body["metadata"]["annotations"]
    yield (
        with_metadata(body, annotations=annotations | {_WORKERS: str(size)}) | {"spec": body["spec"] | {"replicas": 0}},
        None,
    )
    staying = [
        one for one in workers if one["deployment"] and one["deadline_s"] == math.inf and one["name"] not in dismissed
    ]
    kept = sorted(staying, key=lambda one: (not _has(one, "Ready"), bool(one["waits_for"]), one["created_s"]))[:size]
    for worker in kept:
        yield _of_one_worker(body, worker["deployment"]["name"], _rests_until(worker, now_s, placement_s)), worker
    taken = {worker["labels"][GROUP] for worker in workers}
    free_names = (one for number in itertools.count() if _id_of(one := f"{name}-{number}") not in taken)
    for new_name in itertools.islice(free_names, size - len(kept)):
        yield _of_one_worker(body, new_name, None), None


def missing_places(worker: Native) -> Iterator[tuple[str, str]]:
    """Each pod that lacks its present place, with that place. There are none until all pods have an address."""
    members = [pod for pod in worker["members"] if pod["deadline_s"] == math.inf]
    if len(members) != _nodes_of(worker["deployment"]) or not all(pod["ip"] for pod in members):
        return
    identity = digest([(pod["uid"], pod["ip"]) for pod in members], 32)
    for rank, pod in enumerate(members):
        place = json.dumps({"rank": rank, "leader": members[0]["ip"], "members": identity})
        if pod["annotations"].get(PLACE) != place:
            yield pod["name"], place


def _as_one_pod(deployment: Native | None, pods: list[Native], now_s: float) -> Native:
    members = sorted(pods, key=lambda pod: (pod["deadline_s"] < math.inf, pod["name"]))
    staying = [pod for pod in members if pod["deadline_s"] == math.inf]
    if members:
        worker = dict(members[0])  # the leader
    else:
        assert deployment
        template = deployment["spec"]["template"]["metadata"]
        worker = {key: deployment[key] for key in ("name", "uid")} | {"ip": None, "node": None, "created_s": now_s}
        worker |= {"labels": template["labels"], "annotations": template.get("annotations") or {}}
    worker |= {"members": members, "deployment": deployment, "deadline_s": math.inf}
    if not deployment or deployment["deadline_s"] < math.inf:
        worker["deadline_s"] = max(
            (pod["deadline_s"] if pod not in staying else now_s for pod in members), default=now_s
        )

    unplaced = next(
        (pod["conditions"]["PodScheduled"][1] for pod in staying if _has(pod, "PodScheduled") is False), None
    )
    if deployment and _RESTING_UNTIL in deployment["annotations"]:
        unplaced = _RESTS
    is_whole = len(staying) == _nodes_of(deployment) and not any(missing_places(worker))
    is_ready = is_whole and all(_has(pod, "Ready") for pod in staying)
    return worker | {
        "conditions": {"Ready": (is_ready, None), "PodScheduled": (not unplaced, unplaced)},
        "failure": next(filter(None, (pod["failure"] for pod in staying)), None),
        "waits_for": unplaced or next(filter(None, (pod["waits_for"] for pod in staying)), None),
    }


def _with_its_size(pool: Native, workers: Iterable[Native]) -> Native:
    if _group_of(pool) is None:
        return pool
    own = [one for one in workers if one["name"].rpartition("-")[0] == pool["name"]]
    stated = pool["annotations"].get(_WORKERS, "")
    refused: Native = next((one["conditions"] for one in own if _has(one, "ReplicaFailure")), {})
    spec = pool["spec"] | {"replicas": int(stated) if stated.isdecimal() else len(own)}
    return pool | {"spec": spec, "conditions": refused}


def _rests_until(worker: Native, now_s: float, placement_s: float) -> float | None:
    """Two workers that each hold half of what both need would otherwise wait for each other for ever."""
    if (stated := worker["deployment"]["annotations"].get(_RESTING_UNTIL, "")).isdecimal():
        return float(stated) if now_s < float(stated) else None
    members = [pod for pod in worker["members"] if pod["deadline_s"] == math.inf]
    unplaced_since_s = [pod["created_s"] for pod in members if not pod["node"]]
    is_short = _has(worker["deployment"], "ReplicaFailure")  # a quota has let only some of them be made
    since_s = min(unplaced_since_s, default=worker["created_s"] if is_short else math.inf)
    if not any(pod["node"] for pod in members) or now_s - since_s < placement_s:
        return None
    return now_s + placement_s * (0.5 + int(worker["labels"][GROUP][-2:], 16) / 256)  # so that they return one by one


def _of_one_worker(pool: Native, name: str, rests_until_s: float | None) -> Native:
    def own(labels: dict[str, str]) -> dict[str, str]:
        return labels | {label: _id_of(name) for label in (GROUP, f"{_KUEUE}/pod-group-name") if label in labels}

    template, annotations = pool["spec"]["template"], pool["metadata"]["annotations"]
    spec = pool["spec"] | {
        "replicas": 0 if rests_until_s else int(annotations[NODES]),
        "selector": {"matchLabels": own(pool["spec"]["selector"]["matchLabels"])},
        "template": with_metadata(template, labels=own(template["metadata"]["labels"])),
    }
    resting = {_RESTING_UNTIL: str(math.ceil(rests_until_s))} if rests_until_s else {}
    labels = pool["metadata"]["labels"] | {GROUP: _id_of(name)}
    return with_metadata(pool, name=name, labels=labels, annotations=annotations | resting) | {"spec": spec}


def _id_of(name: str) -> str:
    """A name can be too long for a label."""
    return f"w{digest(name, 16)}"


def _group_of(deployment: Native) -> str | None:
    group: str | None = deployment["spec"]["selector"].get("matchLabels", {}).get(GROUP)
    return group


def _nodes_of(deployment: Native | None) -> int | None:
    return int(text) if deployment and (text := deployment["annotations"].get(NODES, "")).isdecimal() else None


def _has(seen: Native, condition: str) -> bool | None:
    return bool(seen["conditions"][condition][0]) if condition in seen["conditions"] else None
