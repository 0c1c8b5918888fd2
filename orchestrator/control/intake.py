"""Takes the reports of requests from the gateway and the frontends, in Fluentd's Forward protocol."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from orchestrator.accounting.accounts import Accounts
from orchestrator.backends.certificates import Certificates, server_context

_MAX_MESSAGE_BYTES = 128 * 2**20
_ENTRIES_PER_TURN = 500  # of the event loop, which a gateway's backlog would otherwise hold up


class Intake:
    """Open only while this controller keeps the books. Senders hold their reports back for as long as it is closed."""

    def __init__(self, address: Path | int, certificates: Callable[[], Certificates] = dict) -> None:
        """`address` is a socket that only we can open, or else a port, on which each sender shows a certificate."""
        self._address, self._certificates = address, certificates
        self._shown: Certificates = {}
        self._server: asyncio.Server | None = None
        self._senders: dict[asyncio.StreamWriter, asyncio.Task[None] | None] = {}
        self._has_complained = False

    async def open(self, accounts: Accounts) -> None:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._senders[writer] = asyncio.current_task()
            try:
                with suppress(ConnectionError, ssl.SSLError):
                    async for tag, entries, *_ in _messages(reader):
                        await self._take(accounts, tag, entries)
            except (ValueError, TypeError, msgpack.UnpackException) as error:
                logging.warning("What came to the port for records is none: %s", type(error).__name__)
            finally:
                writer.close()
                del self._senders[writer]

        if isinstance(self._address, Path):
            self._server = self._server or await asyncio.start_unix_server(serve, self._address)
        elif not self._server or self._shown != self._certificates():
            if self._server:
                self._server.close()  # which leaves the senders connected
            self._shown = self._certificates()
            self._server = await asyncio.start_server(serve, port=self._address, ssl=server_context(self._shown))

    async def close(self) -> None:
        """Reads what is on its way."""
        if self._server:
            self._server.close()
            self._server = None
        for writer in self._senders:
            with suppress(OSError, AttributeError):
                writer.get_extra_info("socket").shutdown(socket.SHUT_WR)  # TLS has no way to close one half
        if tasks := [task for task in self._senders.values() if task]:
            for task in (await asyncio.wait(tasks, timeout=1))[1]:
                task.cancel()

    async def _take(self, accounts: Accounts, tag: str, entries: list[tuple[object, dict[str, object]]]) -> None:
        for number, (_, entry) in enumerate(entries, 1):
            try:
                accounts.take(tag, entry, time.time())
            except (msgspec.MsgspecError, KeyError, AttributeError) as error:
                if not self._has_complained:
                    logging.warning("A request's record cannot be read, and is not counted: %s", error)
                self._has_complained = True
            if not number % _ENTRIES_PER_TURN:
                await asyncio.sleep(0)


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    # A client's headers need not be UTF-8.
    unpacker = msgpack.Unpacker(max_buffer_size=_MAX_MESSAGE_BYTES, unicode_errors="replace")
    while data := await reader.read(2**16):
        unpacker.feed(data)
        for message in unpacker:
            yield message
