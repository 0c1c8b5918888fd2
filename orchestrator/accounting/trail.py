"""The latest records, in bounded memory."""

from collections import deque
from heapq import nlargest

from orchestrator.accounting.record import Record

_MAX_BYTES, _BYTES_EACH = 128 * 2**20, 800  # besides its hashes


class Trail:
    def __init__(self) -> None:
        self.records = deque[Record]()
        self._bytes = 0

    def add(self, record: Record) -> None:
        self.records.append(record)
        self._bytes += _size(record)
        while self._bytes > _MAX_BYTES:
            self._bytes -= _size(self.records.popleft())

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
