"""One model's Deployments, seen as pools and brought to their sizes."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import ApiError
from orchestrator.backends.kubernetes.names import BATCH, FRONTEND
from orchestrator.backends.kubernetes.objects import ModelObjects
from orchestrator.backends.kubernetes.pods import HTTP_PORT, PORTS
from orchestrator.backends.kubernetes.revisions import GPUS, WANTED, Group, Revision
from orchestrator.backends.kubernetes.upgrade import Move, Side
from orchestrator.backends.kubernetes.writer import Writer
from orchestrator.backends.probes import Probes
from orchestrator.pools import Role, Serving, Worker, WorkerCounts
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.model import Model
from orchestrator.worker.addresses import http_url

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def pod_url(pod: Native, port: int) -> str:
    return http_url(pod["ip"], port)


def serving_of(public_name: str, model: Model, objects: ModelObjects, revisions: Mapping[str, Revision]) -> Serving:
    """The policy sees one pool per role. What an upgrade runs beyond its size counts as draining."""
    pools, workers = {}, {}
    for role, pool in model.pools.by_role().items():
        groups = [revision[role] for revision in revisions.values() if role in revision]
        newest = revisions.get(objects.revision, {}).get(role, Group())
        if len(revisions) == 1 and newest.replicas == newest.annotation(WANTED) > 0:
            pools[role] = newest.counts()
        else:
            wanted = next(filter(None, (group.annotation(WANTED) for group in [newest, *groups])), pool.initial_size)
            counts = [group.counts() for group in groups]
            ready = min(sum(count.ready for count in counts), wanted)
            surplus = max(sum(count.running for count in counts) - wanted, 0)
            pools[role] = WorkerCounts(ready, wanted - ready, draining=surplus)
        workers[role] = [
            Worker(
                pod["name"],
                pod_url(pod, PORTS.system),
                pod_url(pod, PORTS.cache_stats) if model.cache_of(role) else None,
            )
            for group in groups
            for pod in group.ready()
        ]
    live, batch = (
        [pod_url(pod, HTTP_PORT) for revision in revisions.values() for pod in revision[component].ready()]
        for component in (FRONTEND, BATCH)
    )
    namespaces = [names.dynamo_namespace(objects.base, name) for name in revisions]
    return Serving(namespaces, live, pools, workers, [public_name, *model.adapters], batch)


def side_of(revision: Revision, wanted: Mapping[Role, int], gpus: Mapping[str, int] | None = None) -> Side:
    """`gpus` is given for the newest revision, whose Deployments may not exist yet."""
    gpus = gpus or {role: group.annotation(GPUS) for role, group in revision.items() if role not in (FRONTEND, BATCH)}
    return Side(
        revision[FRONTEND].counts(),
        {role: revision[role].counts() for role in gpus},
        gpus,
        {role: wanted.get(Role(role)) or revision[role].annotation(WANTED) or 1 for role in gpus},
    )


async def carry_out(
    move: Move, side: Side, revision: Revision, bodies: Mapping[str, Native], writer: Writer, probes: Probes
) -> None:
    """`bodies` is empty for an old revision, of which only the sizes change."""
    for component, size in {**move.pools, FRONTEND: move.frontends, BATCH: min(move.frontends, 1)}.items():
        group, notes = revision[component], {}
        if component in move.pools:
            notes = {GPUS: str(side.gpus[component]), WANTED: str(side.wanted[component])}
            await _mark_least_busy(group, size, writer, probes)
        if component in bodies:
            await asyncio.to_thread(writer.ensure, bodies[component], size, notes)
        elif group.deployment:
            await asyncio.to_thread(writer.adjust, "Deployment", group.deployment, 0 if bodies else size, notes)


async def _mark_least_busy(group: Group, size: int, writer: Writer, probes: Probes) -> None:
    """A ReplicaSet removes pending and starting pods first, and then those with the lowest deletion cost."""
    ready = group.ready()
    if not 0 < size < min(len(ready), group.replicas):
        return
    running = await asyncio.gather(*(probes.running_requests(pod_url(pod, PORTS.system)) for pod in ready))
    for _, index in sorted(zip(running, range(len(ready)), strict=True))[: len(ready) - size]:
        with suppress(ApiError):  # it is gone already
            await asyncio.to_thread(writer.adjust, "Pod", ready[index], None, {_DELETION_COST: "-1"})
