"""Leases on the KV blocks that prefill holds for decode.

vLLM's own heartbeats are never acknowledged, so its decode worker cannot know that a lease has ended, and reads blocks
that another request may own by then. Here prefill confirms each renewal. Decode counts from when it asked, and prefill
from when it answered, so decode's end of a lease is always the earlier, and no two machines compare clocks.
"""

import json
import logging
import socket
import socketserver
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

LEASE_S = 30
_RENEW_BELOW_S = 20
_RENEWER_PAUSE_S = 1
_TIMEOUT_S = 3

Ticket = dict[str, Any]  # vLLM's `kv_transfer_params`, which Dynamo carries from prefill to decode
REQUEST_ID, UNSPENT = "remote_request_id", "do_remote_prefill"
EXPIRY = "remote_blocks_expiry_time"  # on decode's monotonic clock
LEASE_PORT, CHOICES = "trimtab_lease_port", "trimtab_choices"

Clock = Callable[[], float]


class Leases:
    """Prefill's side. Nothing but `pop_expired` may free blocks that decode has not read."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._expiry_s: dict[str, float] = {}

    def grant(self, request_id: str) -> None:
        with self._lock:
            self._expiry_s[request_id] = self._clock() + LEASE_S

    def extend(self, request_ids: Iterable[str], duration_s: float) -> list[str]:
        """Makes them end `duration_s` from now, and returns those that were still held."""
        with self._lock:
            held = [request_id for request_id in request_ids if request_id in self._expiry_s]
            self._expiry_s.update(dict.fromkeys(held, self._clock() + duration_s))
        return held

    def forget(self, request_ids: Iterable[str]) -> None:
        with self._lock:
            for request_id in request_ids:
                self._expiry_s.pop(request_id, None)

    def pop_expired(self) -> list[str]:
        with self._lock:
            now_s = self._clock()
            expired = [request_id for request_id, expiry_s in self._expiry_s.items() if expiry_s <= now_s]
            for request_id in expired:
                del self._expiry_s[request_id]
        return expired


def serve(leases: Leases, host: str) -> socketserver.TCPServer:
    """On a free port, which each ticket names."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = _TIMEOUT_S

        def handle(self) -> None:
            request_ids, duration_s = json.loads(self.rfile.readline())
            self.wfile.write(json.dumps(leases.extend(request_ids, min(duration_s, LEASE_S))).encode())

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads = True
        request_queue_size = socket.SOMAXCONN

    server = Server((host, 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def renew(tickets: Iterable[Ticket], duration_s: float = LEASE_S, clock: Clock = time.monotonic) -> None:
    """Decode's side. A ticket whose renewal is not confirmed keeps its expiry. A `duration_s` of 0 gives it back."""
    by_worker: dict[tuple[str, int], dict[str, Ticket]] = defaultdict(dict)
    for ticket in tickets:
        by_worker[ticket["remote_host"], ticket[LEASE_PORT]][ticket[REQUEST_ID]] = ticket
    for address, by_id in by_worker.items():
        asked_s = clock()
        try:
            with socket.create_connection(address, _TIMEOUT_S) as connection, connection.makefile("rb") as answer:
                connection.sendall(json.dumps([list(by_id), duration_s]).encode() + b"\n")
                held = json.load(answer)
        except (OSError, ValueError) as error:
            logging.warning("Cannot renew KV leases at the prefill worker on %s, port %s: %s", *address, error)
            continue
        for request_id in held:
            by_id[request_id][EXPIRY] = asked_s + duration_s


def keep_renewing(unspent_tickets: Callable[[], Iterable[Ticket]]) -> None:
    """In a thread, since an engine's step can outlast a lease."""

    def run() -> None:
        while True:
            time.sleep(_RENEWER_PAUSE_S)
            now_s = time.monotonic()
            renew(ticket for ticket in unspent_tickets() if 0 < ticket[EXPIRY] - now_s < _RENEW_BELOW_S)

    threading.Thread(target=run, daemon=True).start()
