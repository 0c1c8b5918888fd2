"""The gateway's objects."""

import json

from orchestrator.backends.kubernetes.in_place import marked, pod_annotations, with_pod_annotations
from orchestrator.backends.kubernetes.names import Release, deployment, disruption_budget, service
from orchestrator.backends.kubernetes.pods import (
    HTTP_PORT,
    LEAVE_SERVICE_S,
    METRICS_PORT,
    RECORDS_PORT,
    identity_in_pod,
    liveness_probe,
    with_certificate,
)
from orchestrator.backends.kubernetes.revisions import RUNNING, TRUSTED, WHOLE
from orchestrator.backends.kubernetes.template import Workload, pod_template
from orchestrator.launch.identity import at_rest
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.model import Spec
from router.gateway import ENVOY_FLAGS, SidecarSockets, bootstrap, socket_address, with_metrics

GATEWAY = "gateway"
XDS_PORT = 9001
_ADMIN_PORT, _SIDECAR_PORT = 9901, 9902
_SOCKETS = "@trimtab-"
_LAST_REPORTS_S = 15
_ENVOY_USER = 101
# Envoy ends at once on SIGTERM. Marked as failing, it closes each connection after its answer.
_DRAIN = f"""
ask() {{
  exec 3<>/dev/tcp/127.0.0.1/{_ADMIN_PORT}
  printf '%s HTTP/1.1\\r\\nHost: a\\r\\nContent-Length: 0\\r\\nConnection: close\\r\\n\\r\\n' "$1" >&3
  cat <&3
}}
ask 'POST /healthcheck/fail'
sleep {LEAVE_SERVICE_S}
while ask 'GET /stats?filter=gateway.downstream_rq_active' | grep -q 'active: [1-9]'; do sleep 1; done
sleep 1 # for the last records
"""


def gateway_objects(release: Release, spec: Spec) -> list[Native]:
    """All but its Deployment."""
    name, labels = release.own(GATEWAY), release.labels(component=GATEWAY)
    front = service(release, name, labels, "http", HTTP_PORT)
    front["metadata"]["annotations"] = spec.gateway.service.annotations
    if spec.gateway.service.type:
        front["spec"]["type"] = spec.gateway.service.type
    return [front, disruption_budget(release, name, labels)]


def gateway_deployment(release: Release, spec: Spec) -> Native:
    def body(spec: Spec) -> Native:
        labels = release.labels(component=GATEWAY)
        return deployment(release, release.own(GATEWAY), labels, gateway_pod(release, spec), spec.gateway.replicas)

    return marked(body(spec), body(at_rest(spec, list(spec.models))))


def trusting(body: Native, certificates_mark: str) -> Native:
    """Envoy reads its certificates only when it starts, so new ones take new pods."""
    marks = {name: f"{pod_annotations(body)[name]}-{certificates_mark}" for name in (RUNNING, WHOLE)}
    return with_pod_annotations(body, marks | {TRUSTED: certificates_mark})


def gateway_pod(release: Release, spec: Spec) -> Native:
    xds, sockets = socket_address(release.own("controller"), XDS_PORT), SidecarSockets.beginning_with(_SOCKETS)
    config = with_metrics(bootstrap(xds, None, _ADMIN_PORT, sockets, identity_in_pod(GATEWAY)), METRICS_PORT)
    flags = [*ENVOY_FLAGS, "--drain-strategy", "immediate", "--service-node", "$(POD_NAME)"]
    # It opens its ports only once a controller has configured it, however long that takes.
    starts = {"httpGet": {"path": "/live", "port": METRICS_PORT}, "periodSeconds": 1, "failureThreshold": 86_400}
    container = {
        "image": spec.gateway.image,
        "command": ["envoy", *flags, "--config-yaml", json.dumps(config)],
        "env": [{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "ports": [{"name": GATEWAY, "containerPort": HTTP_PORT}, {"name": "metrics", "containerPort": METRICS_PORT}],
        "startupProbe": starts,
        "readinessProbe": {"httpGet": {"path": "/live", "port": HTTP_PORT}, "periodSeconds": 2},
        "livenessProbe": liveness_probe(METRICS_PORT),
        "lifecycle": {"preStop": {"exec": {"command": ["bash", "-c", _DRAIN]}}},
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    grace_s = LEAVE_SERVICE_S + _LAST_REPORTS_S + max(model.engine.drain_timeout for model in spec.models.values())
    requests, labels = {"cpu": "500m", "memory": "2Gi"}, release.labels(component=GATEWAY)
    workload = Workload(container, grace_s, requests, peers=labels, user=_ENVOY_USER, calls_api_server=False)
    workload.sidecars.append(_sidecar(release, spec))
    return pod_template(release, with_certificate(release, workload, GATEWAY), spec.gateway.pod, spec)


def _sidecar(release: Release, spec: Spec) -> Native:
    arguments = [_SOCKETS, f"{release.own('controller')}:{RECORDS_PORT}", f"--live-port={_SIDECAR_PORT}"]
    program = ["python", "-P", "-m", "orchestrator.gateway.sidecar"]
    return {
        "name": "trimtab-sidecar",
        "image": spec.kubernetes.controller.image,
        "command": [*program, *arguments, "--identity", *identity_in_pod(GATEWAY)],
        "resources": {"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"memory": "512Mi"}},
        # Envoy starts after it, so that no request is admitted unasked.
        "startupProbe": {
            "httpGet": {"path": "/live", "port": _SIDECAR_PORT},
            "periodSeconds": 1,
            "failureThreshold": 120,
        },
        "livenessProbe": liveness_probe(_SIDECAR_PORT),
        "securityContext": {"readOnlyRootFilesystem": True},
    }
