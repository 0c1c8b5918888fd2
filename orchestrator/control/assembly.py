"""A controller with its signals and its API, wherever it runs."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import aiohttp
from dynamo.runtime import DistributedRuntime

from orchestrator.backends.base import Backend, StateStore
from orchestrator.backends.probes import Probes
from orchestrator.control.api.server import Listener, serve_api
from orchestrator.control.api.service import ControlService
from orchestrator.control.loop import Controller
from orchestrator.control.usage_collector import UsageCollector
from orchestrator.control.watches import pass_on_abandoned, watch_gateways, watch_workers
from orchestrator.gateway.feed import GatewayPlace, serve_gateway
from orchestrator.gateway.waking import Waker
from orchestrator.shared.worker_api import token_header
from orchestrator.signals.live import LiveSignals
from orchestrator.usage.receiver import Receiver
from orchestrator.usage.store import UsageStore

_SCRAPE_TIMEOUT_S, _LAST_FLUSH_S = 3, 5


@asynccontextmanager
async def controller_of(
    backend: Backend,
    state: StateStore,
    listener: Listener,
    gateway: GatewayPlace,
    receiver: Receiver,
    store: UsageStore,
    frontends: ssl.SSLContext | None = None,
    running_since_s: float = 0,
) -> AsyncIterator[Controller]:
    runtime = DistributedRuntime(asyncio.get_running_loop(), os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    try:
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(ssl=frontends or True),
                    headers=token_header(),
                    timeout=aiohttp.ClientTimeout(total=_SCRAPE_TIMEOUT_S),
                )
            )
            waker = Waker(Probes(session).serves)
            feed = await stack.enter_async_context(serve_gateway(gateway, waker))
            signals = stack.enter_context(closing(LiveSignals(runtime, session)))
            usage_collector = UsageCollector(state, stack.enter_context(closing(store)), time.time, running_since_s)
            stack.push_async_callback(_flush_if_possible, usage_collector)
            await receiver.start(usage_collector.take)
            stack.push_async_callback(receiver.close)
            controller = Controller(backend, state, signals, waker, usage_collector, feed.update)
            await stack.enter_async_context(serve_api(ControlService(controller, session, feed), listener))
            for chore in (
                usage_collector.run(),
                receiver.follow_certificates(),
                pass_on_abandoned(controller, session),
                watch_workers(controller, session),
                watch_gateways(controller, feed, session),
            ):
                stack.callback(asyncio.create_task(chore).cancel)
            yield controller
    finally:
        runtime.shutdown()


async def _flush_if_possible(usage_collector: UsageCollector) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(usage_collector.flush(), _LAST_FLUSH_S)
