"""The objects that a spec asks for. No I/O."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.names import FRONTEND, Release
from orchestrator.backends.kubernetes.pods import DISCOVERY, HTTP_PORT, POD_IP, PORTS, frontend_pod, worker_pod
from orchestrator.errors import InputError
from orchestrator.launch.command import Site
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

    def all(self) -> list[Native]:
        return [*self.others, *self.deployments.values()]


def model_objects(release: Release, spec: Spec, name: str) -> ModelObjects:
    model, settings, base = spec.models[name], spec.kubernetes, release.base(name)
    pools = model.pools.by_role()
    site = Site(name, model, "", model.source, POD_IP, DISCOVERY)
    # Any change to any worker makes a new revision of all pools, so that old and new workers never pair.
    revision = names.digest([worker_pod(release, site, role, settings) for role in pools])
    site = replace(site, namespace=names.dynamo_namespace(base, revision))
    templates = {
        role.value: (worker_pod(release, site, role, settings), pool.initial_size) for role, pool in pools.items()
    }
    templates[FRONTEND] = (frontend_pod(release, site, settings), settings.frontend.replicas)
    deployments = {
        component: deployment(
            release,
            f"{base}-{component}-{revision}",
            release.labels(base, component) | {names.REVISION: revision},
            *template,
        )
        for component, template in templates.items()
    }
    discovery = service(release, f"{base}-discovery", release.labels(base), "system", PORTS.system)
    discovery["metadata"]["labels"] |= _DISCOVERABLE
    discovery["spec"]["clusterIP"] = "None"
    budgets = [disruption_budget(release, f"{base}-{part}", release.labels(base, part)) for part in templates]
    front = service(release, base, release.labels(base, FRONTEND), "http", HTTP_PORT)
    return ModelObjects(base, revision, deployments, [front, discovery, *budgets])


def deployment(release: Release, name: str, labels: dict[str, str], template: Native, replicas: int) -> Native:
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 1,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "template": template | {"metadata": template["metadata"] | {"labels": labels}},
    }
    return bare_object(release, "apps/v1", "Deployment", name, labels) | {"spec": spec}


def service(release: Release, name: str, labels: dict[str, str], port_name: str, port: int) -> Native:
    spec = {"selector": labels, "ports": [{"name": port_name, "port": port}]}
    return bare_object(release, "v1", "Service", name, labels) | {"spec": spec}


def disruption_budget(release: Release, name: str, labels: dict[str, str]) -> Native:
    spec = {"selector": {"matchLabels": labels}, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return bare_object(release, "policy/v1", "PodDisruptionBudget", name, labels) | {"spec": spec}


def bare_object(release: Release, api_version: str, kind: str, name: str, labels: dict[str, str]) -> Native:
    metadata = {"name": name, "namespace": release.namespace, "labels": labels | {names.MANAGED_BY: "trimtab"}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


@dataclass(frozen=True)
class Blueprint:
    spec: Spec
    models: dict[str, ModelObjects]
    remarks: list[str]

    def objects(self) -> list[Native]:
        return [body for model in self.models.values() for body in model.all()]


def blueprint_of(document: Document, release: Release) -> Blueprint:
    # Without the models' configurations: whether the hub answers must never decide what a pod looks like.
    checked = check_document(document, None)
    for name, model in checked.spec.models.items():
        simulated = model.simulated if model.engine.kind is EngineKind.MOCK else None
        if simulated and simulated.gpu:
            place = document.locate(("models", name, "simulated", "gpu"))
            raise InputError(f"{place}: mock pods cannot use this; mount a file and set simulated.profile")
        paths: dict[tuple[str, ...], Any] = {
            ("source",): _relative(model.source),
            **{("vision", "projectors", key): _relative(source) for key, source in model.vision.projectors.items()},
            ("chatTemplate",): model.chat_template,
            ("cache", "disk", "path"): model.cache and model.cache.disk and model.cache.disk.path,
            ("simulated", "profile"): simulated and simulated.profile,
        }
        for key, path in paths.items():
            if path and not path.is_absolute():
                raise InputError(f"{document.locate(('models', name, *key))}: in a pod, a path must start with /")
    models = {name: model_objects(release, checked.spec, name) for name in checked.spec.models}
    return Blueprint(checked.spec, models, checked.remarks)


def _relative(source: str) -> Path | None:
    return Path(source) if source.startswith((".", "~")) else None
