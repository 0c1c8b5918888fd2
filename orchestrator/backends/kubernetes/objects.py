"""Turns a spec into the objects that it asks for, and says what Pod Security would make of them. No I/O."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.gateway import GATEWAY, gateway_deployment, gateway_objects, gateway_pod
from orchestrator.backends.kubernetes.in_place import marked
from orchestrator.backends.kubernetes.names import (
    BATCH,
    FRONTEND,
    Release,
    deployment,
    disruption_budget,
    labelled,
    service,
)
from orchestrator.backends.kubernetes.pods import HTTP_PORT, PORTS, frontend_pod, site_of, worker_pod
from orchestrator.backends.kubernetes.revisions import COMMITS
from orchestrator.backends.kubernetes.roles import joined
from orchestrator.backends.kubernetes.security import needed_level
from orchestrator.backends.kubernetes.shared_cache import shard_objects, shard_pod
from orchestrator.backends.kubernetes.spanning import across_nodes, for_each_worker, spans_nodes
from orchestrator.backends.kubernetes.template import merged
from orchestrator.errors import InputError
from orchestrator.launch.identity import at_rest, identity_in_pods
from orchestrator.pools import MOVABLE, Role
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.document import Document
from orchestrator.spec.kubernetes import Native, Pod
from orchestrator.spec.load import check_document
from orchestrator.spec.model import Model, Spec

_UNLOCKED = "RDMA pins memory; unless the nodes' container runtime lifts the memlock limit, set lockMemory: true"
_DISCOVERABLE = {"nvidia.com/dynamo-discovery-backend": "kubernetes", "nvidia.com/dynamo-discovery-enabled": "true"}


def review_pods(document: Document, spec: Spec) -> list[str]:
    """Returns remarks, and raises errors."""
    if (exposure := spec.gateway.exposure) and not spec.gateway.may_face_a_network:
        advice = "set gateway.keysSecret, or gateway.anonymous: true if that is meant"
        raise InputError(f"{document.locate(('gateway', exposure))}: anyone could use the API; {advice}")
    for place, patched in ((("pod",), spec.kubernetes.pod), (("controller", "pod"), spec.kubernetes.controller.pod)):
        try:
            merged({}, patched.patch)
        except ValueError as error:
            raise InputError(f"{document.locate(('kubernetes', *place))}: {error}") from None
    remarks = []
    if label := next((label for label in names.SELECTORS if label in spec.common_labels), None):
        remarks.append(f"note: {document.locate(('commonLabels', label))}: trimtab keeps its own value of this label")
    for path, pod, template in _pods(spec):
        try:
            needed = needed_level(template()["spec"])
        except ValueError as error:
            raise InputError(f"{document.locate(path)}: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{document.locate(path)}: a part of it does not have the shape that it has in a Pod"
            ) from None
        if needed:
            remarks.append(f"note: {document.locate(path[:-1])}: needs Pod Security `{needed[0]}`, for {needed[1]}")
        if any("rdma" in resource or "efa" in resource for resource in pod.resources) and not pod.lock_memory:
            remarks.append(f"warning: {document.locate((*path, 'resources'))}: {_UNLOCKED}")
    return list(dict.fromkeys(remarks))


def _pods(spec: Spec) -> Iterator[tuple[tuple[str, ...], Pod, Callable[[], Native]]]:
    for name, model in spec.models.items():
        site = site_of(names.ANY_RELEASE, spec, name)
        for role, pool in model.pools.by_role().items():
            yield (
                ("models", name, "pools", role, "pod"),
                pool.pod,
                partial(worker_pod, names.ANY_RELEASE, site, role, spec),
            )
        if model.shard_sizes:
            shard = partial(shard_pod, names.ANY_RELEASE, spec, name)
            yield ("kubernetes", "sharedCache", "pod"), spec.kubernetes.shared_cache.pod, shard
        frontend = spec.kubernetes.frontend.pod
        yield ("kubernetes", "frontend", "pod"), frontend, partial(frontend_pod, names.ANY_RELEASE, site, spec)
    yield ("gateway", "pod"), spec.gateway.pod, partial(gateway_pod, names.ANY_RELEASE, spec)


@dataclass(frozen=True)
class ModelObjects:
    base: str
    revision: str
    deployments: dict[str, Native]  # by component, at their initial sizes
    others: list[Native]  # shared by all revisions
    services: dict[str, str]  # the names of those that lead past the gateway, by the frontends' component

    def all(self) -> list[Native]:
        bodies = list(self.others)
        for body in joined(self.deployments.values()):
            bodies += [one for one, _ in for_each_worker(body, [])] if spans_nodes(body) else [body]
        return bodies


def model_objects(release: Release, spec: Spec, name: str, commits: Mapping[str, str] | None = None) -> ModelObjects:
    """`commits` replace the sources in the pods, and leave the revision as it is."""
    base = release.base(name)
    # It is one for all pools, so that workers which may not understand each other never pair.
    revision = identity_in_pods(spec, name).label
    resting = _deployments(release, at_rest(spec, [name]), name, revision, {})
    deployments = {
        component: labelled(marked(body, resting[component]), spec.common_labels)
        for component, body in _deployments(release, spec, name, revision, commits or {}).items()
    }
    if spec.models[name].role_change:  # the marks too must be those of one template
        deployments[Role.DECODE]["spec"]["template"] = deployments[Role.PREFILL]["spec"]["template"]
    for body in deployments.values() if commits else ():
        body["metadata"].setdefault("annotations", {})[COMMITS] = json.dumps(commits, sort_keys=True)
    inner = {part: release.inner_service(name, part, spec.models) for part in ("discovery", FRONTEND, BATCH)}
    discovery = service(release, inner["discovery"], release.labels(base), "system", PORTS.system)
    discovery["metadata"]["labels"] |= _DISCOVERABLE
    discovery["spec"]["clusterIP"] = "None"
    front = service(release, base, release.labels(base), "http", HTTP_PORT)
    front["spec"]["selector"] = release.labels(component=GATEWAY)
    services = {part: inner[part] for part in (FRONTEND, BATCH) if part in deployments}
    others = [
        front,
        discovery,
        *(service(release, services[part], release.labels(base, part), "http", HTTP_PORT) for part in services),
        *(disruption_budget(release, f"{base}-{part}", release.labels(base, part)) for part in deployments),
        *shard_objects(release, spec, name),
    ]
    return ModelObjects(base, revision, deployments, [labelled(body, spec.common_labels) for body in others], services)


def _deployments(
    release: Release, spec: Spec, name: str, revision: str, commits: Mapping[str, str]
) -> dict[str, Native]:
    model, base, site = spec.models[name], release.base(name), site_of(release, spec, name)
    source = commits.get(site.model_path, site.model_path)
    namespace = names.dynamo_namespace(base, revision)
    site = replace(site, namespace=namespace, model=model.with_part_sources(commits), model_path=source)
    pools = model.pools.by_role()
    templates = {role.value: (worker_pod(release, site, role, spec), pool.initial_size) for role, pool in pools.items()}
    templates[FRONTEND] = (frontend_pod(release, site, spec), spec.kubernetes.frontend.replicas)
    if model.batch:
        templates[BATCH] = (templates[FRONTEND][0], 1)
    bodies = {}
    for component, (template, replicas) in templates.items():
        labels, word = release.labels(base, component) | {names.REVISION: revision}, component
        if model.role_change and component in MOVABLE:
            labels, word = labels | {names.MOVABLE_WORKER: "true"}, "worker"
        bodies[component] = deployment(release, f"{base}-{word}-{revision}", labels, template, replicas)
    for role, pool in pools.items():
        if pool.nodes > 1:
            bodies[role] = across_nodes(bodies[role], pool.nodes, spec.kubernetes.gang)
    return bodies


@dataclass(frozen=True)
class DesiredState:
    spec: Spec
    models: dict[str, ModelObjects]
    gateway: Native  # its Deployment
    beside_gateway: list[Native]
    remarks: list[str]
    digest: str

    def shared_objects(self) -> list[Native]:
        """All but the Deployments of revisions and of the gateway."""
        return [*(body for model in self.models.values() for body in model.others), *self.beside_gateway]

    def objects(self) -> list[Native]:
        return [*(body for model in self.models.values() for body in model.all()), *self.beside_gateway, self.gateway]


def desired_state(document: Document, release: Release) -> DesiredState:
    # Without the models' configurations: whether the hub answers must never decide what a pod looks like.
    checked = check_document(document, None)
    if checked.spec.gateway.keys_file and not checked.spec.gateway.keys_secret:
        raise InputError(f"{document.locate(('gateway', 'keysFile'))}: on Kubernetes the keys come from keysSecret")
    for name, model in checked.spec.models.items():
        simulated = model.simulated if model.engine.kind is EngineKind.MOCK else None
        if simulated and simulated.gpu:
            place = document.locate(("models", name, "simulated", "gpu"))
            raise InputError(f"{place}: mock pods cannot use this; mount a file and set simulated.profile")
        paths: dict[tuple[str, ...], Any] = {
            ("source",): _relative(model.source),
            **{("vision", "projectors", key): _relative(source) for key, source in model.vision.projectors.items()},
            **{("adapters", key): _relative(source) for key, source in model.adapters.items()},
            ("speculation", "draft"): model.speculation and _relative(model.speculation.draft or ""),
            ("chatTemplate",): model.chat_template,
            ("cache", "disk", "path"): model.cache and model.cache.disk and model.cache.disk.path,
            ("cache", "shared", "path"): model.shared_cache and model.shared_cache.path,
            ("simulated", "tokenizer"): simulated and _relative(simulated.tokenizer or ""),
            ("simulated", "profile"): simulated and simulated.profile,
        }
        for key, path in paths.items():
            if path and not path.is_absolute():
                raise InputError(f"{document.locate(('models', name, *key))}: in a pod, a path must start with /")
        if fault := _shared_cache_fault(model):
            raise InputError(f"{document.locate(('models', name, 'cache', 'shared'))}: {fault}")
    remarks = review_pods(document, checked.spec)
    models = {name: model_objects(release, checked.spec, name) for name in checked.spec.models}
    bodies = [gateway_deployment(release, checked.spec), *gateway_objects(release, checked.spec)]
    gateway, *beside = (labelled(body, checked.spec.common_labels) for body in bodies)
    return DesiredState(
        checked.spec, models, gateway, beside, [*checked.remarks, *remarks], names.digest(checked.spec.to_json(), 16)
    )


def _shared_cache_fault(model: Model) -> str | None:
    if not (shared := model.shared_cache):
        return None
    if urlsplit(shared.url or "").password:
        return "the url's password would be open to all who can read a ConfigMap; move it to passwordSecret"
    pod = next(pool.pod for role, pool in model.pools.by_role().items() if role.prefills)
    mounted = (str(mount.get("mountPath")) for mount in pod.volume_mounts)
    if shared.path and not (shared.claim or any(map(shared.path.is_relative_to, mounted))):
        return (
            "each pod would have a folder of its own; set claim, or mount the folder with the pool's pod.volumeMounts"
        )
    return None


def _relative(source: str) -> Path | None:
    return Path(source) if source.startswith((".", "~")) else None
