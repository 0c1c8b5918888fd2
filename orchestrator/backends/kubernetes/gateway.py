"""The gateway's objects."""

import json

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.parts import deployment, disruption_budget, service
from orchestrator.backends.kubernetes.pods import HTTP_PORT, LEAVE_SERVICE_S, RECORDS_PORT
from orchestrator.backends.kubernetes.template import Workload, pod_template
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.model import Spec
from router.gateway import ENVOY_FLAGS, bootstrap, socket_address

GATEWAY = "gateway"
XDS_PORT = 9001
_ADMIN_PORT = 9901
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
    if not (gateway := spec.gateway):
        return []
    xds, records = (socket_address(release.own("controller"), port) for port in (XDS_PORT, RECORDS_PORT))
    config = bootstrap(xds, "$(TRIMTAB_TOKEN)", _ADMIN_PORT, records)
    token = {"name": spec.kubernetes.controller.token_secret or release.own("token"), "key": "token"}
    container = {
        "image": gateway.image,
        "command": ["envoy", *ENVOY_FLAGS, "--drain-strategy", "immediate", "--config-yaml", json.dumps(config)],
        "env": [{"name": "TRIMTAB_TOKEN", "valueFrom": {"secretKeyRef": token}}],
        "ports": [{"name": GATEWAY, "containerPort": HTTP_PORT}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": HTTP_PORT}, "periodSeconds": 2},
        "lifecycle": {"preStop": {"exec": {"command": ["bash", "-c", _DRAIN]}}},
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    grace_s = LEAVE_SERVICE_S + max(model.engine.drain_timeout for model in spec.models.values())
    name, labels = release.own(GATEWAY), release.labels(component=GATEWAY)
    requests = {"cpu": "500m", "memory": "2Gi"}
    workload = Workload(container, grace_s, requests, peers=labels, user=_ENVOY_USER, calls_api_server=False)
    template = pod_template(release, workload, gateway.pod, spec)
    front = service(release, name, labels, "http", HTTP_PORT)
    front["metadata"]["annotations"] = gateway.service.annotations
    if gateway.service.type:
        front["spec"]["type"] = gateway.service.type
    return [
        front,
        disruption_budget(release, name, labels),
        deployment(release, name, labels, template, gateway.replicas),
    ]
