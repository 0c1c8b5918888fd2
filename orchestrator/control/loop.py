"""Observe, decide, resize: once a second, for as long as the deployment lives."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from dynamo.runtime import DistributedRuntime

from orchestrator.backends.base import Backend
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import TICK_S
from orchestrator.scaling.policy import Policy
from orchestrator.signals.live import LiveSignals

_SCRAPE_TIMEOUT_S = 3


@asynccontextmanager
async def live_signals(goal: Goal) -> AsyncIterator[LiveSignals]:
    runtime = DistributedRuntime(asyncio.get_running_loop(), os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_SCRAPE_TIMEOUT_S)) as session:
        signals = LiveSignals(runtime, session, goal.targets)
        try:
            yield signals
        finally:
            signals.close()
            runtime.shutdown()


async def control(goal: Goal, backend: Backend) -> None:
    policy = Policy(goal)
    async with live_signals(goal) as signals:
        # Rates come from the difference between two scrapes, so the first decides nothing.
        await signals.observe(await backend.fleet(), time.monotonic())
        while True:
            await asyncio.sleep(TICK_S - time.monotonic() % TICK_S)
            observation = await signals.observe(await backend.fleet(), time.monotonic())
            await backend.resize(policy.decide(observation))
