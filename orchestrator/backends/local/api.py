"""Both ends of the private socket over which the controller reaches the supervisor."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from orchestrator.backends.base import Backend
from orchestrator.pools import PoolKey, Serving
from orchestrator.scaling.decision import Decision, PoolDecision

_ROUTE = "/fleet"


@asynccontextmanager
async def expose(backend: Backend, socket: Path) -> AsyncIterator[None]:
    async def fleet(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(await backend.fleet()))

    async def resize(request: web.Request) -> web.Response:
        await backend.resize(dict(msgspec.json.decode(await request.read(), type=list[tuple[PoolKey, PoolDecision]])))
        return web.Response()

    application = web.Application()
    application.add_routes([web.get(_ROUTE, fleet), web.put(_ROUTE, resize)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.UnixSite(runner, socket).start()
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def connect(socket: Path) -> AsyncIterator[Backend]:
    connector = aiohttp.UnixConnector(str(socket))
    async with aiohttp.ClientSession("http://supervisor", connector=connector, raise_for_status=True) as session:
        yield _Client(session)


class _Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def fleet(self) -> Mapping[str, Serving]:
        async with self._session.get(_ROUTE) as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Serving])

    async def resize(self, decision: Decision) -> None:
        async with self._session.put(_ROUTE, data=msgspec.json.encode(list(decision.items()))):
            pass
