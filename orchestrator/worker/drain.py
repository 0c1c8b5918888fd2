"""Waits until a process that is leaving can do so without failing a request."""

import asyncio
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from .prometheus import KV_IN_USE, RUNNING_REQUESTS, total

_POLL_S = 0.25
_BEFORE_FIRST_TOKEN = "dynamo_frontend_queued_requests"
_MAX_LULL_WAIT_S = 60  # clients that keep their connections may never leave a lull


@dataclass(frozen=True)
class Drain:
    worker_url: str
    timeout_s: Callable[[], float]
    # A prefill request has ended before decode fetches its KV, so the blocks still held must be waited for too.
    hands_over_kv: bool

    async def wait(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5), raise_for_status=True) as session:
            deadline_s = time.monotonic() + self.timeout_s()
            while not await self._idle(session) and time.monotonic() < deadline_s:
                await asyncio.sleep(_POLL_S)

    async def _idle(self, session: aiohttp.ClientSession) -> bool:
        try:
            async with session.get(f"{self.worker_url}/metrics") as response:
                metrics = await response.text()
        except (aiohttp.ClientError, TimeoutError):
            return False  # not knowing is no reason to cut requests off
        return not total(metrics, RUNNING_REQUESTS) and not (self.hands_over_kv and total(metrics, KV_IN_USE))


async def first_tokens_sent(frontend_url: str, timeout_s: float, tls: ssl.SSLContext | None = None) -> None:
    """Waits for a moment at which a frontend has only streams left, which outlast its shutdown."""
    with suppress(aiohttp.ClientError, TimeoutError):
        async with aiohttp.ClientSession() as session, asyncio.timeout(min(timeout_s, _MAX_LULL_WAIT_S)):
            while total(
                await (await session.get(f"{frontend_url}/metrics", ssl=tls or True)).text(), _BEFORE_FIRST_TOKEN
            ):
                await asyncio.sleep(_POLL_S / 10)
