"""The latest records, in bounded memory."""

import itertools
import secrets
from collections import deque
from heapq import nlargest
from typing import NamedTuple

from orchestrator.accounting.record import Record

_MAX_BYTES, _BYTES_EACH = 128 * 2**20, 800  # besides its hashes


class Page(NamedTuple):
    records: list[Record]
    cursor: str
    has_more: bool
    has_gap: bool


class Trail:
    def __init__(self) -> None:
        self.records = deque[Record]()
        self._bytes, self._added, self._name = 0, 0, secrets.token_hex(4)

    def add(self, record: Record) -> None:
        self.records.append(record)
        self._bytes, self._added = self._bytes + _size(record), self._added + 1
        while self._bytes > _MAX_BYTES:
            self._bytes -= _size(self.records.popleft())

    def after(self, cursor: str, limit: int) -> Page:
        """An empty cursor stands at the end, and another controller's at the beginning."""
        name, _, place = cursor.partition(":")
        is_ours = name == self._name and place.isdecimal()
        behind = self._added - int(place) if is_ours else self._added * bool(cursor)
        kept = min(max(behind, 0), len(self.records))
        records = list(itertools.islice(reversed(self.records), max(kept - limit, 0), kept))[::-1]
        has_gap = bool(cursor) and (not is_ours or kept < behind)
        return Page(records, f"{self._name}:{self._added - kept + len(records)}", kept > limit, has_gap)

    def find(self, request_id: str, limit: int) -> list[Record]:
        """A client may use an id more than once, as when it tries again."""
        return [record for record in self.records if record.id == request_id][-limit:]

    def slowest(self, limit: int, since_s: float, client: str, model: str) -> list[Record]:
        """By the wait for the first token, or for the end if there was none."""
        chosen = (
            record
            for record in self.records
            if record.time_s + record.total_s >= since_s
            if client in ("", record.client) and model in ("", record.model, record.variant)
        )
        return nlargest(limit, chosen, key=lambda record: record.total_s if record.ttft_s is None else record.ttft_s)


def _size(record: Record) -> int:
    return _BYTES_EACH + len(record.prefix_hashes)
