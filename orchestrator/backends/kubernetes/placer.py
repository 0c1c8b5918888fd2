"""Takes one pass from the sizes of a release's Deployments to its single pods.

It chooses which pods change their role, which leave when a pool shrinks and which get a successor, and it tells the
pods of a worker that spans nodes their places. It then gives the Deployments in the form in which they are applied.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.backends.kubernetes.in_place import pod_annotations
from orchestrator.backends.kubernetes.objects import DesiredState
from orchestrator.backends.kubernetes.pods import PORTS
from orchestrator.backends.kubernetes.revisions import GPUS, RUNNING, Group, Running, condition
from orchestrator.backends.kubernetes.roles import is_movable, joined, role_of
from orchestrator.backends.kubernetes.serving import pod_url
from orchestrator.backends.kubernetes.spanning import PLACE, for_each_worker, missing_places, spans_nodes
from orchestrator.backends.kubernetes.successors import LEAVING_SINCE, Notice, Succession
from orchestrator.backends.probes import Probes
from orchestrator.pools import MOVABLE, Role, move_towards
from orchestrator.spec.kubernetes import Native

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


class Placer:
    """A write that fails is left to the next pass, which finds the pod gone or tries again."""

    def __init__(
        self, api: Api, cache: Cache, probes: Probes, desired: DesiredState, running: Running, now_s: float
    ) -> None:
        self._api, self._cache, self._probes, self._running, self._now_s = api, cache, probes, running, now_s
        self._settings = desired.spec.kubernetes
        self._sharing = {desired.models[name].base for name, model in desired.spec.models.items() if model.shared_cache}
        self._dismissed: set[str] = set()  # the pods that are to leave
        self.problems: dict[str, str] = {}
        self.evictable: list[dict[str, str]] = []

    async def carry_out(
        self, bodies: list[Native], notices: dict[str, Notice], free_gpus: float
    ) -> list[tuple[Native, Group]]:
        """Each Deployment to apply comes with what runs of it."""
        succession = Succession(notices, self._now_s, self._settings.successor_timeout, free_gpus)
        sized = [succession.with_successors(body, self._group_of(body)) for body in bodies]
        for name, since in succession.marks.items():
            await self._patch(name, annotations={LEAVING_SINCE: since})
        await self._release(succession.released)
        await self._change_roles(sized)
        for body in (body for body in sized if GPUS in body["metadata"].get("annotations", {})):
            await self._mark_cheapest_to_lose(body)
        self.problems, self.evictable = succession.problems, succession.evictable
        placed = [pair for body in joined(sized) for pair in self._as_applied(body)]
        await self._tell_members_their_places(sized)
        return placed

    async def _release(self, pods: list[Native]) -> None:
        """Left to choose, a ReplicaSet would remove another pod's successor, which is not ready yet."""
        for pod in pods:
            self._dismissed.add(pod["name"])
            if "members" not in pod:
                with suppress(ApiError):
                    deleted = await asyncio.to_thread(self._api.delete, "Pod", pod["name"], pod["uid"])
                    pod |= self._cache.pods.remember(deleted)

    async def _change_roles(self, bodies: list[Native]) -> None:
        by_name: dict[str, dict[Role, Native]] = {}
        for body in filter(is_movable, bodies):
            by_name.setdefault(body["metadata"]["name"], {})[role_of(body)] = body
        for pools in by_name.values():
            groups = {role: self._group_of(body) for role, body in pools.items()}
            sizes = {role: body["spec"]["replicas"] for role, body in pools.items()}
            if not (move := move_towards(sizes, {role: group.present() for role, group in groups.items()})):
                continue
            source = groups[move.source]
            ready = await self._cheapest_first(source.ready() if move.ready else [], pools[move.source])
            unready = [pod for pod in source.staying() if not condition(pod, "Ready")]
            for pod in (*ready[: move.ready], *unready[: move.unready]):
                if await self._patch(pod["name"], labels={names.COMPONENT: move.target.value}):
                    source.pods.remove(pod)
                    groups[move.target].pods.append(pod)

    async def _mark_cheapest_to_lose(self, body: Native) -> None:
        """A ReplicaSet removes pending and starting pods first, and then those of the lowest cost."""
        group, size = self._group_of(body), body["spec"]["replicas"]
        ready = [pod for pod in group.ready() if pod["name"] not in self._dismissed]
        if not 0 < size < min(len(ready), group.replicas + group.number(names.SURGE)):
            return
        outdated = group.outdated(pod_annotations(body).get(RUNNING, ""))
        in_order = sorted(await self._cheapest_first(ready, body), key=lambda pod: pod not in outdated)
        for pod in in_order[: len(ready) - size]:
            self._dismissed.add(pod["name"])
            if DELETION_COST not in pod["annotations"]:
                await self._patch(pod["name"], annotations={DELETION_COST: "-1"})

    async def _cheapest_first(self, pods: list[Native], body: Native) -> list[Native]:
        labels = body["spec"]["selector"]["matchLabels"]
        loses_cache = Role(labels[names.COMPONENT]).prefills and labels[names.MODEL] not in self._sharing
        urls = (pod_url(pod, PORTS.system) for pod in pods)
        losses = await asyncio.gather(*(self._probes.cost_of_losing(url, loses_cache=loses_cache) for url in urls))
        return [pods[index] for index in sorted(range(len(pods)), key=losses.__getitem__)]

    def _as_applied(self, body: Native) -> Iterator[tuple[Native, Group]]:
        group = self._group_of(body)
        if not spans_nodes(body):
            yield body, group
            return
        timeout_s = self._settings.placement_timeout
        for one, worker in for_each_worker(body, [*group.pods, *group.lost], self._dismissed, self._now_s, timeout_s):
            yield one, Group(worker["deployment"], worker["members"]) if worker else Group()

    async def _tell_members_their_places(self, bodies: list[Native]) -> None:
        for worker in (pod for body in filter(spans_nodes, bodies) for pod in self._group_of(body).staying()):
            for name, place in missing_places(worker):
                await self._patch(name, annotations={PLACE: place})

    def _group_of(self, body: Native) -> Group:
        labels = body["spec"]["selector"]["matchLabels"]
        revision = self._running[labels.get(names.MODEL, "")][labels.get(names.REVISION, "")]
        if names.COMPONENT in labels:
            return revision[labels[names.COMPONENT]]
        return Group(revision[Role.DECODE].deployment, [pod for role in MOVABLE for pod in revision[role].pods])

    async def _patch(self, name: str, **metadata: Native) -> bool:
        with suppress(ApiError):
            self._cache.pods.remember(await asyncio.to_thread(self._api.patch, "Pod", name, {"metadata": metadata}))
            return True
        return False
