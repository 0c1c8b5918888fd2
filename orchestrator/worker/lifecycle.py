"""Keeps a running process's promises: it takes up changed settings, ends if it hangs, and drains before it leaves."""

import asyncio
import json
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import aiohttp

from orchestrator.shared.prometheus import KV_IN_USE, RUNNING_REQUESTS, total

_POLL_S = 0.25
_BEFORE_FIRST_TOKEN = "dynamo_frontend_queued_requests"
_MAX_LULL_WAIT_S = 60  # clients that keep their connections may never leave a lull


@dataclass(frozen=True)
class Settings:
    drain_s: float
    step_s: float
    retention_s: float | None
    file: Path | None = None
    shared_bytes: int | None = None  # this and the next are of the shared tier, and come only from the file
    shared_retention_s: float | None = None

    def now(self) -> Self:
        """Those of the command line hold until the file says otherwise."""
        with suppress(OSError, ValueError):
            return replace(self, **json.loads(self.file.read_bytes())) if self.file else self
        return self


class Heartbeat:
    def __init__(self, timeout_s: Callable[[], float]) -> None:
        self._timeout_s, self._sent_s = timeout_s, 0.0
        self._echo: asyncio.Future[object] | None = None

    def check(self, ask_engine: Callable[[], Awaitable[object]]) -> None:
        """Does not wait for the echo: a dead engine sends none, and is to be noticed at once."""
        if not self._echo or self._echo.done():
            self._echo, self._sent_s = asyncio.ensure_future(ask_engine()), time.monotonic()
        elif time.monotonic() - self._sent_s > (timeout_s := self._timeout_s()):
            raise TimeoutError(f"vLLM's engine has finished no step within engine.stepTimeout, {timeout_s:g} s")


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
