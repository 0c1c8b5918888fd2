"""Takes the batches of reports that the gateways' sidecars and the frontends send."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

import msgspec
from aiohttp import web

from orchestrator.errors import TrimtabError
from orchestrator.shared.outbox import ROUTE, Batch, Receipt

_MAX_BATCH_BYTES = 64 * 2**20
_POLL_S = 0.5


class Receiver:
    def __init__(self, address: Path | int, find_tls: Callable[[], ssl.SSLContext | None] = lambda: None) -> None:
        """`address` is a socket that only we can open, or else a port, on which each sender shows a certificate."""
        self._address, self._find_tls = address, find_tls
        self._runner: web.AppRunner | None = None
        self._listening: tuple[web.BaseSite, ssl.SSLContext | None] | None = None

    async def start(self, take: Callable[[Batch], Awaitable[Receipt]]) -> None:
        async def receive(request: web.Request) -> web.Response:
            try:
                receipt = await take(msgspec.msgpack.decode(await request.read(), type=Batch))
            except msgspec.DecodeError as error:
                return web.Response(status=400, text=str(error))
            except TrimtabError as error:
                return web.Response(status=503, text=str(error))
            return web.Response(body=msgspec.msgpack.encode(receipt))

        application = web.Application(client_max_size=_MAX_BATCH_BYTES)
        application.add_routes([web.post(ROUTE, receive)])
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=3)
        await self._runner.setup()
        await self._listen()

    async def follow_certificates(self) -> NoReturn:
        """Listens anew whenever they are renewed. Senders that are connected stay so."""
        while True:
            await asyncio.sleep(_POLL_S)
            await self._listen()

    async def _listen(self) -> None:
        assert self._runner
        tls = self._find_tls()
        if self._listening and self._listening[1] is tls:
            return
        if self._listening:
            await self._listening[0].stop()
        site = (
            web.UnixSite(self._runner, self._address)
            if isinstance(self._address, Path)
            else web.TCPSite(self._runner, port=self._address, ssl_context=tls)
        )
        await site.start()
        self._listening = site, tls

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()
