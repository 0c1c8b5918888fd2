"""Hosts and ports, for IPv4 and IPv6 alike."""

import ipaddress


def reachable(listen_host: str) -> str:
    """Where this machine reaches what listens on `listen_host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen_host, listen_host)


def host_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_url(listen_host: str, port: int | str) -> str:
    return f"http://{host_port(reachable(listen_host), port)}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
