"""Notices an engine that hangs while its process lives on."""

import asyncio
import time
from collections.abc import Awaitable, Callable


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
