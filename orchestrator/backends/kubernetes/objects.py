"""The objects that a spec asks for. No I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.gateway import GATEWAY, gateway_deployment, gateway_objects
from orchestrator.backends.kubernetes.identity import at_rest, revision_values_in_pods
from orchestrator.backends.kubernetes.in_place import marked
from orchestrator.backends.kubernetes.names import BATCH, FRONTEND, Release
from orchestrator.backends.kubernetes.parts import deployment, disruption_budget, labelled, service
from orchestrator.backends.kubernetes.pods import HTTP_PORT, PORTS, frontend_pod, site_of, worker_pod
from orchestrator.backends.kubernetes.review import review_pods
from orchestrator.backends.kubernetes.revisions import COMMITS
from orchestrator.errors import InputError
from orchestrator.launch.identity import digest_of
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.document import Document
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.load import check_document
from orchestrator.spec.model import Spec

_DISCOVERABLE = {"nvidia.com/dynamo-discovery-backend": "kubernetes", "nvidia.com/dynamo-discovery-enabled": "true"}


@dataclass(frozen=True)
class ModelObjects:
    base: str
    revision: str
    deployments: dict[str, Native]  # by component, at their initial sizes
    others: list[Native]  # shared by all revisions
    services: dict[str, str]  # the names of those that lead past the gateway, by the frontends' component

    def all(self) -> list[Native]:
        return [*self.others, *self.deployments.values()]


def model_objects(release: Release, spec: Spec, name: str, commits: Mapping[str, str] | None = None) -> ModelObjects:
    """`commits` replace the sources in the pods, and leave the revision as it is."""
    base = release.base(name)
    # It is one for all pools, so that workers which may not understand each other never pair.
    revision = digest_of(revision_values_in_pods(spec, name), 6)
    resting = _deployments(release, at_rest(spec, [name]), name, revision, {})
    deployments = {
        component: labelled(marked(body, resting[component]), spec.common_labels)
        for component, body in _deployments(release, spec, name, revision, commits or {}).items()
    }
    for body in deployments.values() if commits else ():
        body["metadata"]["annotations"] = {COMMITS: json.dumps(commits, sort_keys=True)}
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
    return {
        component: deployment(
            release,
            f"{base}-{component}-{revision}",
            release.labels(base, component) | {names.REVISION: revision},
            *template,
        )
        for component, template in templates.items()
    }


@dataclass(frozen=True)
class DesiredState:
    spec: Spec
    models: dict[str, ModelObjects]
    gateway: Native  # its Deployment
    beside_gateway: list[Native]
    remarks: list[str]
    digest: str

    def shared_objects(self) -> list[Native]:
        """All but the Deployments."""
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
            ("chatTemplate",): model.chat_template,
            ("cache", "disk", "path"): model.cache and model.cache.disk and model.cache.disk.path,
            ("simulated", "tokenizer"): simulated and _relative(simulated.tokenizer or ""),
            ("simulated", "profile"): simulated and simulated.profile,
        }
        for key, path in paths.items():
            if path and not path.is_absolute():
                raise InputError(f"{document.locate(('models', name, *key))}: in a pod, a path must start with /")
    remarks = review_pods(document, checked.spec)
    models = {name: model_objects(release, checked.spec, name) for name in checked.spec.models}
    bodies = [gateway_deployment(release, checked.spec), *gateway_objects(release, checked.spec)]
    gateway, *beside = (labelled(body, checked.spec.common_labels) for body in bodies)
    return DesiredState(
        checked.spec, models, gateway, beside, [*checked.remarks, *remarks], names.digest(checked.spec.to_json(), 16)
    )


def _relative(source: str) -> Path | None:
    return Path(source) if source.startswith((".", "~")) else None
