"""The pod templates of workers and frontends, around the same commands that `up` runs."""

import json
import math
from dataclasses import fields, replace
from pathlib import Path
from urllib.parse import quote

from orchestrator.backends.certificates import identity_in
from orchestrator.backends.kubernetes.names import CERTIFICATES, COMPONENT, FRONTEND, Release
from orchestrator.backends.kubernetes.revisions import SETTINGS
from orchestrator.backends.kubernetes.shared_cache import password_variables, shard_urls
from orchestrator.backends.kubernetes.spanning import PLACE
from orchestrator.backends.kubernetes.template import GPU, Workload, on_nodes_with, pod_template, without_empty
from orchestrator.launch.command import Command, Site, WorkerPorts
from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.identity import live_settings
from orchestrator.launch.worker import UNREGISTER_GRACE_S, worker_command
from orchestrator.pools import Role
from orchestrator.shared.source_names import is_in_registry, is_on_hub
from orchestrator.shared.worker_api import COMPILE_CACHE
from orchestrator.sizing.memory import offload_tiers, worker_memory
from orchestrator.spec.choices import DiskVolume, EngineKind
from orchestrator.spec.kubernetes import Kubernetes, Native
from orchestrator.spec.model import Disk, Spec
from router.gateway import Identity

POD_IP = "<the pod's address>"
DISCOVERY = {"DYN_DISCOVERY_BACKEND": "kubernetes"}
HTTP_PORT, RECORDS_PORT, METRICS_PORT = 8000, 9002, 9090
PORTS = WorkerPorts(*range(9090, 9090 + len(fields(WorkerPorts))))

_MODELS, _HOME = "/var/cache/models", "/var/cache/home"
_SETTINGS, _CERTIFICATES = "/run/trimtab/settings", Path("/run/trimtab/certificates")
_FIND_WORKERS_S = 15
_PROBE_S = 2
_EXIT_S = 30
LEAVE_SERVICE_S = 5  # proxies go on sending to a pod for a moment after it begins to terminate
_POD_FIELDS = {"POD_NAME": "metadata.name", "POD_NAMESPACE": "metadata.namespace", "POD_UID": "metadata.uid"}


def site_of(release: Release, spec: Spec, name: str) -> Site:
    """Without the namespace, which comes from the revision."""
    model, records = spec.models[name], f"{release.own('controller')}:{RECORDS_PORT}"
    site = Site(name, model, "", model.loaded_source, POD_IP, DISCOVERY, spec.gateway, spec.tracing, records)
    return replace(
        site, settings=f"{_SETTINGS}/json", group_file=f"{_SETTINGS}/place", shards=shard_urls(release, spec, name)
    )


def with_certificate(release: Release, workload: Workload, holder: str) -> Workload:
    """It gets no other holder's key."""
    items = [{"key": name, "path": name} for name in (Path(path).name for path in identity_in_pod(holder))]
    source = {"secret": {"secretName": release.own(CERTIFICATES), "items": items}}
    return replace(workload, volumes=workload.volumes | {"trimtab-certificates": (str(_CERTIFICATES), source)})


def identity_in_pod(holder: str) -> Identity:
    return identity_in(_CERTIFICATES, holder)


def _with_live_settings(workload: Workload, site: Site) -> Workload:
    """The controller changes a running pod's annotation, and the kubelet then changes the file."""
    items = [{"path": "json", "fieldRef": {"fieldPath": f"metadata.annotations['{SETTINGS}']"}}]
    if site.model.role_change:
        items.append({"path": "role", "fieldRef": {"fieldPath": f"metadata.labels['{COMPONENT}']"}})
    if any(pool.nodes > 1 for pool in site.model.pools.by_role().values()):
        items.append({"path": "place", "fieldRef": {"fieldPath": f"metadata.annotations['{PLACE}']"}})
    volumes = workload.volumes | {"trimtab-settings": (_SETTINGS, {"downwardAPI": {"items": items}})}
    return replace(workload, volumes=volumes, annotations={SETTINGS: json.dumps(live_settings(site.model))})


def worker_pod(release: Release, site: Site, role: Role, spec: Spec) -> Native:
    role = site.model.launched_as(role)
    model, pool, settings = site.model, site.model.pools.by_role()[role], spec.kubernetes
    health = {"httpGet": {"path": "/health", "port": PORTS.system}, "timeoutSeconds": 5}
    command = worker_command(site, role, PORTS, role_file=f"{_SETTINGS}/role")
    if model.engine.kind is EngineKind.GPU:  # what keeps a model between pods keeps its compiled kernels too
        command = replace(command, environment={COMPILE_CACHE: f"{_MODELS}/compiled", **command.environment})
    container: Native = _dynamo_container(site, command, settings) | {
        "ports": [{"name": "system", "containerPort": PORTS.system}],
        "startupProbe": health | _probe_for(settings.startup_timeout),
        "readinessProbe": health | {"periodSeconds": _PROBE_S, "failureThreshold": 5},
        "livenessProbe": liveness_probe(PORTS.system),
    }
    # Extra arguments can name a repository too, such as a draft model's.
    may_use_hub = model.engine.args or pool.args or any(map(is_on_hub, model.sources()))
    if settings.hub_token_secret and may_use_hub:
        token = {"secretKeyRef": {"name": settings.hub_token_secret, "key": "HF_TOKEN"}}
        container["env"].append({"name": "HF_TOKEN", "valueFrom": token})
    if settings.registry_secret and any(map(is_in_registry, model.sources())):
        container["envFrom"] = [{"secretRef": {"name": settings.registry_secret}}]
    requests = {"cpu": "100m", "memory": str(4 * worker_memory(model, role))}
    if model.engine.kind is not EngineKind.MOCK:
        requests = {"cpu": str(2 * pool.gpus_per_node), "memory": str(worker_memory(model, role))}
    workload = Workload(container, UNREGISTER_GRACE_S + model.engine.drain_timeout + _EXIT_S, requests)
    workload.volumes |= {"home": (_HOME, {"emptyDir": {}}), "models": (_MODELS, _model_cache(settings))}
    if shared_memory := model.shared_memory_of(pool):
        workload.volumes["shm"] = ("/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": str(shared_memory)}})
    if model.engine.kind is EngineKind.GPU:
        requests[GPU] = str(pool.gpus_per_node)
    tiers = offload_tiers(model, role)
    if tiers and model.cache and (disk := model.cache.disk) and model.engine.kind is not EngineKind.MOCK:
        workload.volumes["kv"] = (str(disk.path), _disk_volume(disk, tiers.storage_bytes))
        if disk.volume is DiskVolume.EMPTY_DIR:
            requests["ephemeral-storage"] = str(tiers.storage_bytes)
    if role.prefills and (shared := model.shared_cache):
        container["env"] += password_variables(release, shared)
        if shared.claim:
            workload.volumes["shared-kv"] = (str(shared.path), {"persistentVolumeClaim": {"claimName": shared.claim}})
    pod = on_nodes_with(pool.gpu, pool.pod, settings) if pool.gpu and GPU in requests else pool.pod
    return pod_template(release, _with_live_settings(workload, site), pod, spec)


