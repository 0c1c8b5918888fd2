"""Changes of role in a running deployment of three workers."""

import time
from pathlib import Path

import psutil

from tests.support.client import metric

COMPONENTS = {"prefill": "prefill", "decode": "backend"}
POOLS = {"prefill": {"max": 2, "initial": 2}, "decode": {"max": 2}}


def requests_taken(up, worker, role):
    labels = {"dynamo_component": COMPONENTS[role], "dynamo_endpoint": "generate"}
    return metric(up.port_url(worker), "dynamo_component_requests_total", **labels)


def order_change(up, role):
    """Returns the worker that was told to take the role."""
    before = set(up.workers(role, None))
    up.pin(**dict.fromkeys(COMPONENTS, 1) | {role: 2})
    (worker,) = up.wait_for(lambda: set(up.workers(role, None)) - before)
    return worker


def change_to(up, role):
    """Under load. Returns the seconds from the pin until a worker has taken a request in its new role."""
    taken, began_s = {worker: requests_taken(up, worker, role) for worker in up.workers("worker")}, time.monotonic()
    worker = order_change(up, role)
    up.wait_for(lambda: requests_taken(up, worker, role) > taken[worker], 120)
    return time.monotonic() - began_s


def registrations(up, role):
    """How many workers offer the role's endpoint, and how many its model."""
    worker = psutil.Process(up.processes()[up.workers("worker")[0]]["pid"])
    names = [
        str(path).replace("%2F", "/") for path in Path(worker.environ()["DYN_FILE_KV"]).rglob("*") if path.is_file()
    ]
    own = [name for name in names if f"/{COMPONENTS[role]}/generate/" in name]
    return tuple(sum(f"/{kind}/" in name for name in own) for kind in ("instances", "mdc"))
