"""A controller with its signals and its API, wherever it runs."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import aiohttp
from dynamo.runtime import DistributedRuntime

from orchestrator.backends.base import Backend
from orchestrator.control.api.server import Listener, serve_api
from orchestrator.control.api.service import ControlService
from orchestrator.control.loop import Controller, FeedGateway
from orchestrator.signals.live import LiveSignals

_SCRAPE_TIMEOUT_S = 3


@asynccontextmanager
async def controller_of(
    backend: Backend, listener: Listener, feed_gateway: FeedGateway | None
) -> AsyncIterator[Controller]:
    runtime = DistributedRuntime(asyncio.get_running_loop(), os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_SCRAPE_TIMEOUT_S)) as session:
            with closing(LiveSignals(runtime, session)) as signals:
                controller = Controller(backend, signals, feed_gateway)
                async with serve_api(ControlService(controller, session), listener):
                    yield controller
    finally:
        runtime.shutdown()