def frontend_pod(release: Release, site: Site, spec: Spec) -> Native:
    options = [f"--metrics-port={METRICS_PORT}", "--identity", *identity_in_pod(FRONTEND)]
    settings, command = spec.kubernetes, frontend_command(site, "0.0.0.0", HTTP_PORT, has_peers=True, options=options)
    # /health is fine long before a frontend has found its workers, and until then it would answer 404.
    has_model: Native = {"httpGet": {"path": f"/v1/models/{quote(site.served_names[-1])}", "port": HTTP_PORT}}
    if site.model.scales_to_zero:  # there may be none to find
        has_model = {"httpGet": {"path": "/health", "port": HTTP_PORT}, "initialDelaySeconds": _FIND_WORKERS_S}
    container = _dynamo_container(site, command, settings) | {
        "ports": [{"name": FRONTEND, "containerPort": HTTP_PORT}, {"name": "metrics", "containerPort": METRICS_PORT}],
        "startupProbe": has_model | _probe_for(settings.startup_timeout),
        "readinessProbe": {
            "httpGet": {"path": "/health", "port": HTTP_PORT},
            "periodSeconds": _PROBE_S,
            "timeoutSeconds": 5,
        },
        "livenessProbe": liveness_probe(HTTP_PORT),
        "lifecycle": {"preStop": {"sleep": {"seconds": LEAVE_SERVICE_S}}},
    }
    grace_s = LEAVE_SERVICE_S + site.model.engine.drain_timeout + _EXIT_S
    volumes: dict[str, tuple[str, Native]] = {"home": (_HOME, {"emptyDir": {}}), "models": (_MODELS, {"emptyDir": {}})}
    peers = release.labels(release.base(site.name), FRONTEND)
    workload = Workload(container, grace_s, {"cpu": "1", "memory": "4Gi"}, volumes, peers)
    workload = with_certificate(release, _with_live_settings(workload, site), FRONTEND)
    return pod_template(release, workload, settings.frontend.pod, spec)


def _dynamo_container(site: Site, command: Command, settings: Kubernetes) -> Native:
    environment = [_from_field(name, path) for name, path in _POD_FIELDS.items()]
    # The image may know nothing of our user: libraries write below HOME, and torch fails for a user without a name.
    for name, value in {"HOME": _HOME, "USER": "worker", "HF_HOME": _MODELS, **command.environment}.items():
        environment.append(
            _from_field(name, "status.podIP") if value == POD_IP else {"name": name, "value": _literal(value)}
        )
    return {
        "image": site.model.engine.image or settings.worker_image,
        "command": ["python", "-P", *map(_literal, command.arguments)],
        "env": environment,
    }


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # or the kubelet would expand $(NAME)


def _from_field(name: str, path: str) -> Native:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _probe_for(timeout_s: float) -> Native:
    return {"periodSeconds": _PROBE_S, "failureThreshold": max(math.ceil(timeout_s / _PROBE_S), 1)}


def liveness_probe(port: int) -> Native:
    return {
        "httpGet": {"path": "/live", "port": port},
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": 6,
        # A frozen process ignores SIGTERM, and would keep its GPUs and its requests for the pod's whole time to drain.
        "terminationGracePeriodSeconds": 1,
    }


def _model_cache(settings: Kubernetes) -> Native:
    cache = settings.model_cache
    if cache.claim:
        return {"persistentVolumeClaim": {"claimName": cache.claim}}
    return {"hostPath": {"path": cache.host_path, "type": "DirectoryOrCreate"}} if cache.host_path else {"emptyDir": {}}


def _disk_volume(disk: Disk, size_bytes: int) -> Native:
    if disk.volume is DiskVolume.HOST_PATH:
        return {"hostPath": {"path": str(disk.path), "type": "DirectoryOrCreate"}}
    if disk.volume is DiskVolume.EMPTY_DIR:
        return {"emptyDir": {"sizeLimit": str(size_bytes)}}
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": disk.storage_class,
        "resources": {"requests": {"storage": str(size_bytes)}},
    }
    return {"ephemeral": {"volumeClaimTemplate": {"spec": without_empty(claim)}}}
