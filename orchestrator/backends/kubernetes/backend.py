"""The Kubernetes backend: it adopts what runs, and the leader alone changes it."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from orchestrator.backends.base import ObservedState
from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.backends.kubernetes.commits import CommitFinder
from orchestrator.backends.kubernetes.lease import Lease
from orchestrator.backends.kubernetes.mirror import Mirror
from orchestrator.backends.kubernetes.objects import Blueprint, model_objects
from orchestrator.backends.kubernetes.parts import bare_object
from orchestrator.backends.kubernetes.pools import carry_out, serving_of, side_of
from orchestrator.backends.kubernetes.revisions import GPUS, Revision, gather
from orchestrator.backends.kubernetes.specs import Specs
from orchestrator.backends.kubernetes.upgrade import next_step, retire
from orchestrator.backends.kubernetes.writer import Writer
from orchestrator.backends.probes import Probes
from orchestrator.errors import TrimtabError
from orchestrator.scaling.decision import Decision

_KINDS = ("Pod", "Deployment", "Service", "PodDisruptionBudget", "ConfigMap")
# After an outage Dynamo's watches back off, and its routers would go on sending to a worker that has left.
_SETTLING_S = 75
_STUCK = "the upgrade needs room for one more worker in each pool; raise gpuBudget"


class KubernetesBackend:
    def __init__(self, api: Api, release: names.Release, pod_name: str, probes: Probes) -> None:
        if not (chart := api.get("ConfigMap", release.own("spec"))):
            raise ApiError(f"the ConfigMap {release.own('spec')} does not exist")
        self._release, self._pod_name, self._probes = release, pod_name, probes
        self._mirrors = {kind: Mirror(api, kind, release.selector) for kind in _KINDS}
        self._writer = Writer(api, self._mirrors, release, chart["metadata"]["uid"])
        self._specs = Specs(api, release)
        blank = bare_object(release, "coordination.k8s.io/v1", "Lease", release.own("leader"), release.labels())
        self.lease = Lease(api, self._writer.owned(blank), pod_name)
        self._commits = CommitFinder()
        self._running: dict[str, dict[str, Revision]] = {}
        self._stuck: dict[str, str | None] = {}
        self._told: str | None = None

    async def look(self) -> ObservedState:
        blueprint = await self._blueprint()
        self._running = gather(*(self._mirrors[kind].snapshot().values() for kind in ("Deployment", "Pod")))
        fleet, problems = {}, {"spec": self._specs.problem} if self._specs.problem else {}
        for name, objects in blueprint.models.items():
            revisions = self._running[objects.base]
            fleet[name] = serving_of(blueprint.spec.public_name(name), blueprint.spec.models[name], objects, revisions)
            troubles = (group.trouble() for revision in revisions.values() for group in revision.values())
            if trouble := self._stuck.get(name) or next(filter(None, troubles), None):
                problems[f"model {name}"] = trouble
            newest = revisions.get(objects.revision, {})
            if loose := self._commits.problem(objects.revision, newest, blueprint.spec.models[name]):
                problems[f"source of {name}"] = loose
        return ObservedState(
            blueprint.spec, fleet, self._state().get("controller"), problems, self.lease.is_held, self._is_settled()
        )

    async def resize(self, decision: Decision) -> None:
        blueprint = self._specs.blueprint
        if not blueprint or not self.lease.is_held:
            return
        await asyncio.to_thread(self._keep_house, blueprint)
        groups = [
            group for model in self._running.values() for revision in model.values() for group in revision.values()
        ]
        held = sum((group.replicas + group.counts().draining) * group.annotation(GPUS) for group in groups)
        free_gpus = (blueprint.spec.gpu_budget or math.inf) - held
        for name in blueprint.models:
            free_gpus = await self._resize_model(blueprint, name, decision, free_gpus)
        for base in self._running.keys() - {objects.base for objects in blueprint.models.values()}:
            for revision in self._running[base].values():
                side = side_of(revision, {})
                await carry_out(retire(side), side, revision, {}, self._writer, self._probes)

    async def store(self, state: str) -> None:
        await asyncio.to_thread(self._store, controller=state)

    async def announce(self, text: str, *, is_warning: bool) -> None:
        if self.lease.is_held:
            await asyncio.to_thread(
                self._writer.event, "Attention" if is_warning else "Decided", text, is_warning=is_warning
            )

    async def _blueprint(self) -> Blueprint:
        if not (chart := self._mirrors["ConfigMap"].snapshot().get(self._release.own("spec"))):
            raise ApiError("the release is being uninstalled")
        await asyncio.to_thread(self._specs.consider, chart["data"]["spec"], self._state().get("spec"))
        if self._specs.blueprint:
            return self._specs.blueprint
        if self.lease.is_held and self._told != self._specs.problem:
            self._told = self._specs.problem
            await self.announce(str(self._told), is_warning=True)
        raise TrimtabError(self._specs.problem)

    async def _resize_model(self, blueprint: Blueprint, name: str, decision: Decision, free_gpus: float) -> float:
        objects, model = blueprint.models[name], blueprint.spec.models[name]
        revisions, pools = self._running[objects.base], model.pools.by_role()
        commits = await asyncio.to_thread(
            self._commits.commits_of, objects.revision, revisions[objects.revision], model
        )
        if commits is None:
            return free_gpus
        objects = model_objects(self._release, blueprint.spec, name, commits)
        wanted = {key.role: pool.desired for key, pool in decision.items() if key.model == name}
        olds = [
            revision
            for label, revision in revisions.items()
            if label != objects.revision and any(group.deployment for group in revision.values())
        ]
        new = side_of(revisions[objects.revision], wanted, {role.value: pool.gpus for role, pool in pools.items()})
        sides = [side_of(old, wanted) for old in olds]
        step = next_step(new, sides, blueprint.spec.kubernetes.frontend.replicas, free_gpus)
        self._stuck[name] = _STUCK if step.is_stuck else None
        await carry_out(step.new, new, revisions[objects.revision], objects.deployments, self._writer, self._probes)
        for move, side, old in zip(step.old, sides, olds, strict=True) if self._is_settled() else ():
            await carry_out(move, side, old, {}, self._writer, self._probes)
        return step.free_gpus

    def _is_settled(self) -> bool:
        return time.monotonic() - self._mirrors["Pod"].failed_s > _SETTLING_S

    def _keep_house(self, blueprint: Blueprint) -> None:
        """All but the Deployments' sizes."""
        self._store(spec=str(self._specs.accepted))
        self._wear_the_leaders_label()
        bodies = blueprint.objects()
        for body in bodies:
            if names.REVISION not in body["metadata"]["labels"]:
                self._writer.ensure(body)
        for kind in ("Service", "PodDisruptionBudget", "Deployment"):
            wanted = {body["metadata"]["name"] for body in bodies if body["kind"] == kind}
            self._writer.prune(kind, wanted | self._deployments_in_use() if kind == "Deployment" else wanted)

    def _deployments_in_use(self) -> set[str]:
        revisions = [revision.values() for model in self._running.values() for revision in model.values()]
        in_use = [groups for groups in revisions if any(group.replicas or group.pods for group in groups)]
        return {group.deployment["name"] for groups in in_use for group in groups if group.deployment}

    def _wear_the_leaders_label(self) -> None:
        """The control API's Service selects it."""
        for name, pod in self._mirrors["Pod"].snapshot().items():
            if (names.LEADER in pod["labels"]) != (name == self._pod_name):
                logging.info("%s %s", name, "leads" if name == self._pod_name else "no longer leads")
                label = {names.LEADER: "true" if name == self._pod_name else None}
                self._writer.patch("Pod", name, {"metadata": {"labels": label}})

    def _state(self) -> Mapping[str, Any]:
        state = self._mirrors["ConfigMap"].snapshot().get(self._release.own("state"))
        return (state and state["data"]) or {}

    def _store(self, **changes: str) -> None:
        name = self._release.own("state")
        if name not in self._mirrors["ConfigMap"].snapshot():
            self._writer.ensure(bare_object(self._release, "v1", "ConfigMap", name, self._release.labels()))
        if not changes.items() <= self._state().items():
            self._writer.patch("ConfigMap", name, {"data": changes})
