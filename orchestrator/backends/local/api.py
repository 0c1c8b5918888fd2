"""Both ends of the private socket over which the controller reaches the supervisor."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from orchestrator.backends.base import Backend, ObservedState
from orchestrator.backends.key_text import KeyText
from orchestrator.errors import TrimtabError
from orchestrator.pools import PoolKey, Serving
from orchestrator.scaling.decision import Decision, PoolDecision
from orchestrator.spec.model import Spec

_Seen = tuple[str, dict[str, Serving], dict[str, str], dict[str, str], KeyText | None]
_ARGUMENTS: dict[str, Any] = {"resize": list[tuple[PoolKey, PoolDecision]], "look": dict, "announce": dict}


@asynccontextmanager
async def expose(backend: Backend, socket: Path) -> AsyncIterator[None]:
    async def call(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        arguments = msgspec.json.decode(await request.read(), type=_ARGUMENTS[name])
        try:
            if name == "look":
                seen = await backend.look()
                answer: object = (seen.spec.to_json(), seen.fleet, seen.problems, seen.gateways, seen.keys)
            elif name == "resize":
                await backend.resize(dict(arguments))
                answer = None
            else:
                answer = None
                await backend.announce(**arguments)
        except TrimtabError as error:
            return web.Response(status=409, text=str(error))
        return web.Response(body=msgspec.json.encode(answer))

    application = web.Application(client_max_size=0)
    application.add_routes([web.post("/{name}", call)])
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
    async with aiohttp.ClientSession("http://supervisor", connector=connector) as session:
        yield _Client(session)


class _Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._spec_of = session, lru_cache(1)(Spec.model_validate_json)

    async def look(self) -> ObservedState:
        spec, fleet, problems, gateways, keys = msgspec.json.decode(await self._call("look", {}), type=_Seen)
        return ObservedState(self._spec_of(spec), fleet, problems, gateways=gateways, keys=keys)

    async def resize(self, decision: Decision) -> None:
        await self._call("resize", list(decision.items()))

    async def announce(self, text: str, *, is_warning: bool) -> None:
        await self._call("announce", {"text": text, "is_warning": is_warning})

    async def _call(self, name: str, argument: object) -> bytes:
        async with self._session.post(f"/{name}", data=msgspec.json.encode(argument)) as response:
            if not response.ok:
                raise TrimtabError(await response.text())
            return await response.read()
