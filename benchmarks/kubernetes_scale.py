"""The controller's work for 1,000 workers, against a real API server. Needs root.

The pods exist only as objects, so their step reports are made up; all else is the controller's own code.
"""

import asyncio
import json
import resource
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
import msgspec
from kubernetes import config

import orchestrator.control.in_cluster  # noqa: F401  (so that the memory includes all that the controller loads)
from orchestrator.backends.kubernetes.api import Api
from orchestrator.backends.kubernetes.backend import KubernetesBackend
from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.probes import Probes
from orchestrator.control.loop import Controller
from orchestrator.control.usage_collector import UsageCollector
from orchestrator.errors import TrimtabError
from orchestrator.gateway.waking import Waker
from orchestrator.scaling.observation import ModelObservation, Observation, PoolObservation, Traffic
from orchestrator.signals.workers import serving_steps
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.network import cluster_network
from tests.support.cluster.programs import cluster_programs
from tests.support.specs import model_section
from tests.support.waiting import wait_for

WORKERS, TICKS = 1000, 20
PODS = "/api/v1/namespaces/default/pods"
COUNTS = {"sum_prefill_tokens": 0, "num_decode_requests": 9, "sum_decode_kv_tokens": 9000, "num_prefill_requests": 0}
REPORT = msgspec.msgpack.encode({"wall_time": 0.03, "scheduled_requests": COUNTS, "queued_requests": COUNTS})


class MadeUpSignals:
    async def observe(self, fleet, spec, now_s):
        pools = {
            role: PoolObservation(
                counts, serving_steps({(str(n), 0): REPORT for n in range(counts.ready)}, range(counts.ready))
            )
            for role, counts in fleet["m"].pools.items()
        }
        return Observation(now_s, {"m": ModelObservation(pools, Traffic(1, 100, 100, 1000, 100, 0, 0.5, 0.03))})


def mark_ready(admin):
    def names():
        headers = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
        found = [pod["metadata"]["name"] for pod in admin.get(PODS, headers=headers).json()["items"]]
        return len(found) >= WORKERS + 5 and found

    for number, name in enumerate(wait_for(names, 600, pause_s=2)):
        status = {
            "podIP": f"10.88.{9 + number // 250}.{1 + number % 250}",
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        admin.patch(
            f"{PODS}/{name}/status", json={"status": status}, headers={"Content-Type": "application/merge-patch+json"}
        )


async def started(plane, session):
    backend = KubernetesBackend(
        Api(config.new_client_from_config(str(plane.kubeconfig)), "default"),
        Release("r", "default"),
        "me",
        Probes(session),
    )
    usage_collector = UsageCollector(backend.state_store, None, time.time)  # which stores nothing unless it is run
    controller = Controller(backend, backend.state_store, MadeUpSignals(), Waker(None), usage_collector)

    async def tick():
        backend.lease.contend()
        began_s = time.monotonic()
        await controller.tick()
        return time.monotonic() - began_s

    while True:
        try:
            await tick()
            if backend.lease.is_held:
                return controller, tick
        except TrimtabError:  # its informers are still filling
            await asyncio.sleep(0.02)


async def measure(plane, admin):
    def writes():
        lines = admin.get("/metrics").text.splitlines()
        ours = [
            line for line in lines if line.startswith("apiserver_request_total") and 'resource="leases"' not in line
        ]
        return sum(
            float(line.split()[-1])
            for line in ours
            if any(f'verb="{v}"' in line for v in ("POST", "PATCH", "APPLY", "DELETE"))
        )

    async with aiohttp.ClientSession() as session:
        await started(plane, session)
        mark_ready(admin)
        plane.kill("kube-controller-manager")  # so that every write from here on is ours
        began_s = time.monotonic()
        controller, tick = await started(plane, session)
        first_s = time.monotonic() - began_s
        before, times_s = writes(), [await tick() for _ in range(TICKS)]
        written = writes() - before
    print(f"real API server, {sum(counts.ready for counts in controller.workers().values()):,} ready workers")
    print(f"a new controller lists them and reconciles in {first_s:.2f} s")
    print(f"a later tick takes {median(times_s) * 1000:.0f} ms (worst {max(times_s) * 1000:.0f})")
    print(f"{written:.0f} writes in {TICKS} ticks, the Lease aside")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    size = {"min": WORKERS // 2, "max": WORKERS // 2}
    programs = cluster_programs()
    with tempfile.TemporaryDirectory() as folder, cluster_network():
        plane, values = ControlPlane(programs, Path(folder)), Path(folder, "values.json")
        # A folder, since a new revision would wait for the hub, which this network does not reach.
        model = model_section(source="/models/m", pools={"prefill": size, "decode": size})
        values.write_text(json.dumps({"models": {"m": model}}))
        try:
            plane.start()
            plane.helm("install", "r", "helm/trimtab", "-f", values).check_returncode()
            with plane.client() as api:
                asyncio.run(measure(plane, api))
        finally:
            plane.kill()
