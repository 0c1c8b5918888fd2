"""A controller with its signals and its API, wherever it runs."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import aiohttp
from dynamo.runtime import DistributedRuntime

from orchestrator.backends.base import Backend
from orchestrator.backends.probes import Probes
from orchestrator.control.abandonment import pass_on_abandoned
from orchestrator.control.api.server import GatewayPlace, Listener, serve_api
from orchestrator.control.api.service import ControlService
from orchestrator.control.intake import Intake
from orchestrator.control.loop import Controller
from orchestrator.control.waking import Waker
from orchestrator.control.watches import watch_handoffs
from orchestrator.signals.live import LiveSignals

_SCRAPE_TIMEOUT_S = 3


@asynccontextmanager
async def controller_of(
    backend: Backend, listener: Listener, gateway: GatewayPlace | None, intake: Intake
) -> AsyncIterator[Controller]:
    runtime = DistributedRuntime(asyncio.get_running_loop(), os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    try:
        async with AsyncExitStack() as stack:
            timeout = aiohttp.ClientTimeout(total=_SCRAPE_TIMEOUT_S)
            session = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
            waker, feed = Waker(Probes(session).serves), None
            if gateway:
                from orchestrator.control.gateway import serve_gateway  # Envoy's types take a second to load

                feed = await stack.enter_async_context(serve_gateway(gateway, waker))
            signals = stack.enter_context(closing(LiveSignals(runtime, session)))
            controller = Controller(backend, signals, waker, feed, intake=intake)
            await stack.enter_async_context(serve_api(ControlService(controller, session), listener))
            for chore in (pass_on_abandoned, watch_handoffs):
                stack.callback(asyncio.create_task(chore(controller, session)).cancel)
            yield controller
    finally:
        runtime.shutdown()
