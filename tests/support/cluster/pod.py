"""Runs one pod's own command as a process, with its environment, secrets, probes, and way of terminating."""

import base64
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import httpx

from tests.support.cluster.control_plane import PORT
from tests.support.cluster.network import NODE_IP, enter_pod_network

ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"


def _send(process, number):
    if process and process.poll() is None:
        os.killpg(process.pid, number)


class Liveness:
    """Goes by the time that the probe's failures would take, since one thread runs all of a pod's probes."""

    def __init__(self, probe, passes):
        self._probe, self._passes, self._passed_s = probe, passes, None

    def has_failed(self):
        self._passed_s = self._passed_s or time.monotonic()
        if not self._probe or time.monotonic() - self._passed_s < self._probe["periodSeconds"]:
            return False
        if self._passes():
            self._passed_s = time.monotonic()
        return time.monotonic() - self._passed_s > self._probe["periodSeconds"] * self._probe["failureThreshold"]


class PodProcess(threading.Thread):
    def __init__(self, node, pod, number):
        super().__init__(daemon=True)
        self.node, self.pod, self.number, self.container = node, pod, number, pod["spec"]["containers"][0]
        self.path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"
        self.folder = node.folder / pod["metadata"]["name"]
        self.leaving, self.process, self.ip, self._reported = threading.Event(), None, None, None
        self._last_state, self.sidecars = {}, {}

    def run(self):
        self.folder.mkdir(exist_ok=True)
        self.ip = enter_pod_network(self.number)
        with (
            self.node.plane.client() as self.api,
            httpx.Client(trust_env=False, verify=False, timeout=5) as self.prober,
        ):
            while not self.leaving.is_set():
                with suppress(httpx.HTTPError):  # the API server is away, or a secret is not there yet
                    self._live_once()
                self.leaving.wait(1)
            for sidecar in self.sidecars.values():
                self._end(sidecar, self.pod["spec"]["terminationGracePeriodSeconds"])
            while not self.node.stopping.is_set():
                with suppress(httpx.HTTPError):
                    self.api.delete(self.path, params={"gracePeriodSeconds": 0})
                    return

    def send(self, number):
        _send(self.process, number)

    def _live_once(self):
        image = self._image_of(self.container)
        if not image:
            self._report(False, "Pending", waiting={"reason": "ErrImagePull", "message": "401 Unauthorized"})
            return
        self._report(False)
        self._keep_sidecars_running()
        self.process = self._start(self.container, image)
        started = "startupProbe" not in self.container
        grace_s = self.pod["spec"]["terminationGracePeriodSeconds"]
        liveness = Liveness(self.container.get("livenessProbe"), lambda: self._passes("livenessProbe"))
        while self.process.poll() is None and not self.leaving.wait(0.5):
            if started and liveness.has_failed():
                grace_s = self.container["livenessProbe"].get("terminationGracePeriodSeconds", grace_s)
                break
            with suppress(httpx.HTTPError):
                started = started or self._passes("startupProbe")
                is_ready = started and "readinessProbe" in self.container and self._passes("readinessProbe")
                self._report(is_ready, started=started)
                self._write_volumes()
                self._keep_sidecars_running()
        if self.process.returncode:
            log = (self.folder / "log").read_text()[-2048:]
            self._last_state = {"terminated": {"reason": "Error", "exitCode": self.process.returncode, "message": log}}
        if self.pod["spec"]["restartPolicy"] == "Never" and not self.leaving.is_set():
            self._report(False, "Failed" if self.process.returncode else "Succeeded")
            self.leaving.wait()
        self._terminate(grace_s)

    def _terminate(self, grace_s):
        before_stop = self.container.get("lifecycle", {}).get("preStop", {})
        self.node.stopping.wait(before_stop.get("sleep", {}).get("seconds", 0))
        if "exec" in before_stop and not self.node.stopping.is_set():
            with suppress(subprocess.TimeoutExpired):
                hook = self.container | {"command": before_stop["exec"]["command"]}
                self._start(hook, self._image_of(hook), "hook.log").wait(grace_s)
        self._end(self.process, grace_s)

    def _end(self, process, grace_s):
        _send(process, signal.SIGTERM)
        deadline_s = time.monotonic() + grace_s
        while process.poll() is None and time.monotonic() < deadline_s and not self.node.stopping.wait(0.2):
            pass
        with suppress(ProcessLookupError):  # a container's other processes end with its first
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _image_of(self, container):
        return self.node.images.get(container["image"].partition(":")[0])

    def _keep_sidecars_running(self):
        """Those whose images are known. The main container waits for their start, and they outlast it."""
        for container in self.pod["spec"].get("initContainers", ()):
            running, image = self.sidecars.get(container["name"]), self._image_of(container)
            if image and container.get("restartPolicy") and not (running and running.poll() is None):
                process = self.sidecars[container["name"]] = self._start(container, image, "sidecar.log")
                while process.poll() is None and not (
                    self._passes("startupProbe", container) or self.leaving.wait(0.3)
                ):
                    pass

    def _start(self, container, image, log_name="log"):
        namespace, account = self.pod["metadata"]["namespace"], self.pod["spec"]["serviceAccountName"]
        token = self.api.post(f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token", json={"spec": {}})
        files = {"token": token.raise_for_status().json()["status"]["token"], "namespace": namespace}
        self._write(ACCOUNT, files | {"ca.crt": self.node.plane.certificate.read_text()})
        self._write_volumes()
        environment = {
            "PATH": f"{image}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "KUBERNETES_SERVICE_HOST": NODE_IP,
            "KUBERNETES_SERVICE_PORT": str(PORT),
            **{k: v for one in container.get("envFrom", ()) for k, v in self._secret(one["secretRef"]["name"]).items()},
            **{variable["name"]: self._value(variable) for variable in container.get("env", ())},
        }
        mounts = [f"mount --bind {self.folder}/run /run", f"mount --bind {self.node.hosts} /etc/hosts"]
        for mount in container.get("volumeMounts", ()):
            if mount["mountPath"].startswith("/var/cache/"):  # each pod begins with empty caches of its own
                (volume := self.folder / mount["mountPath"].lstrip("/")).mkdir(parents=True, exist_ok=True)
                volume.chmod(0o777)
        if (self.folder / "var/cache").exists():
            mounts.append(f"mount --bind {self.folder}/var/cache /var/cache")
        if any(mount["mountPath"] == "/dev/shm" for mount in container.get("volumeMounts", ())):
            mounts.append("mount -t tmpfs -o mode=1777 tmpfs /dev/shm")
        mounts += self._mounts_of_claims(container)
        if container.get("securityContext", {}).get("readOnlyRootFilesystem"):
            mounts.append("mount -o remount,bind,ro /")
        command = shlex.join(
            re.sub(r"\$(\$|\((\w+)\))", lambda m: environment.get(m[2], "$"), word) for word in container["command"]
        )
        context = self.pod["spec"].get("securityContext", {}) | container.get("securityContext", {})
        if user := context.get("runAsUser"):  # it may read all, since its programs lie in root's folders, but not write
            (self.folder / "passwd").write_text(f"root:x:0:0::/root:\nuser:x:{user}:{user}::/:\n")
            if container["image"].startswith("postgres"):  # whose image has its user
                mounts.insert(0, f"mount --bind {self.folder}/passwd /etc/passwd")
            reading = "--securebits=+no_setuid_fixup --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
            command = f"setpriv --reuid={user} --regid={user} --clear-groups {reading} --pdeathsig=KILL {command}"
        script = " && ".join([*mounts, f"exec {command}"])
        with (self.folder / log_name).open("a") as log:
            return subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", "unshare", "--mount", "sh", "-c", script],
                env=environment,
                cwd="/",
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _mounts_of_claims(self, container):
        """A claim is a folder that lasts as long as its object does."""
        claims = {volume["name"]: volume.get("persistentVolumeClaim") for volume in self.pod["spec"].get("volumes", ())}
        for mount in container.get("volumeMounts", ()):
            if claim := claims[mount["name"]]:
                path = f"/api/v1/namespaces/default/persistentvolumeclaims/{claim['claimName']}"
                uid = self.api.get(path).raise_for_status().json()["metadata"]["uid"]
                folder = self.node.plane.folder / "claims" / uid
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o777)
                yield f"mount --bind {folder} {mount['mountPath']}"

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if key := source.get("secretKeyRef"):
            return self._secret(key["name"])[key["key"]]
        if field := source.get("fieldRef"):
            return (
                self.ip
                if field["fieldPath"] == "status.podIP"
                else self.pod["metadata"][field["fieldPath"].split(".")[1]]
            )
        return variable.get("value", "").replace("$$", "$")

    def _secret(self, name):
        secret = self.api.get(f"/api/v1/namespaces/{self.pod['metadata']['namespace']}/secrets/{name}")
        return {
            key: base64.b64decode(value).decode() for key, value in secret.raise_for_status().json()["data"].items()
        }

    def _write_volumes(self):
        self._write_secrets()
        for volume in (one for one in self.pod["spec"].get("volumes", ()) if "downwardAPI" in one):
            metadata, files = self.api.get(self.path).raise_for_status().json()["metadata"], {}
            for item in volume["downwardAPI"]["items"]:
                part, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", item["fieldRef"]["fieldPath"]).groups()
                files[item["path"]] = metadata.get(part, {}).get(key, "")
            (mount,) = (one for one in self.container["volumeMounts"] if one["name"] == volume["name"])
            self._write(mount["mountPath"], files)

    def _write_secrets(self):
        secrets = {
            volume["name"]: volume["secret"] for volume in self.pod["spec"].get("volumes", ()) if "secret" in volume
        }
        for mount in self.container.get("volumeMounts", ()):
            if mount["name"] in secrets:
                source = secrets[mount["name"]]
                files = self._secret(source["secretName"])
                chosen = {item["path"]: files[item["key"]] for item in source.get("items", ())}
                self._write(mount["mountPath"], chosen or files)

    def _write(self, mount_path, files):
        folder = self.folder / mount_path.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for stale in {file.name for file in folder.iterdir()} - files.keys():
            (folder / stale).unlink()
        for name, text in files.items():
            (self.folder / "draft").write_text(text)
            (self.folder / "draft").replace(folder / name)

    def _passes(self, name, container=None):
        container = container or self.container
        probe = container[name]
        if "exec" in probe:
            check = self._start(container | probe["exec"], self._image_of(container), "probe.log")
            with suppress(subprocess.TimeoutExpired):
                return check.wait(probe.get("timeoutSeconds", 1)) == 0
            self._end(check, 0)
            return False
        if "tcpSocket" in probe:
            with socket.socket() as connection:
                return connection.connect_ex((self.ip, probe["tcpSocket"]["port"])) == 0
        target = probe["httpGet"]
        with suppress(httpx.HTTPError):
            return self.prober.get(f"http://{self.ip}:{target['port']}{target['path']}").is_success
        return False

    def _report(self, is_ready, phase="Running", waiting=None, started=False):
        container = {"name": self.container["name"], "image": self.container["image"], "imageID": "", "restartCount": 0}
        container["started"] = started
        state = {"waiting": waiting} if waiting else {"running": {}}
        status = {
            "phase": phase,
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [container | {"ready": is_ready, "state": state, "lastState": self._last_state}],
        }
        if status != self._reported:
            headers = {"Content-Type": "application/strategic-merge-patch+json"}
            self.api.patch(f"{self.path}/status", json={"status": status}, headers=headers).raise_for_status()
            self._reported = status
