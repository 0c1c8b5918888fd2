"""Tells prefill workers which requests they need not read, since the clients have left."""

import asyncio
from contextlib import suppress
from typing import NoReturn

import aiohttp

from orchestrator.control.loop import Controller
from orchestrator.pools import Role
from orchestrator.worker.abandoned import ROUTE

_POLL_S = 0.25
_KEYS_PER_CALL = 10_000


async def pass_on_abandoned(controller: Controller, session: aiohttp.ClientSession) -> NoReturn:
    async def tell(url: str, keys: list[str]) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):  # it then reads them, which is only slower
            async with session.post(f"{url}/engine/{ROUTE}", json={"keys": keys}):
                pass

    while True:
        await asyncio.sleep(_POLL_S)
        tenants, fleet = controller.bookkeeper.tenants, controller.observed.fleet if controller.observed else {}
        abandoned, tenants.abandoned = tenants.abandoned, {}
        await asyncio.gather(
            *(
                tell(worker.url, keys[start : start + _KEYS_PER_CALL])
                for variant, keys in abandoned.items()
                for worker in (fleet[variant].workers.get(Role.PREFILL, ()) if variant in fleet else ())
                for start in range(0, len(keys), _KEYS_PER_CALL)
            )
        )
