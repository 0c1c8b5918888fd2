"""A Valkey or Redis server as a store.

LMCache's own client never reconnects and has no deadline, and redis-py copies each value several times under the GIL.
This one sends and receives a chunk in the memory that LMCache gives it.
"""

import socket
import ssl
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.shared.worker_api import shared_cache_deadline_s

from .store import Refusal, time_left

Word = str | bytes | int | memoryview
_MAX_LINE, _KEYS_PER_SCAN, _SEND_BYTES = 4096, 1000, 4 * 2**20


class Connection:
    """It speaks RESP2."""

    def __init__(self, line: socket.socket) -> None:
        self.deadline_s = 0.0
        self._line, self._received = line, b""

    def close(self) -> None:
        self._line.close()

    def call(self, *words: Word) -> Any:
        return self.call_each([words])[0]

    def call_each(self, commands: Sequence[Sequence[Word]]) -> list[Any]:
        self.send(commands)
        return [self._reply() for _ in commands]

    def send(self, commands: Sequence[Sequence[Word]]) -> None:
        pending = bytearray()
        for words in commands:
            pending += b"*%d\r\n" % len(words)
            for word in words:
                if isinstance(word, memoryview):
                    self._send(pending + b"$%d\r\n" % word.nbytes)
                    self._send(word)
                    pending = bytearray(b"\r\n")
                else:
                    text = word if isinstance(word, bytes) else str(word).encode()
                    pending += b"$%d\r\n%s\r\n" % (len(text), text)
        self._send(pending)

    def receive_value(self, into: memoryview) -> bool:
        if (size := int(self._header()[1:])) >= 0 and size != into.nbytes:
            raise Refusal(f"a chunk has {size} bytes in place of {into.nbytes}")
        if size >= 0:
            self._fill(into)
        return size >= 0

    def _reply(self) -> Any:
        header = self._header()
        kind, rest = header[:1], header[1:]
        if kind == b"+":
            return rest
        if kind == b"*":
            return [self._reply() for _ in range(int(rest))]
        if kind == b":" or int(rest) < 0:
            return int(rest)
        self._fill(memoryview(value := bytearray(int(rest))))
        return bytes(value)

    def _header(self) -> bytes:
        while b"\r\n" not in self._received and len(self._received) < _MAX_LINE:
            buffer = memoryview(bytearray(_MAX_LINE))
            self._received += buffer[: self._receive(buffer)]
        header, _, self._received = self._received.partition(b"\r\n")
        if header.startswith(b"-"):
            raise Refusal(header[1:200].decode(errors="replace"))
        if not (header.startswith(b"+") or (header[:1] in b"*:$" and header[1:].removeprefix(b"-").isdigit())):
            raise ConnectionError("it does not answer as Valkey does")
        return header

    def _fill(self, into: memoryview) -> None:
        """Also reads the end of the value's line."""
        filled = min(len(self._received), into.nbytes)
        into[:filled], self._received = self._received[:filled], self._received[filled:]
        while filled < into.nbytes:
            filled += self._receive(into[filled:])
        while len(self._received) < 2:
            buffer = memoryview(bytearray(2))
            self._received += buffer[: self._receive(buffer)]
        self._received = self._received[2:]

    def _receive(self, into: memoryview) -> int:
        self._line.settimeout(time_left(self.deadline_s))
        if not (count := self._line.recv_into(into)):
            raise ConnectionResetError("it has closed the connection")
        return count

    def _send(self, data: bytearray | memoryview) -> None:
        for start in range(0, len(data), _SEND_BYTES):
            self._line.settimeout(time_left(self.deadline_s))
            self._line.sendall(memoryview(data)[start : start + _SEND_BYTES])


class Valkey:
    def __init__(self, url: str, password: str | None, scope: str) -> None:
        """`url` may also be `unix://PATH`. The keys of other models, and of other programs, lie outside `scope`."""
        self._url, self._prefix = urlsplit(url), f"trimtab:{scope}:"
        self._password = unquote(self._url.password or "") or password
        self.name = self._url.netloc.rpartition("@")[2] or "trimtab's Valkey"
        self._idle: deque[Connection] = deque()
        self._address: str | None = None
        self._applied_retention_s: float | None = None

    def find(self, keys: Sequence[str], deadline_s: float) -> list[bool]:
        with self._connection(deadline_s) as connection:
            return list(map(bool, connection.call_each([("TOUCH", self._prefix + key) for key in keys])))

    def load(self, key: str, into: memoryview, deadline_s: float) -> bool:
        with self._connection(deadline_s) as connection:
            connection.send([("GET", self._prefix + key)])
            return connection.receive_value(into)

    def save(self, key: str, value: memoryview, retention_s: float | None, deadline_s: float) -> None:
        expiry: tuple[Word, ...] = ("PX", _milliseconds(retention_s)) if retention_s else ()
        with self._connection(deadline_s) as connection:
            connection.call("SET", self._prefix + key, value, *expiry)

    def tidy(self, cap_bytes: int | None, retention_s: float | None) -> None:
        """The server holds its own cap. A new retention is given to the chunks that are there, counted from now."""
        if retention_s and retention_s != self._applied_retention_s:
            self._for_each_key("PEXPIRE", _milliseconds(retention_s), "LT")
        self._applied_retention_s = retention_s

    def purge(self) -> int:
        return self._for_each_key("UNLINK")

    def _for_each_key(self, command: str, *arguments: Word) -> int:
        cursor, count = b"0", 0
        while True:
            with self._connection(time.monotonic() + shared_cache_deadline_s()) as connection:
                cursor, keys = connection.call("SCAN", cursor, "MATCH", f"{self._prefix}*", "COUNT", _KEYS_PER_SCAN)
                count += sum(connection.call_each([(command, key, *arguments) for key in keys]))
            if cursor == b"0":
                return count

    @contextmanager
    def _connection(self, deadline_s: float) -> Iterator[Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(deadline_s)
        connection.deadline_s = deadline_s
        try:
            yield connection
        except OSError as error:
            connection.close()  # the rest of an answer may yet come
            if isinstance(error, ConnectionError):  # the server has restarted, so the idle ones are dead too
                self._idle = deque()
            raise
        self._idle.append(connection)

    def _connect(self, deadline_s: float) -> Connection:
        url = self._url
        if url.scheme == "unix":
            line = socket.socket(socket.AF_UNIX)
            line.settimeout(time_left(deadline_s))
            line.connect(url.path)
        else:
            # A name server has no deadline. So it is asked again only after a failure, and then by the probe alone.
            try:
                line = socket.create_connection(
                    (self._address or url.hostname, url.port or 6379), time_left(deadline_s)
                )
            except (OSError, UnicodeError) as error:  # the second is for a name that cannot be one
                self._address = None
                raise ConnectionError(getattr(error, "strerror", None) or str(error)) from None
            self._address = line.getpeername()[0]
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if url.scheme in ("valkeys", "rediss"):
            line = ssl.create_default_context().wrap_socket(line, server_hostname=url.hostname)
        connection = Connection(line)
        connection.deadline_s = deadline_s
        if self._password:
            connection.call("AUTH", unquote(url.username or "default"), self._password)
        if url.scheme != "unix" and (database := url.path.strip("/")):
            connection.call("SELECT", database)
        return connection


def _milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 1)
