"""What a deployment listens on, and what a stranger on the machine can do there."""

import ipaddress
from contextlib import suppress

import httpx
import psutil

from tests.support.deployment import marked_processes

ADMIN_REQUESTS = [
    *(f"POST /engine/control/{name}" for name in ("sleep", "start_profile", "update_weights_from_disk")),
    *("POST /busy_threshold", "POST /v1/chat/completions", "POST /v1/loras", "DELETE /v1/loras/tuned"),
    *("POST /run_script", "POST /cache/clear", "GET /env", "GET /config", "POST /purge", "GET /config_dump"),
]


def listeners(up):
    found = (one for process in marked_processes(up.mark) for one in process.net_connections("inet"))
    return {one.laddr for one in found if one.status == psutil.CONN_LISTEN}


def on_the_network(up):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    return {address.port for address in listeners(up) if not is_loopback(address.ip)}


def obeyed_admin_requests(up):
    """Of the ports that speak HTTP. The others belong to NIXL and Gloo, and have no routes."""
    ports = {
        seen["ports"].get(name) for seen in up.processes().values() for name in ("system", "cache_http", "cache_stats")
    }
    ports = (ports & {address.port for address in listeners(up)}) | {httpx.URL(up.frontend_url()).port}
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    lora = {"lora_name": "mine", "source": {"uri": "file:///nowhere"}}
    obeyed = []
    with httpx.Client(verify=False, timeout=10) as client:
        for url in (f"{scheme}://127.0.0.1:{port}" for port in ports for scheme in ("http", "https")):
            for method, path in map(str.split, ADMIN_REQUESTS):
                with suppress(httpx.TransportError):
                    answer = client.request(method, url + path, json=lora if "lora" in path else body)
                    if answer.is_success and "Only the spec" not in answer.text:
                        obeyed.append((method, url + path))
    return obeyed
