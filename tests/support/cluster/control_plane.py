"""etcd, the API server with RBAC and Pod Security on, and the controller manager."""

import json
import os
import ssl
import subprocess
from contextlib import suppress

import httpx
import yaml

from tests.support.certificates import make_certificate
from tests.support.cluster.network import NODE_IP, SERVICE_RANGE
from tests.support.waiting import wait_for

PORT, ADMIN_TOKEN = 6443, "admin"
_CONTROLLERS = (
    "deployment,replicaset,statefulset,endpointslice,garbagecollector,serviceaccount,disruption,resourcequota"
)
RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"
SERVER = f"https://{NODE_IP}:{PORT}"


class ControlPlane:
    def __init__(self, programs, folder):
        self.programs, self.folder, self._processes = programs, folder, {}
        make_certificate(folder, f"IP:{NODE_IP}")
        self.certificate, self.kubeconfig = folder / "tls.crt", folder / "kubeconfig"
        (folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,1,system:masters\n")
        audited = [
            {
                "level": "Metadata",
                "verbs": ["create", "update", "patch", "delete"],
                "userGroups": ["system:serviceaccounts"],
            }
        ]
        policy = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": audited,
        }
        (folder / "audit.yaml").write_text(yaml.safe_dump(policy))
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": {"server": SERVER, "certificate-authority": str(self.certificate)}}],
            "users": [{"name": "u", "user": {"token": ADMIN_TOKEN}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self.kubeconfig.chmod(0o600)

    def client(self):
        trust = ssl.create_default_context(cafile=self.certificate)
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        return httpx.Client(base_url=SERVER, headers=headers, verify=trust, timeout=30, trust_env=False)

    def start(self):
        self._run("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self.start_api_server()
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            f"--controllers={_CONTROLLERS}",
        )
        self.kubectl("label", "namespace", "default", RESTRICTED)

    def start_api_server(self):
        self._run(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={NODE_IP}",
            f"--secure-port={PORT}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=StorageObjectInUseProtection",  # its controller needs a real kubelet
            "--allow-privileged",
            "--token-auth-file=tokens.csv",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            f"--service-account-issuer={SERVER}",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--audit-policy-file=audit.yaml",
            "--audit-log-path=audit.log",
        )
        with self.client() as api:

            def is_ready():
                with suppress(httpx.HTTPError):
                    return api.get("/readyz").is_success

            wait_for(is_ready, 120, (self.folder / "kube-apiserver.log").read_text)

    def kill(self, *names):
        for name in names or list(self._processes):
            process = self._processes.pop(name)
            process.kill()
            process.wait()

    def writes_by(self, account):
        entries = map(json.loads, (self.folder / "audit.log").read_text().splitlines())
        return [entry["requestURI"] for entry in entries if entry["user"]["username"].endswith(f":{account}")]

    def helm(self, *arguments):
        return self._command("helm", *arguments)

    def kubectl(self, *arguments, stdin=None):
        run = self._command("kubectl", f"--cache-dir={self.folder}/kubectl", *arguments, stdin=stdin)
        assert run.returncode == 0, run.stderr
        return run.stdout

    def _command(self, program, *arguments, stdin=None):
        settings = {"KUBECONFIG": str(self.kubeconfig), "HELM_CACHE_HOME": str(self.folder), "NO_PROXY": "*"}
        command = [self.programs / program, *arguments]
        return subprocess.run(command, env=os.environ | settings, input=stdin, capture_output=True, text=True)

    def _run(self, name, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            command = ["setpriv", "--pdeathsig=KILL", self.programs / name, *arguments]
            self._processes[name] = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
