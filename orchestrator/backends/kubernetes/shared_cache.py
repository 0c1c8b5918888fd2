"""The Valkey pods of a model's shared cache, each behind a Service of its own. They belong to no revision."""

from cache.shared import server_memory, valkey_arguments
from orchestrator.backends.kubernetes.names import SHARD, SHARED_CACHE, Release, deployment, service
from orchestrator.backends.kubernetes.template import Workload, pod_template
from orchestrator.shared.worker_api import SHARED_CACHE_PASSWORD
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.model import SharedCache, Spec

_PORT, _VALKEY_USER = 6379, 999
# The password goes through standard input, since a command line shows in the node's process list.
_START = f'exec valkey-server - "$@" <<END\nrequirepass ${SHARED_CACHE_PASSWORD}\nEND\n'
# A frozen server still accepts connections. Without the password, any answer will do.
_ANSWERS = ["sh", "-c", "valkey-cli ping > /dev/null"]


def shard_names(release: Release, spec: Spec, model: str) -> list[str]:
    count = len(spec.models[model].shard_sizes)
    return [release.inner_service(model, f"cache-{index}", spec.models) for index in range(count)]


def shard_urls(release: Release, spec: Spec, model: str) -> list[str]:
    return [f"valkey://{name}:{_PORT}" for name in shard_names(release, spec, model)]


def password_variables(release: Release, shared: SharedCache) -> list[Native]:
    secret = release.own(SHARED_CACHE) if shared.own_shards else shared.password_secret
    source = {"secretKeyRef": {"name": secret, "key": "password"}}
    return [{"name": SHARED_CACHE_PASSWORD, "valueFrom": source}] if secret else []


def shard_objects(release: Release, spec: Spec, model: str) -> list[Native]:
    objects = []
    for name in shard_names(release, spec, model):
        labels = release.labels(component=SHARED_CACHE) | {SHARD: name}
        body = deployment(release, name, labels, shard_pod(release, spec, model), 1)
        body["spec"]["strategy"] = {"type": "Recreate"}  # two at once would each get half of a key's calls
        objects += [body, service(release, name, labels, "valkey", _PORT)]
    return objects


def shard_pod(release: Release, spec: Spec, model: str) -> Native:
    shared, size, settings = spec.models[model].shared_cache, spec.models[model].shard_sizes[0], spec.kubernetes
    assert shared
    container = {
        "image": settings.shared_cache.image,
        "command": ["sh", "-c", _START, "valkey", *valkey_arguments(size)],
        "env": password_variables(release, shared),
        "ports": [{"name": "valkey", "containerPort": _PORT}],
        "readinessProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 2},
        "livenessProbe": {
            "exec": {"command": _ANSWERS},
            "periodSeconds": 5,
            "timeoutSeconds": 5,
            "failureThreshold": 6,
        },
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    requests, peers = {"cpu": "1", "memory": str(server_memory(size))}, release.labels(component=SHARED_CACHE)
    workload = Workload(container, 5, requests, peers=peers, user=_VALKEY_USER, calls_api_server=False)
    return pod_template(release, workload, settings.shared_cache.pod, spec)
