"""The backend in this process, with the controller's rights on a real API server. Pods only pretend to run."""

import asyncio
import itertools
import json

import yaml
from kubernetes import client

from orchestrator.backends.kubernetes.api import Api
from orchestrator.backends.kubernetes.backend import KubernetesBackend
from orchestrator.backends.kubernetes.names import COMPONENT, Release
from orchestrator.pools import PoolKey
from orchestrator.scaling.decision import PoolDecision, Reason
from tests.support.cluster.control_plane import SERVER
from tests.support.cluster.release import COLLECTIONS
from tests.support.waiting import wait_for

_NUMBERS = itertools.count()
READY = {"podIP": "10.88.9.9", "conditions": [{"type": "Ready", "status": "True"}]}


class _IdleWorkers:
    async def cost_of_losing(self, url, loses_cache):
        return 0


class Stepped:
    """The release `r`, in a namespace of its own."""

    def __init__(self, plane):
        self.plane, self.namespace, self.admin = plane, f"n{next(_NUMBERS)}", plane.client()
        self.backend, self.observed, self.sizes = None, None, {}  # what the autoscaler wants, by role
        self.status_of = lambda pod: READY
        self.kubectl("create", "namespace", self.namespace)

    def close(self):
        if self.backend:
            self.backend.close()
        self.admin.close()

    def kubectl(self, *arguments, **options):
        return self.plane.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def helm(self, *arguments):
        run = self.plane.helm(f"--namespace={self.namespace}", *arguments)
        assert run.returncode == 0, run.stderr

    def install(self, values):
        (path := self.plane.folder / "values.yaml").write_text(yaml.safe_dump(values))
        self.helm("upgrade", "--install", "r", "helm/trimtab", "-f", path)
        self.backend = self.backend or self.new_backend("first")

    def api(self):
        settings = client.Configuration(host=SERVER, ssl_ca_cert=str(self.plane.certificate), retries=0)
        settings.api_key = {"BearerToken": f"Bearer {self.kubectl('create', 'token', 'r-controller').strip()}"}
        return Api(client.ApiClient(settings), self.namespace)

    def new_backend(self, name):
        backend = KubernetesBackend(self.api(), Release("r", self.namespace), name, _IdleWorkers())
        wait_for(lambda: not backend.why_unready(), explain=backend.why_unready)
        return backend

    def replace_controller(self):
        self.backend.close()
        self.backend = self.new_backend("next")

    def step(self):
        async def one_pass():
            self.observed = await self.backend.look()
            decision = {
                PoolKey(name, role): PoolDecision(self.sizes.get(role, counts.desired), Reason.PINNED)
                for name, serving in self.observed.fleet.items()
                for role, counts in serving.pools.items()
            }
            await self.backend.resize(decision)

        self._report_pods()
        self.backend.lease.contend()
        asyncio.run(one_pass())

    def run_until(self, condition, timeout_s=30):
        return wait_for(lambda: self.step() or condition(), timeout_s, lambda: (self.problems, self.replicas()))

    def settle(self):
        self.run_until(lambda: self.phase == "Serving" and not self.problems and self.step() is None)

    @property
    def problems(self):
        return "\n".join(self.observed.problems.values())

    @property
    def phase(self):
        return self.get("configmaps", "r-state").get("data", {}).get("phase")

    def get(self, kind, name=""):
        return self.admin.get(self._path(kind, name)).json()

    def items(self, kind, component=None):
        found = self.get(kind)["items"]
        return [body for body in found if component in (None, body["metadata"].get("labels", {}).get(COMPONENT))]

    def replicas(self, component=None):
        return {body["metadata"]["name"]: body["spec"]["replicas"] for body in self.items("deployments", component)}

    def events(self):
        return [event["message"] for event in self.items("events") if event["source"].get("component") == "trimtab"]

    def writes(self):
        return [path for path in self.plane.writes_by(f"{self.namespace}:r-controller") if "/leases" not in path]

    def _report_pods(self):
        for pod in self.items("pods"):
            status = self.status_of(pod)
            if any(pod["status"].get(key) is None for key in status):
                headers = {"Content-Type": "application/merge-patch+json"}
                path = self._path("pods", f"{pod['metadata']['name']}/status")
                self.admin.patch(path, content=json.dumps({"status": status}), headers=headers)

    def _path(self, kind, name):
        return f"{COLLECTIONS.get(kind, '/api/v1')}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")
