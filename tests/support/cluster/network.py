"""A bridge for the cluster and a namespace for each pod, so that pods can use the same ports as in production."""

import ctypes
import os
from contextlib import contextmanager

from pyroute2 import IPRoute

NODE_IP, SERVICE_RANGE = "10.88.0.1", "10.96.0.0/24"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(status):
    if status:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace; these tests need root")


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _bring_up(ip, name, address=None):
    index = ip.link_lookup(ifname=name)[0]
    if address:
        ip.addr("add", index=index, address=address, prefixlen=16)
    ip.link("set", index=index, state="up")
    return index


@contextmanager
def cluster_network():
    """Moves this thread into it, with the threads and processes that it then starts."""
    outside = _current()
    _check(_libc.unshare(_CLONE_NEWNET))
    try:
        with IPRoute() as ip:
            _bring_up(ip, "lo")
            ip.link("add", ifname="pods", kind="bridge", address="02:00:00:00:00:01")
            _bring_up(ip, "pods", NODE_IP)
            ip.route("add", dst=SERVICE_RANGE, type="local", oif=1, table=255, scope="host")
        yield
    finally:
        _check(_libc.setns(outside, _CLONE_NEWNET))
        os.close(outside)


def enter_pod_network(number):
    """Moves this thread into a new pod's namespace, and returns its address."""
    address, cluster = f"10.88.{1 + number // 250}.{1 + number % 250}", _current()
    _check(_libc.unshare(_CLONE_NEWNET))
    pod = _current()
    _check(_libc.setns(cluster, _CLONE_NEWNET))
    with IPRoute() as ip:
        ip.link("add", ifname=f"pod{number}", kind="veth", peer={"ifname": "eth0", "net_ns_fd": pod})
        ip.link("set", index=_bring_up(ip, f"pod{number}"), master=ip.link_lookup(ifname="pods")[0])
    _check(_libc.setns(pod, _CLONE_NEWNET))
    with IPRoute() as ip:
        _bring_up(ip, "lo")
        _bring_up(ip, "eth0", address)
        ip.route("add", dst="default", gateway=NODE_IP)
    os.close(cluster)
    os.close(pod)
    return address
