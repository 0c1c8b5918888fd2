"""The Kubernetes backend: every controller observes, and the leader reconciles."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from orchestrator.backends.base import ObservedState
from orchestrator.backends.certificates import Certificates
from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import CONFLICT, NOT_FOUND, Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.backends.kubernetes.commits import CommitFinder
from orchestrator.backends.kubernetes.gateway import GATEWAY, trusting
from orchestrator.backends.kubernetes.in_place import InPlace
from orchestrator.backends.kubernetes.lease import Lease
from orchestrator.backends.kubernetes.names import bare_object, with_metadata
from orchestrator.backends.kubernetes.objects import DesiredState, model_objects
from orchestrator.backends.kubernetes.placer import Placer
from orchestrator.backends.kubernetes.pods import HTTP_PORT
from orchestrator.backends.kubernetes.reconciler import Events, Reconciler
from orchestrator.backends.kubernetes.revisions import (
    TRUSTED,
    Group,
    Running,
    condition,
    gather,
    problems_of,
)
from orchestrator.backends.kubernetes.secrets import Secrets
from orchestrator.backends.kubernetes.serving import (
    Phase,
    given_up_for,
    phase_of,
    pod_url,
    serving_of,
)
from orchestrator.backends.kubernetes.specs import Specs
from orchestrator.backends.kubernetes.state import ConfigMapStateStore, StateConfigMap
from orchestrator.backends.kubernetes.stuck_frontends import StuckFrontends
from orchestrator.backends.kubernetes.successors import Nodes, with_evictions_held
from orchestrator.backends.kubernetes.workloads import Workloads
from orchestrator.backends.probes import Probes
from orchestrator.backends.upgrade import given_up_message
from orchestrator.errors import TrimtabError
from orchestrator.scaling.decision import Decision
from orchestrator.spec.kubernetes import Native

# After an outage Dynamo's watches back off, and its routers would go on sending to a worker that has left.
_SETTLING_S = 75
_MAX_PUBLISHED_CHARACTERS = 20_000
_NO_STORAGE = (
    "Its claim needs a storage class. If the cluster has no default one, give it one, or name a PostgreSQL of your own "
    "in kubernetes.databaseSecret"
)
_IPV6 = "Pods have IPv6 addresses first, and frontends and the gateway listen on IPv4 only"


class KubernetesBackend:
    def __init__(self, api: Api, release: names.Release, pod_name: str, probes: Probes) -> None:
        self._api, self._release, self._pod_name, self._probes = api, release, pod_name, probes
        self._cache, self._specs, self._commits = Cache(api, release), Specs(api, release), CommitFinder()
        self.lease = Lease(api, partial(self._blank, "coordination.k8s.io/v1", "Lease", "leader"), pod_name)
        self._state = StateConfigMap(api, self._cache, partial(self._blank, "v1", "ConfigMap", "state"), self._leads)
        self.state_store = ConfigMapStateStore(
            api, release, self._state, partial(self._blank, "v1", "ConfigMap"), self._leads
        )
        self._events = Events(api, self._cache, release)
        self._reconciler = Reconciler(api, self._cache, self._events, self._leads)
        self._secrets, self._in_place = (
            Secrets(api, release, partial(self._blank, "v1", "Secret")),
            InPlace(api, self._cache),
        )
        self.gateway_problems: Callable[[], list[str]] = list  # which the control loop finds
        self._nodes, self._stuck_frontends = Nodes(api), StuckFrontends()
        self._published = {"spec": "", "phase": ""}
        self._running: Running = {}
        self._problems: dict[str, str] = {}  # as of the last look
        self._of_last_pass: dict[str, str] = {}
        self._told: str | None = None

    def close(self) -> None:
        self._cache.close()
        self._nodes.follow(False)
        self.lease.release()

    def why_unready(self) -> str | None:
        return self._cache.problem or self.lease.problem

    def published(self) -> dict[str, str]:
        """For the chart's gate, which knows its spec by Helm's `sha256sum`."""
        return self._published

    def certificates(self) -> Certificates:
        return self._secrets.certificates

    def database_url(self) -> str:
        """Raises a `TrimtabError` that says why there is no database."""
        for pod in self._cache.pods.snapshot().values():
            if pod["labels"].get(names.COMPONENT) == "database" and condition(pod, "PodScheduled") is False:
                raise TrimtabError(f"{pod['name']} is pending ({pod['conditions']['PodScheduled'][1]}). {_NO_STORAGE}")
        if not self._secrets.database_url:
            raise TrimtabError(self._secrets.why_no_database)
        return self._secrets.database_url

    async def look(self) -> ObservedState:
        if not self._leads():
            self._reconciler.forget()
            self._of_last_pass = {}
        self._state.refresh()
        desired = await self._desired_state()
        self._nodes.follow(desired.spec.kubernetes.watch_nodes)
        self._running = gather(self._reconciler.deployments(), self._cache.pods.snapshot().values(), time.time())
        await asyncio.to_thread(self._follow_secrets, desired)
        spec, self._problems = desired.spec, self._find_problems(desired)
        services = self._cache.reconciled["Service"].snapshot()
        fleet = {
            name: serving_of(spec.public_name(name), spec.models[name], objects, self._running[objects.base], services)
            for name, objects in desired.models.items()
        }
        gateways = {pod["name"]: pod_url(pod, HTTP_PORT) for pod in self._gateways().ready()}
        is_settled, keys = self._is_settled(), self._secrets.keys
        return ObservedState(spec, fleet, self._problems, self._leads(), is_settled, gateways, keys)

    async def resize(self, decision: Decision) -> None:
        if not (desired := self._specs.desired) or not self._leads():
            return
        workloads = await self._workloads(desired, decision)
        gateway = trusting(desired.gateway, self._secrets.mark)
        placer = Placer(self._api, self._cache, self._probes, desired, self._running, time.time())
        groups = await placer.carry_out([gateway, *workloads.bodies], self._nodes.notices(), workloads.free_gpus)
        deployments = await asyncio.to_thread(self._in_place.carried_out, groups)
        services = self._cache.reconciled["Service"].snapshot()
        shared = [self._with_a_ready_backend(body, services) for body in desired.shared_objects()]
        if self._nodes.are_watched:
            shared = [with_evictions_held(body, placer.evictable) for body in shared]
        await self._reconciler.reconcile([*shared, *deployments])
        await self._replace_stuck_frontends()
        self._of_last_pass = workloads.problems | placer.problems | self._in_place.problems
        is_applied, has_faults = not self._reconciler.problems, bool(self.gateway_problems())
        phase = phase_of(desired, self._running, gateway, is_applied=is_applied, has_faults=has_faults)
        await asyncio.to_thread(self._publish, phase)

    async def announce(self, text: str, *, is_warning: bool) -> None:
        if self._leads():
            reason = "Attention" if is_warning else "Decided"
            await asyncio.to_thread(self._events.record, reason, text, is_warning=is_warning)

    async def _desired_state(self) -> DesiredState:
        offered = self._cache.spec.snapshot().get(self._release.own("spec"), {}).get("data", {}).get("spec")
        await asyncio.to_thread(self._specs.consider, offered, self._state.data.get("spec"))
        # The control loop tells of every other problem, but only as the leader, and with a spec.
        untold = self.lease.problem or (self._specs.problem if self._leads() and not self._specs.desired else None)
        if untold and untold != self._told:
            logging.warning(untold)
            await asyncio.to_thread(self._events.record, "Attention", untold, is_warning=True)
        self._told = untold
        if self._specs.desired:
            return self._specs.desired
        if self._leads():
            self._problems = {"spec": str(self._specs.problem)}
            await asyncio.to_thread(self._publish, Phase.REFUSED)
        raise TrimtabError(self._specs.problem)

    def _follow_secrets(self, desired: DesiredState) -> None:
        marks = {pod["annotations"].get(TRUSTED, "") for pod in self._gateways().pods}
        self._secrets.follow_certificates(marks, leads=self._leads())
        self._secrets.follow_keys(desired.spec.gateway.keys_secret, leads=self._leads())
        self._secrets.follow_database(desired.spec.kubernetes.database_secret, leads=self._leads())
        if any(model.shard_sizes for model in desired.spec.models.values()):
            with suppress(ApiError):  # the next pass tries again
                self._secrets.follow_password(names.SHARED_CACHE, leads=self._leads())

    async def _replace_stuck_frontends(self) -> None:
        for pod in self._stuck_frontends.to_replace(self._running, time.monotonic()):
            with suppress(ApiError):  # a later pass tries again
                self._cache.pods.remember(await asyncio.to_thread(self._api.delete, "Pod", pod["name"], pod["uid"]))
                logging.warning(message := f"{pod['name']} has not found the ready workers, and is replaced")
                await self.announce(message, is_warning=True)

    def _gateways(self) -> Group:
        return self._running[""][""][GATEWAY]

    def _with_a_ready_backend(self, body: Native, services: dict[str, Native]) -> Native:
        """A Service that leads to serving frontends is not turned to the gateway before that is ready."""
        seen = services.get(body["metadata"]["name"]) if body["kind"] == "Service" else None
        selector = seen and seen["is_ours"] and seen["spec"].get("selector")
        if selector and selector.get(names.COMPONENT) == names.FRONTEND and not self._gateways().ready():
            return body | {"spec": body["spec"] | {"selector": selector}}
        return body

    def _find_problems(self, desired: DesiredState) -> dict[str, str]:
        found = {"spec": self._specs.problem, "lease": self.lease.problem, "nodes": self._nodes.problem}
        found |= {**self._reconciler.problems, **self._of_last_pass, **self._secrets.problems}
        for name, objects in desired.models.items():
            newest = self._running[objects.base].get(objects.revision, {})
            found[f"source of {name}"] = self._commits.problem(objects.revision, newest, desired.spec.models[name])
            if cause := given_up_for(desired, newest):
                found[f"upgrade of {name}"] = given_up_message(name, cause)
        for revisions in self._running.values():
            for group in (group for revision in revisions.values() for group in revision.values()):
                found |= problems_of(group)
        if ":" in (self._cache.pods.snapshot().get(self._pod_name, {}).get("ip") or ""):
            found["network"] = _IPV6
        return {about: problem for about, problem in found.items() if problem}

    async def _workloads(self, desired: DesiredState, decision: Decision) -> Workloads:
        # A gateway without certificates cannot hear of new frontends, so the old ones must outlast it.
        gateways = self._gateways()
        is_heard = bool(gateways.ready()) and all(TRUSTED in pod["annotations"] for pod in gateways.pods)
        workloads = Workloads(self._release, desired, self._running, time.time(), self._is_settled() and is_heard)
        for name, objects in desired.models.items():
            newest, model = self._running[objects.base][objects.revision], desired.spec.models[name]
            commits = await asyncio.to_thread(self._commits.commits_of, objects.revision, newest, model)
            if commits is None:
                workloads.keep(objects.base)
            else:
                pinned = model_objects(self._release, desired.spec, name, commits) if commits else objects
                workloads.serve(name, pinned, decision)
        for base in self._running.keys() - {"", *(objects.base for objects in desired.models.values())}:
            workloads.remove(base)
        return workloads

    def _publish(self, phase: Phase) -> None:
        problems = "\n".join([*self._problems.values(), *self.gateway_problems()])[:_MAX_PUBLISHED_CHARACTERS]
        phase = Phase.REFUSED if self._specs.problem else phase
        accepted = {"spec": self._specs.accepted} if self._specs.accepted else {}
        self._published = {"spec": hashlib.sha256(self._specs.accepted.encode()).hexdigest(), "phase": phase}
        for about, write in (
            ("The leader's label", self._label_the_leader),
            ("The release's state", partial(self._state.write, phase=phase, problems=problems, **accepted)),
        ):
            try:
                write()
            except ApiError as error:
                if error.status not in (NOT_FOUND, CONFLICT):  # for which the cache was behind
                    self._of_last_pass[about] = f"{about} cannot be written: {error}"

    def _label_the_leader(self) -> None:
        """The control API's Service selects it."""
        for name, pod in self._cache.pods.snapshot().items():
            if (names.LEADER in pod["labels"]) != (name == self._pod_name) and self._leads():
                logging.info("%s %s", name, "leads" if name == self._pod_name else "no longer leads")
                self._patch_pod(name, labels={names.LEADER: "true" if name == self._pod_name else None})

    def _patch_pod(self, name: str, **metadata: Native) -> None:
        self._cache.pods.remember(self._api.patch("Pod", name, {"metadata": metadata}))

    def _blank(self, api_version: str, kind: str, suffix: str) -> Native:
        if not (owners := self._cache.owners()):
            raise ApiError("the release is being uninstalled")
        common = self._specs.desired.spec.common_labels if self._specs.desired else {}
        blank = bare_object(
            self._release, api_version, kind, self._release.own(suffix), common | self._release.labels()
        )
        return with_metadata(blank, ownerReferences=owners)

    def _leads(self) -> bool:
        return self.lease.is_held

    def _is_settled(self) -> bool:
        return time.monotonic() - self._cache.pods.failed_s > _SETTLING_S
