"""Follows a controller's records for a time, across its restarts."""

import asyncio
import math
import time
from collections.abc import Callable

from orchestrator.cli.terminal import Interruption, live_view, say
from orchestrator.control.api.client import ControlClient
from orchestrator.errors import TrimtabError
from orchestrator.report.words import clock
from orchestrator.traffic.recording import Recording

_POLL_S = 1
_ON_THEIR_WAY_S = 4  # the gateway's record of a request waits for the frontend's
_MAX_STRAGGLING_S = 300


class RecordSession:
    def __init__(self, client: ControlClient, model: str | None) -> None:
        self.notes: list[str] = []
        self.is_cut = False
        self._client, self._model, self._gaps = client, model, 0
        first = client.call("GetTraffic", model=model)
        self._cursor, self._start_s, self._began_s = first["cursor"], first["time_s"], time.monotonic()

    def run(self, rows: Recording | None, for_s: float | None) -> None:
        interruption, for_s = Interruption("Stopping, with the requests so far."), for_s or math.inf

        def view() -> str:
            return f"{clock(self._elapsed_s())}: {rows.counts['written'] if rows else 0:,} requests"

        def is_over() -> bool:
            """A request is told of when it ends, so those that came last are waited for."""
            straggling_s = min(1.5 * rows.longest_s, _MAX_STRAGGLING_S) + _ON_THEIR_WAY_S if rows else 0
            return self._elapsed_s() > for_s + straggling_s

        async def main() -> None:
            say(f"Recording {f'for {clock(for_s)}' if for_s < math.inf else 'until Ctrl-C'}")
            async with live_view(view):
                if not await interruption.unless_asked_to_stop(self._follow(rows, self._start_s + for_s, is_over)):
                    await self._follow(rows, self._start_s + for_s, lambda: True)

        interruption.run(main)
        counts = {"gaps": self._gaps} | (rows.counts if rows else {})
        notes = {
            "unanswered": "requests got no token, so their lengths are unknown and they are left out",
            "without_prefix": "requests, such as those with images, have no hashes, and seem to share nothing",
            "gaps": "times the controller changed or was too far ahead; some requests of then may be missing",
        }
        self.notes = [f"{counts[kind]:,} {note}" for kind, note in notes.items() if counts.get(kind)]

    async def _follow(self, rows: Recording | None, end_s: float, is_over: Callable[[], bool]) -> None:
        while True:
            try:
                page = await asyncio.to_thread(self._client.call, "GetTraffic", model=self._model, cursor=self._cursor)
            except TrimtabError as error:  # frontends keep their records until a controller is back
                if not self.is_cut:
                    say(f"{error}. Trying again.")
                self.is_cut, has_more = True, False
            else:
                if rows:
                    rows.add(record for record in page["requests"] if self._start_s <= record["time_s"] <= end_s)
                self._cursor, self.is_cut, has_more = page["cursor"], False, page["has_more"]
                self._gaps += page["has_gap"]
            if not has_more:
                if is_over():
                    return
                await asyncio.sleep(_POLL_S)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s
