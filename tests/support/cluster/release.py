"""A Helm release, as its operator sees it."""

import base64
import json
import re
from contextlib import suppress

import yaml

from tests.support.client import ask
from tests.support.deployment import trimtab
from tests.support.waiting import wait_for

COLLECTIONS = {
    "deployments": "/apis/apps/v1",
    "replicasets": "/apis/apps/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "leases": "/apis/coordination.k8s.io/v1",
}


class Release:
    def __init__(self, node, name):
        self.node, self.plane, self.name, self.api = node, node.plane, name, node.api

    def apply(self, values, *flags, chart="helm/trimtab"):
        path = self.plane.folder / f"{self.name}.yaml"
        path.write_text(yaml.safe_dump(values))
        return self.plane.helm("upgrade", "--install", self.name, chart, "-f", path, *flags)

    def install(self, values, *flags, **options):
        run = self.apply(values, *flags, **options)
        assert run.returncode == 0, run.stderr

    def items(self, kind, **labels):
        selector = {"app.kubernetes.io/instance": self.name} | {f"app.kubernetes.io/{k}": v for k, v in labels.items()}
        query = {"labelSelector": ",".join(map("=".join, selector.items()))}
        path = f"{COLLECTIONS.get(kind, '/api/v1')}/namespaces/default/{kind}"
        return self.api.get(path, params=query).raise_for_status().json()["items"]

    def replicas(self, component):
        return [deployment["spec"]["replicas"] for deployment in self.items("deployments", component=component)]

    def events(self):
        return "\n".join(event["message"] for event in self.items("events"))

    def streams_moved(self):
        """Answers that were cut and went on elsewhere, which their clients cannot tell."""
        logs = "".join(log.read_text() for log in self.node.folder.glob(f"{self.name}-*-frontend-*/log"))
        assert "migration.tokens_completed=0" in logs  # so the field has not been renamed
        return len(re.findall(r"migration retry scheduled .*migration\.tokens_completed=[1-9]", logs))

    def wait_until_serving(self):
        """The docs' recipe."""
        self.plane.kubectl(
            "wait", f"configmap/{self.name}-state", "--for=jsonpath={.data.phase}=Serving", "--timeout=5m"
        )

    def leader(self):
        leases = self.items("leases")
        return leases and leases[0]["spec"].get("holderIdentity")

    def address(self, suffix):
        name = f"{self.name}-{suffix}"
        (service,) = self.wait_for(lambda: [s for s in self.items("services") if s["metadata"]["name"] == name])
        return f"{service['spec']['clusterIP']}:{service['spec']['ports'][0]['port']}"

    def url(self, suffix="m"):
        return f"http://{self.address(suffix)}"

    def wait_until_answered(self, suffix="m", **options):
        def attempt():
            with suppress(Exception):
                return ask(self.url(suffix), "hello", 5, **options)

        return self.wait_for(attempt, 180)

    def command(self, *arguments, token=None):
        token = token or self.secret("token")["token"].decode()
        return trimtab(*arguments, env={"TRIMTAB_CONTROLLER": self.address("controller"), "TRIMTAB_TOKEN": token})

    def record_of(self, answer):
        run = self.wait_for(
            lambda: (run := self.command("requests", answer.headers["x-request-id"], "--json")).returncode == 0 and run
        )
        return json.loads(run.stdout)["requests"][0]

    def counted(self, *flags):
        """Requests and output tokens, or None while usage cannot be read."""
        run = self.command("usage", "--json", *flags)
        return (
            None if run.returncode else tuple(map(json.loads(run.stdout)["total"].get, ("requests", "output_tokens")))
        )

    def secret(self, suffix):
        data = self.api.get(f"/api/v1/namespaces/default/secrets/{self.name}-{suffix}").json().get("data", {})
        return {name: base64.b64decode(value) for name, value in data.items()}

    def phase(self):
        return self.api.get(f"/api/v1/namespaces/default/configmaps/{self.name}-state").json()["data"]["phase"]

    def delete_pods(self, component):
        """Returns their names."""
        names = {pod["metadata"]["name"] for pod in self.items("pods", component=component)}
        for name in names:
            self.api.delete(f"/api/v1/namespaces/default/pods/{name}")
        return names

    def wait_until_gone(self, names, timeout_s=120):
        self.wait_for(lambda: not names & {pod["metadata"]["name"] for pod in self.items("pods")}, timeout_s)

    def status(self):
        return json.loads(self.wait_for(lambda: self.command("status", "--json").stdout))

    def wait_for(self, condition, timeout_s=90):
        return wait_for(condition, timeout_s, self._describe, pause_s=0.5)

    def _describe(self):
        logs = [
            f"--- {log.parent.name}\n{log.read_text()[-500:]}" for log in self.node.folder.glob(f"{self.name}-*/log")
        ]
        return "\n".join([self.events(), *logs[-8:]])
