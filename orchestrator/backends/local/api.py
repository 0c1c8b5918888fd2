"""Both ends of the private socket over which the controller reaches the supervisor."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from orchestrator.backends.base import Backend, ObservedState
from orchestrator.pools import PoolKey, Serving
from orchestrator.scaling.decision import Decision, PoolDecision
from orchestrator.spec.model import Spec


@asynccontextmanager
async def expose(backend: Backend, socket: Path) -> AsyncIterator[None]:
    async def look(_: web.Request) -> web.Response:
        observed = await backend.look()
        return web.Response(body=msgspec.json.encode((observed.fleet, observed.stored)))

    async def resize(request: web.Request) -> web.Response:
        await backend.resize(dict(msgspec.json.decode(await request.read(), type=list[tuple[PoolKey, PoolDecision]])))
        return web.Response()

    async def store(request: web.Request) -> web.Response:
        await backend.store(await request.json())
        return web.Response()

    async def announce(request: web.Request) -> web.Response:
        await backend.announce(**await request.json())
        return web.Response()

    application = web.Application()
    application.add_routes(web.post(f"/{call.__name__}", call) for call in (look, resize, store, announce))
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.UnixSite(runner, socket).start()
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def connect(socket: Path, spec: Spec) -> AsyncIterator[Backend]:
    connector = aiohttp.UnixConnector(str(socket))
    async with aiohttp.ClientSession("http://supervisor", connector=connector, raise_for_status=True) as session:
        yield _Client(session, spec)


class _Client:
    def __init__(self, session: aiohttp.ClientSession, spec: Spec) -> None:
        self._session, self._spec = session, spec

    async def look(self) -> ObservedState:
        fleet, stored = msgspec.json.decode(await self._call("look", None), type=tuple[dict[str, Serving], str | None])
        return ObservedState(self._spec, fleet, stored)

    async def resize(self, decision: Decision) -> None:
        await self._call("resize", list(decision.items()))

    async def store(self, state: str) -> None:
        await self._call("store", state)

    async def announce(self, text: str, *, is_warning: bool) -> None:
        await self._call("announce", {"text": text, "is_warning": is_warning})

    async def _call(self, name: str, argument: object) -> bytes:
        async with self._session.post(f"/{name}", data=msgspec.json.encode(argument)) as response:
            return await response.read()
