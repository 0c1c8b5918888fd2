"""Stands in for the scheduler, the kubelet, kube-proxy and DNS."""

import itertools
import random
import socket
import socketserver
import threading
from contextlib import suppress

import httpx

from tests.support.cluster.pod import PodProcess

NODES = ("node", "spare")  # pods go to the first that takes any


class Node:
    def __init__(self, plane, images):
        self.plane, self.images, self.folder, self.hosts = plane, images, plane.folder / "pods", plane.folder / "hosts"
        self.folder.mkdir()
        self.hosts.touch()
        self.stopping, self.pods, self.has_room = threading.Event(), {}, lambda pod: True
        self.has_storage = True
        self.api, self._proxies, self._numbers = plane.client(), {}, itertools.count()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self.stopping.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.leaving.set()
        for pod in self.pods.values():
            pod.join()
        for proxy in self._proxies.values():
            proxy.shutdown()
            proxy.server_close()
        self.api.close()

    def _run(self):
        with self.plane.client() as api:
            for name in NODES:
                api.post("/api/v1/nodes", json={"metadata": {"name": name}})
            while not self.stopping.wait(0.5):
                with suppress(httpx.HTTPError):  # the API server is away
                    self._run_pods(api)
                    self._forward_services(api)

    def _run_pods(self, api):
        pods, open_nodes = _items(api, "/api/v1/pods"), list(filter(_takes_pods, _items(api, "/api/v1/nodes")))
        for pod in pods:
            uid, name, path = (
                pod["metadata"]["uid"],
                pod["metadata"]["name"],
                "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"]),
            )
            if "nodeName" in pod["spec"]:
                # A StatefulSet's pod comes back under the same name.
                if name not in self.pods or self.pods[name].pod["metadata"]["uid"] != uid:
                    self.pods[name] = PodProcess(self, pod, next(self._numbers))
                    self.pods[name].start()
            elif not (lack := self._lack_for(pod) if open_nodes else "every node is unschedulable"):
                target = {"name": open_nodes[0]["metadata"]["name"]}
                api.post(f"{path}/binding", json={"metadata": {"name": name}, "target": target})
            elif not pod["status"].get("conditions"):
                refusal = {"type": "PodScheduled", "status": "False", "message": lack}
                headers = {"Content-Type": "application/merge-patch+json"}
                api.patch(f"{path}/status", json={"status": {"conditions": [refusal]}}, headers=headers)
        for name in self.pods.keys() - {
            p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]
        }:
            self.pods[name].leaving.set()

    def _lack_for(self, pod):
        if any("persistentVolumeClaim" in volume for volume in pod["spec"].get("volumes", ())):
            return None if self.has_storage else "pod has unbound immediate PersistentVolumeClaims"
        return None if self.has_room(pod) else "Insufficient nvidia.com/gpu"

    def _forward_services(self, api):
        slices = _items(api, "/apis/discovery.k8s.io/v1/endpointslices")
        names = [f"127.0.0.1 localhost {socket.gethostname()}\n"]
        for service in _items(api, "/api/v1/services"):
            name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
            if address == "None" or name == "kubernetes":
                continue
            names.append(f"{address} {name}\n")
            ours = [piece for piece in slices if piece["metadata"]["labels"]["kubernetes.io/service-name"] == name]
            ready = [e["addresses"][0] for piece in ours for e in piece["endpoints"] or () if e["conditions"]["ready"]]
            for port in service["spec"]["ports"]:
                if (address, port["port"]) not in self._proxies:
                    self._proxies[address, port["port"]] = Proxy((address, port["port"]))
                self._proxies[address, port["port"]].targets = [(pod_ip, port["targetPort"]) for pod_ip in ready]
        if self.hosts.read_text() != "".join(names):
            self.hosts.write_text("".join(names))


def _takes_pods(node):
    """No controller here lifts the taint that a node is made with."""
    taints = {taint["key"] for taint in node["spec"].get("taints", ())} - {"node.kubernetes.io/not-ready"}
    return not (taints or node["spec"].get("unschedulable"))


def _items(api, path):
    return api.get(path).raise_for_status().json()["items"]


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, address):
        super().__init__(address, None)
        self.targets = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError, IndexError), socket.create_connection(random.choice(self.targets)) as pod:
            threading.Thread(target=_pump, args=(client, pod), daemon=True).start()
            _pump(pod, client)


def _pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65_536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
