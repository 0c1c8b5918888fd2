"""Looks for the faults that show in no pool's size and no latency, and that `status` should name all the same."""

import asyncio
from typing import NoReturn

import aiohttp

from orchestrator.control.loop import Controller
from orchestrator.signals.handoff import HandoffWatch

_EVERY_S = 5


async def watch_handoffs(controller: Controller, session: aiohttp.ClientSession) -> NoReturn:
    watches: dict[str, HandoffWatch] = {}
    while True:
        await asyncio.sleep(_EVERY_S)
        if not (observed := controller.observed):
            continue
        watches = {name: watches.get(name) or HandoffWatch() for name in observed.fleet}
        found = {
            f"KV transfer of {name}": await watch.problem(session, observed.spec.models[name], observed.fleet[name])
            for name, watch in watches.items()
        }
        controller.watched = {about: problem for about, problem in found.items() if problem}
