"""Looks for the faults that show in no pool's size and no latency, and that `status` should name all the same."""

import asyncio
from typing import NoReturn

import aiohttp

from orchestrator.backends.base import ObservedState
from orchestrator.backends.probes import Probes
from orchestrator.control.loop import Controller
from orchestrator.gateway.feed import GatewayFeed
from orchestrator.gateway.health import GatewayHealth, Seen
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


async def watch_gateways(controller: Controller, feed: GatewayFeed, session: aiohttp.ClientSession) -> NoReturn:
    health = GatewayHealth()
    while True:
        await asyncio.sleep(_EVERY_S)
        if (observed := controller.observed) and observed.is_leader and not controller.failure:
            faults = health.problems(await gateways_seen(observed, feed, session), controller.clock.monotonic())
            if observed.spec.gateway.has_keys and not feed.keyring.keys:
                faults.append("No API key is in force, so every request is refused")
            controller.gateway_faults = faults
        else:  # the gateways are connected to another
            health, controller.gateway_faults = GatewayHealth(), []


async def gateways_seen(observed: ObservedState, feed: GatewayFeed, session: aiohttp.ClientSession) -> dict[str, Seen]:
    async def seen(name: str, url: str) -> Seen:
        return Seen(await Probes(session).healthy(url, "/live"), feed.discovery.link_of(name))

    found = await asyncio.gather(*(seen(name, url) for name, url in observed.gateways.items()))
    return dict(zip(observed.gateways, found, strict=True))
