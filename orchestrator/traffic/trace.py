"""A recorded trace, as requests in order of time: Mooncake JSONL, or Azure or BurstGPT CSV."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request
from orchestrator.traffic.text_lines import BadLine, Line, numbered_lines
from orchestrator.traffic.trace_rows import HEADER_WITHIN_LINES, csv_rows, mooncake_rows

MAX_REQUESTS = 2_000_000
MAX_DAYS = 31
_DATES_S = (1e9, 4e9)  # the years 2001 to 2096
_MAX_LINE = 1_000_000
_END_OF_TITLE = re.compile(r"[{}]|^\s*\[\s*$|timestamp", re.IGNORECASE)
_NOTES = {
    "empty": "rows without prompt or answer tokens are left out",
    "unsorted": "rows were out of order, and are sorted by time",
    "surplus_hash_ids": f"rows have more hash_ids than blocks of {TRACE_BLOCK_TOKENS} tokens; the surplus is ignored",
}


@dataclass(frozen=True)
class Trace:
    requests: list[Request]  # the first is due at time 0
    irregular: dict[str, int]  # rows, by what was wrong with them
    start_s: float | None = None  # since 1970, if its timestamps have dates

    @property
    def rate(self) -> float:
        return len(self.requests) / max(self.requests[-1].due_s, 1)

    def faster(self, factor: float) -> list[Request]:
        return [request._replace(due_s=request.due_s / factor) for request in self.requests]

    def shares_prefixes(self) -> bool:
        firsts = [request.block_ids[0] for request in self.requests if request.block_ids]
        return len(set(firsts)) < len(firsts)

    def notes(self) -> list[str]:
        return [f"{count:,} {_NOTES[kind]}" for kind, count in self.irregular.items()]


def read_trace(path: Path, rate_scale: float = 1.0) -> Trace:
    """`rate_scale` divides the times between requests."""
    if not (math.isfinite(rate_scale) and rate_scale > 0):
        raise InputError("--rate-scale: must be a number above 0")
    try:
        rows = _read_rows(path)
    except BadLine as bad:
        raise InputError(f"{path}:{bad.number}: {bad.problem}") from None
    kept = [row for row in rows if row.input_tokens and row.output_tokens]  # BurstGPT logs failures with none
    if not kept:
        raise InputError(f"{path}: the trace has 0 requests" + (f" ({len(rows):,} rows lack tokens)" if rows else ""))
    irregular = Counter(
        empty=len(rows) - len(kept),
        unsorted=sum(later.due_s < earlier.due_s for earlier, later in itertools.pairwise(kept)),
        surplus_hash_ids=sum(len(row.block_ids) > row.blocks for row in kept),
    )
    kept.sort(key=lambda row: row.due_s)
    start_s = kept[0].due_s
    if (days := (kept[-1].due_s - start_s) / rate_scale / 86_400) > MAX_DAYS:
        raise InputError(
            f"{path}: the trace spans {days:,.0f} days, and the limit is {MAX_DAYS}. "
            "Look for a stray timestamp, cut the trace, or raise --rate-scale."
        )
    requests = [row._replace(due_s=round((row.due_s - start_s) / rate_scale, 6)) for row in kept]
    return Trace(requests, dict(+irregular), start_s if _DATES_S[0] < start_s < _DATES_S[1] else None)


def _read_rows(path: Path) -> list[Request]:
    lines = numbered_lines(path, _MAX_LINE)
    if not (head := list(itertools.islice(lines, HEADER_WITHIN_LINES))):
        return []
    below_title = list(itertools.dropwhile(lambda line: not _END_OF_TITLE.search(line[1]), head))
    if below_title and below_title[0][1].lstrip().startswith(("{", "[")):
        return mooncake_rows(_at_most(itertools.chain(below_title, lines)))
    return csv_rows(_at_most(itertools.chain(head, lines)))


def _at_most(lines: Iterable[Line]) -> Iterator[Line]:
    for count, line in enumerate(lines):
        if count > MAX_REQUESTS:
            raise BadLine(line[0], f"a trace may have at most {MAX_REQUESTS:,} rows; cut it")
        yield line
