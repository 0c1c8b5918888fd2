"""Passes a frontend's request trace on to the controller, and keeps it while there is none. It holds no text."""

import os
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

import msgspec

FRONTEND_TAG = "frontend"
_MAX_WAITING = 100_000
_POLL_MS, _TIMEOUT_S = 250, 2


@contextmanager
def forwarded_records(address: str, variant: str, identity: Sequence[str] = ()) -> Iterator[None]:
    """Over a network, `identity` has the paths of the authority, our certificate and its key."""
    reading, writing = os.pipe()
    settings = {
        "RECORDS": "request_end",
        "SINKS": "file",
        "FILE_FORMAT": "jsonl",
        "FILE_PATH": f"/proc/self/fd/{writing}",
        "FILE_FLUSH_INTERVAL_MS": str(_POLL_MS),
        "CAPACITY": "16384",
    }
    os.environ.update({f"DYN_REQUEST_TRACE_{name}": value for name, value in settings.items()}, DYN_REQUEST_TRACE="1")
    forwarder, ending = _Forwarder(address, variant, identity), threading.Event()
    thread = threading.Thread(target=forwarder.run, args=(reading, ending), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ending.set()
        thread.join(_TIMEOUT_S)


class _Forwarder:
    """Speaks Fluentd's protocol, as Envoy does."""

    def __init__(self, address: str, variant: str, identity: Sequence[str]) -> None:
        self._address, self._variant, self._identity = address, variant, identity
        self._waiting = deque[bytes](maxlen=_MAX_WAITING)
        self._connection: socket.socket | None = None

    def run(self, pipe: int, ending: threading.Event) -> None:
        rest = b""
        while (has_news := _is_readable(pipe, _POLL_MS)) or not ending.is_set():
            if has_news:
                *lines, rest = (rest + os.read(pipe, 2**20)).split(b"\n")
                self._waiting += lines
            if self._waiting:
                self._send()

    def _send(self) -> None:
        # The controller never writes, so something to read means that it has gone.
        if self._connection and _is_readable(self._connection.fileno(), 0):
            self._disconnect()
        try:
            self._connection = self._connection or self._connect()
            while self._waiting:
                entry = (0, {"variant": self._variant, "line": self._waiting[0]})
                self._connection.sendall(msgspec.msgpack.encode((FRONTEND_TAG, [entry])))
                self._waiting.popleft()
        except OSError:
            self._disconnect()

    def _connect(self) -> socket.socket:
        if not self._address.startswith("/"):
            url = urlsplit(f"//{self._address}")
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # anew each time, since the files may have been renewed
            # In a later version we would hear that our certificate is refused only after sending the records.
            tls.maximum_version = ssl.TLSVersion.TLSv1_2
            if self._identity:
                tls.load_verify_locations(self._identity[0])
                tls.load_cert_chain(*self._identity[1:])
            connection = socket.create_connection((url.hostname or "", url.port or 0), _TIMEOUT_S)
            return tls.wrap_socket(connection, server_hostname=url.hostname)
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.settimeout(_TIMEOUT_S)
        self._connection.connect(self._address)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _is_readable(descriptor: int, timeout_ms: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(timeout_ms))
