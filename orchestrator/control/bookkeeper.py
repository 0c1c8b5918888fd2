"""Keeps the books while this controller leads: reads them from the store, takes reports, and writes them back."""

import asyncio
import math
from collections.abc import Mapping

import msgspec

from orchestrator.accounting.accounts import Accounts, Books
from orchestrator.backends.base import Backend, ObservedState
from orchestrator.control.intake import Intake
from orchestrator.errors import TrimtabError
from orchestrator.pools import PoolKey

_NAME = "usage"
_BUSY_EVERY_S, _QUIET_EVERY_S = 2, 60
_BYTES_PER_S = 100_000  # written to the store, on average


class Bookkeeper:
    def __init__(self, backend: Backend, intake: Intake | None) -> None:
        self.accounts = Accounts()
        self.problem: str | None = None
        self._backend, self._intake, self._turn = backend, intake, asyncio.Lock()
        self._saved_s, self._every_s = -math.inf, float(_BUSY_EVERY_S)

    async def tick(self, observed: ObservedState, now_s: float) -> None:
        if not observed.is_leader:
            await self._close_intake()
            self.accounts.spec = None
            return
        if not self.accounts.spec:
            if not await self._restore():
                return
            self._saved_s = now_s
        self.accounts.tick(observed.spec, _gpus(observed), now_s)
        if self._intake:
            await self._intake.open(self.accounts)
        if abs(now_s - self._saved_s) >= (self._every_s if self.accounts.has_news else _QUIET_EVERY_S):
            await self.save(now_s)

    async def save(self, now_s: float) -> None:
        async with self._turn:
            text, self._saved_s, self.accounts.has_news = msgspec.json.encode(self.accounts.books), now_s, False
            self._every_s = max(_BUSY_EVERY_S, len(text) / _BYTES_PER_S)
            try:
                await self._backend.remember(_NAME, text.decode())
                self.problem = None
            except TrimtabError as error:
                self.problem, self.accounts.has_news = f"Usage cannot be stored: {error}", True

    async def close(self, now_s: float) -> None:
        await self._close_intake()
        if self.accounts.spec:
            self.accounts.close_overdue(math.inf, now_s)
            await self.save(now_s)

    async def _close_intake(self) -> None:
        if self._intake:
            await self._intake.close()

    async def _restore(self) -> bool:
        """Books that cannot be read are left as they are, and meanwhile the reports wait with their senders."""
        try:
            text = await self._backend.recall(_NAME)
            self.accounts.books, self.problem = msgspec.json.decode(text, type=Books) if text else Books(), None
        except (TrimtabError, msgspec.DecodeError, RecursionError) as error:
            self.problem = (
                f"Nothing is counted and no token budget holds until the stored usage is mended or deleted: {error}"
            )
        return not self.problem


def _gpus(observed: ObservedState) -> Mapping[PoolKey, int]:
    return {key: observed.fleet[key.model].pools[key.role].running * pool.gpus for key, pool in observed.spec.pools()}
