"""Sums up what runs: each model's pools for the control loop, and the release's phase for `kubectl wait`."""

from collections.abc import Mapping
from dataclasses import replace
from enum import StrEnum

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.commits import commits_in
from orchestrator.backends.kubernetes.gateway import GATEWAY
from orchestrator.backends.kubernetes.in_place import pod_annotations
from orchestrator.backends.kubernetes.names import BATCH, FRONTEND
from orchestrator.backends.kubernetes.objects import DesiredState, ModelObjects
from orchestrator.backends.kubernetes.pods import HTTP_PORT, PORTS
from orchestrator.backends.kubernetes.revisions import (
    RUNNING,
    Group,
    Revision,
    Running,
    attempt_of,
    is_in_use,
)
from orchestrator.backends.upgrade import as_one_pool
from orchestrator.pools import Serving, Worker
from orchestrator.shared.addresses import http_url
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.model import Model


def pod_url(pod: Native, port: int) -> str:
    return http_url(pod["ip"], port)


def serving_of(
    public_name: str,
    model: Model,
    objects: ModelObjects,
    revisions: Mapping[str, Revision],
    services: Mapping[str, Native],
) -> Serving:
    pools, workers, waits_for = {}, {}, {}
    for role, pool in model.pools.by_role().items():
        groups = [revision[role] for revision in revisions.values() if role in revision]
        newest = revisions.get(objects.revision, {}).get(role, Group())
        if len(revisions) == 1 and newest.replicas == newest.wanted:
            pools[role] = newest.counts()
        else:
            wanted = next((group.wanted for group in [newest, *groups] if group.wanted is not None), pool.initial_size)
            pools[role] = as_one_pool([group.counts() for group in groups], wanted)
        each_node_serves = pool.data_parallel > 1 and model.engine.kind is not EngineKind.MOCK
        workers[role] = [
            Worker(
                pod["name"],
                pod_url(pod, PORTS.system),
                pod_url(pod, PORTS.cache_stats) if model.cache_of(role) else None,
            )
            for group in groups
            for worker in group.ready()
            for pod in (worker.get("members", [worker]) if each_node_serves else [worker])
        ]
        if cause := next(filter(None, (group.waits_for() for group in [newest, *groups])), None):
            waits_for[role] = cause
    live, batch = (
        [pod_url(pod, HTTP_PORT) for revision in revisions.values() for pod in revision[component].ready()]
        for component in (FRONTEND, BATCH)
    )
    namespaces = [names.dynamo_namespace(objects.base, name) for name in revisions if is_in_use(revisions[name])]
    versions = commits_in(revisions.get(objects.revision, {})) or {}
    serving = Serving(namespaces, live, pools, workers, [public_name, *model.adapters], batch, versions=versions)
    found = {part: services.get(name, {}).get("spec", {}).get("clusterIP") for part, name in objects.services.items()}
    urls = {part: http_url(address, HTTP_PORT) for part, address in found.items() if address}
    return replace(serving, waits_for=waits_for, frontend_service=urls.get(FRONTEND), batch_service=urls.get(BATCH))


class Phase(StrEnum):
    REFUSED = "Refused"  # the newest spec is not the one in force
    FAILED = "Failed"  # a revision was given up
    PROGRESSING = "Progressing"
    DEGRADED = "Degraded"  # all runs, but the gateway does not serve its clients
    SERVING = "Serving"


def phase_of(desired: DesiredState, running: Running, gateway: Native, *, is_applied: bool, has_faults: bool) -> Phase:
    models = [(objects, running[objects.base]) for objects in desired.models.values()]
    if any(given_up_for(desired, revisions.get(objects.revision, {})) for objects, revisions in models):
        return Phase.FAILED
    has_gateway = _is_up_to_date(running[""][""][GATEWAY], gateway)
    if not (is_applied and has_gateway and all(_only_the_newest_serves(*model) for model in models)):
        return Phase.PROGRESSING
    return Phase.DEGRADED if has_faults else Phase.SERVING


def _is_up_to_date(group: Group, body: Native) -> bool:
    return bool(group.ready() or group.wanted == 0) and not group.outdated(pod_annotations(body)[RUNNING])


def given_up_for(desired: DesiredState, newest: Revision) -> str | None:
    attempt = attempt_of(newest)
    return attempt.given_up_for if attempt and attempt.spec == desired.digest else None


def _only_the_newest_serves(objects: ModelObjects, revisions: dict[str, Revision]) -> bool:
    olds = (group for label, old in revisions.items() if label != objects.revision for group in old.values())
    newest = revisions.get(objects.revision, {})
    parts = ((newest.get(part, Group()), body) for part, body in objects.deployments.items())
    return all(_is_up_to_date(*part) for part in parts) and not any(map(Group.staying, olds))
