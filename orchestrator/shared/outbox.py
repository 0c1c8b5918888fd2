"""Delivers reports of requests to the controller so that each counts exactly once.

A sender numbers its reports and keeps each until a receipt says that the database has it. The database keeps the
number that it has reached for each sender, so a report that is sent twice changes nothing.
"""

import http.client
import socket
import ssl
import threading
import time
import uuid
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import msgspec

ROUTE = "/reports"
GATEWAY, FRONTEND = "gateway", "frontend"  # the kinds of sender
INTERVAL_S = 0.25  # between deliveries, unless there is a backlog
MAX_KEPT_BYTES = 128 * 2**20
_OVERHEAD_BYTES = 150  # that Python needs to keep one report
_MAX_BATCH_REPORTS, _MAX_BATCH_BYTES = 2000, 4 * 2**20
_TIMEOUT_S = 5


class Batch(msgspec.Struct):
    sender: str
    kind: str
    first: int  # the number of the first report in this batch
    reports: list[bytes]
    oldest: int = 0  # the number of the oldest report that the sender still has
    dropped_s: tuple[float, float] = (0, 0)  # when the first and the last of those that it had no room for were made
    has_more: bool = False
    is_last: bool = False  # the sender is leaving, and has no further report
    load: Any = None  # a gateway's open requests


class Receipt(msgspec.Struct):
    stored: int  # all reports below this number are in the database
    seen: int  # all below this one count towards budgets, which hold even while the database is down
    resume_at: int
    problem: str | None = None
    limits: Any = None  # what a gateway needs to hold the limits


class Outbox:
    def __init__(self, address: str, kind: str, identity: Sequence[str] = (), max_bytes: int = MAX_KEPT_BYTES) -> None:
        """`address` is a socket's path or HOST:PORT. `identity` is an authority, a certificate and its key."""
        self.problem: str | None = None  # why reports wait
        self.has_backlog = False  # so the next delivery should follow at once
        self._name, self._kind, self._max_bytes = uuid.uuid4().hex, kind, max_bytes
        self._connection = _Connection(address, identity)
        self._lock = threading.Lock()
        self._kept = deque[tuple[float, bytes]]()
        self._bytes, self._oldest, self._resume_at, self._stored = 0, 0, 0, 0
        self._dropped_s = (0.0, 0.0)

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, report: bytes) -> int:
        """Returns the report's number. Past the bound the oldest goes, and the controller notes the gap."""
        with self._lock:
            self._kept.append((time.time(), report))
            self._bytes += len(report) + _OVERHEAD_BYTES
            while self._bytes > self._max_bytes:
                begins_a_gap = self._oldest <= self._stored
                made_s = self._remove_oldest()
                self._dropped_s = (made_s if begins_a_gap else self._dropped_s[0], made_s)
            return self._oldest + len(self._kept) - 1

    def deliver(self, load: object = None, *, is_leaving: bool = False) -> Receipt | None:
        """Sends one batch. It blocks, and only one thread may call it."""
        batch = self.next_batch(load, is_leaving=is_leaving)
        try:
            receipt = msgspec.msgpack.decode(self._connection.post(msgspec.msgpack.encode(batch)), type=Receipt)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            self._connection.close()  # so that the next attempt can find another leader
            self.problem, self.has_backlog = f"No controller takes them ({error})", False
            return None
        self.acknowledge(batch, receipt)
        return receipt

    def flush(self, timeout_s: float) -> None:
        """Delivers until nothing is left or the time is up."""
        deadline_s = time.monotonic() + timeout_s
        while not (self.deliver(is_leaving=True) and not self._kept) and time.monotonic() < deadline_s:
            time.sleep(0 if self.has_backlog else INTERVAL_S)

    def next_batch(self, load: object = None, *, is_leaving: bool = False) -> Batch:
        with self._lock:
            first, reports, size = max(self._resume_at, self._oldest), list[bytes](), 0
            for _, report in islice(self._kept, first - self._oldest, None):
                if len(reports) == _MAX_BATCH_REPORTS or size > _MAX_BATCH_BYTES:
                    break
                reports.append(report)
                size += len(report)
            has_more = first + len(reports) < self._oldest + len(self._kept)
            is_last = is_leaving and not has_more
            return Batch(self._name, self._kind, first, reports, self._oldest, self._dropped_s, has_more, is_last, load)

    def acknowledge(self, batch: Batch, receipt: Receipt) -> None:
        with self._lock:
            while self._kept and self._oldest < receipt.stored:
                self._remove_oldest()
            self._stored, self._resume_at, self.problem = receipt.stored, receipt.resume_at, receipt.problem
            self.has_backlog = batch.has_more and receipt.resume_at != batch.first

    def _remove_oldest(self) -> float:
        made_s, report = self._kept.popleft()
        self._bytes -= len(report) + _OVERHEAD_BYTES
        self._oldest += 1
        return made_s


class _Connection(http.client.HTTPConnection):
    def __init__(self, address: str, identity: Sequence[str]) -> None:
        super().__init__("controller")
        self._address, self._identity = address, identity

    def connect(self) -> None:
        if self._address.startswith("/"):
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.settimeout(_TIMEOUT_S)
            self.sock.connect(self._address)
            return
        authority, certificate, key = self._identity  # read each time, since the files may have been renewed
        tls = ssl.create_default_context(cafile=authority)
        tls.load_cert_chain(certificate, key)
        url = urlsplit(f"//{self._address}")
        self.sock = socket.create_connection((url.hostname or "", url.port or 0), _TIMEOUT_S)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = tls.wrap_socket(self.sock, server_hostname=url.hostname)

    def post(self, body: bytes) -> bytes:
        self.request("POST", ROUTE, body)
        response = self.getresponse()
        answer = response.read()
        if response.status != http.HTTPStatus.OK:
            raise http.client.HTTPException(answer.decode(errors="replace"))
        return answer
