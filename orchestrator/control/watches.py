"""The chores that run beside the control loop: finding faults that no latency shows, and sparing prefill dead work."""

import asyncio
from contextlib import suppress
from typing import NoReturn

import aiohttp

from orchestrator.backends.base import ObservedState
from orchestrator.backends.probes import Probes
from orchestrator.control.loop import Controller
from orchestrator.gateway.feed import GatewayFeed
from orchestrator.gateway.health import GatewayHealth, Seen
from orchestrator.pools import Role
from orchestrator.shared.worker_api import ABANDON_ROUTE
from orchestrator.signals.worker_metrics import HandoffWatch, shared_cache_problem

_EVERY_S = 5
_POLL_S = 0.25
_KEYS_PER_CALL = 10_000


async def watch_workers(controller: Controller, session: aiohttp.ClientSession) -> NoReturn:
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
        for name, serving in observed.fleet.items():
            if fault := await shared_cache_problem(session, observed.spec.models[name], serving):
                found[f"shared cache of {name}"] = f"{name} serves without its shared cache, which is out: {fault}"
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


async def pass_on_abandoned(controller: Controller, session: aiohttp.ClientSession) -> NoReturn:
    async def tell(url: str, keys: list[str]) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):  # it then prefills them, which is only slower
            async with session.post(f"{url}/engine/{ABANDON_ROUTE}", json={"keys": keys}):
                pass

    while True:
        await asyncio.sleep(_POLL_S)
        tenants, fleet = controller.usage_collector.tenants, controller.observed.fleet if controller.observed else {}
        abandoned, tenants.abandoned = tenants.abandoned, {}
        await asyncio.gather(
            *(
                tell(worker.url, keys[start : start + _KEYS_PER_CALL])
                for variant, keys in abandoned.items()
                for worker in (fleet[variant].workers.get(Role.PREFILL, ()) if variant in fleet else ())
                for start in range(0, len(keys), _KEYS_PER_CALL)
            )
        )
