"""Reads a recorded trace as requests in order of time, and works out which prefixes they share."""

import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.files.choices import TimeUnit
from orchestrator.files.tables import HEADER_WITHIN_LINES, BadLine, Line, numbered_lines
from orchestrator.files.timestamps import DATES_S
from orchestrator.traffic.rates import MAX_REQUESTS, at_rate
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request
from orchestrator.traffic.trace_formats import JsonRow, csv_rows, json_rows

_SIZES = [1 << power for power in range(14)]
_NEARLY_ALL = 0.95
MAX_DAYS = 31
_MAX_LINE = 1_000_000
_END_OF_TITLE = re.compile(r"[{}]|^\s*\[\s*$|timestamp", re.IGNORECASE)
_NOTES = {
    "empty": "rows without prompt or answer tokens are left out",
    "unsorted": "rows were out of order, and are sorted by time",
    "surplus_hash_ids": "rows have more hash_ids than their prompts have blocks; the surplus is ignored",
    "other_block_size": "rows have another block size than most, and are taken to share no prefix",
    "other_models": "rows are for other models, and are left out",
    "whole_minutes": "rows have times in whole minutes, so each minute's requests come at once",
}


def block_size_of(rows: Sequence[JsonRow]) -> int:
    """The tokens behind each id: as the rows state it, or as their lengths show it."""
    if stated := Counter(row.block_size for row in rows if row.block_size and row.hash_ids):
        return stated.most_common(1)[0][0]
    if not (pairs := [(row.input_length, len(row.hash_ids)) for row in rows if row.hash_ids]):
        return TRACE_BLOCK_TOKENS
    tokens, ids = np.array(pairs).T
    fitting = [size for size in _SIZES if np.mean(abs(ids - tokens / size) < 1) >= _NEARLY_ALL]
    # Fewer ids than blocks may also name only the shared beginning, unless they follow the prompts' lengths.
    if len(fitting) == 1 and (fitting[0] < TRACE_BLOCK_TOKENS or len(set(ids)) > 2):
        return fitting[0]
    if np.mean(ids - tokens / TRACE_BLOCK_TOKENS < 2) >= _NEARLY_ALL:
        return TRACE_BLOCK_TOKENS
    each = f"about {tokens.sum() / ids.sum():.3g} prompt tokens, where Mooncake has {TRACE_BLOCK_TOKENS}"
    raise BadLine(None, f"there is one of its hash_ids for {each}; give their size as --hash-block-size")


def shared_tokens(requests: Iterable[Request]) -> list[int]:
    """Of each prompt, those with which an earlier one began too: what a cache without a limit would have."""
    prefixes: set[int] = set()
    counts = []
    for request in requests:
        known, prefix, ids = len(prefixes), 0, request.block_ids[: request.blocks]
        prefixes.update([prefix := hash((prefix, block)) for block in ids])
        counts.append(min((len(ids) - len(prefixes) + known) * request.block_tokens, request.input_tokens))
    return counts


@dataclass(frozen=True)
class Trace:
    requests: list[Request]  # the first is due at time 0
    irregular: dict[str, int]  # rows, by what was wrong with them
    start_s: float | None = None  # since 1970, if its timestamps have dates

    @property
    def rate(self) -> float:
        return len(self.requests) / max(self.requests[-1].due_s, 1)

    @cached_property
    def shared_tokens(self) -> list[int]:
        return shared_tokens(self.requests)

    def shares_prefixes(self) -> bool:
        return any(self.shared_tokens)

    def notes(self) -> list[str]:
        return [f"{count:,} {_NOTES[kind]}" for kind, count in self.irregular.items()]

    def facts(self) -> dict[str, float]:
        count, prompt_tokens = len(self.requests), sum(request.input_tokens for request in self.requests)
        return {
            "requests": count,
            "duration_s": self.requests[-1].due_s,
            "rate": self.rate,
            "mean_input_tokens": prompt_tokens / count,
            "mean_output_tokens": sum(request.output_tokens for request in self.requests) / count,
            "shared_share": sum(self.shared_tokens) / prompt_tokens,
        }

    def __str__(self) -> str:
        return (
            "{requests:,} requests over {duration_s:,.6g} s, {rate:.3g} a second; on average {mean_input_tokens:,.0f} "
            "prompt and {mean_output_tokens:,.0f} answer tokens; {shared_share:.0%} of prompt tokens are shared"
        ).format_map(self.facts())


def read_trace(
    path: Path,
    rate_scale: float = 1.0,
    *,
    time_unit: TimeUnit | None = None,
    block_size: int | None = None,
    model: str | None = None,
) -> Trace:
    """`rate_scale` multiplies the requests a second. If some rows name `model`, the others are left out."""
    if not (math.isfinite(rate_scale) and rate_scale > 0):
        raise InputError("--rate-scale: must be a number above 0")
    try:
        rows, irregular = _read_rows(path, time_unit and TimeUnit(time_unit), block_size, model)
    except BadLine as bad:
        raise bad.in_file(path) from None
    kept = [row for row in rows if row.input_tokens and row.output_tokens]  # BurstGPT logs failures with none
    if not kept:
        raise InputError(f"{path}: the trace has 0 requests" + (f" ({len(rows):,} rows lack tokens)" if rows else ""))
    minutes = {row.due_s / 60 for row in kept}
    is_coarse = len(kept) > 5 * len(minutes) > 5 and all(minute.is_integer() for minute in minutes)
    irregular.update(
        empty=len(rows) - len(kept),
        unsorted=sum(later.due_s < earlier.due_s for earlier, later in itertools.pairwise(kept)),
        surplus_hash_ids=sum(len(row.block_ids) > row.blocks for row in kept),
        whole_minutes=len(kept) * is_coarse,
    )
    kept.sort(key=lambda row: row.due_s)
    start_s = kept[0].due_s
    requests = at_rate([row._replace(due_s=round(row.due_s - start_s, 6)) for row in kept], rate_scale)
    if (days := requests[-1].due_s / 86_400) > MAX_DAYS:
        raise InputError(
            f"{path}: the trace spans {days:,.0f} days, and the limit is {MAX_DAYS}. "
            "Look for a stray timestamp, give its --time-unit, cut the trace, or raise --rate-scale."
        )
    return Trace(requests, dict(+irregular), start_s if DATES_S[0] < start_s < DATES_S[1] else None)


def _read_rows(
    path: Path, unit: TimeUnit | None, block_size: int | None, model: str | None
) -> tuple[list[Request], Counter[str]]:
    if path.is_file():  # counting is quick and takes no memory, but a pipe can be read only once
        deque(_at_most(numbered_lines(path, _MAX_LINE)), maxlen=0)
    lines = numbered_lines(path, _MAX_LINE)
    if not (head := list(itertools.islice(lines, HEADER_WITHIN_LINES))):
        return [], Counter()
    below_title = list(itertools.dropwhile(lambda line: not _END_OF_TITLE.search(line[1]), head))
    if not (below_title and below_title[0][1].lstrip().startswith(("{", "["))):
        return csv_rows(_at_most(itertools.chain(head, lines)), unit), Counter()
    every = json_rows(_at_most(itertools.chain(below_title, lines)), unit)
    rows = [row for row in every if row.model == model] or every  # or they are a load that it would take over
    size = block_size or block_size_of(rows)
    others = [row for row in rows if row.hash_ids and row.block_size not in (0, size) and not block_size]
    for row in others:
        row.hash_ids = ()
    requests = [Request(row.timestamp, row.input_length, row.output_length, row.hash_ids, size) for row in rows]
    return requests, Counter(other_models=len(every) - len(rows), other_block_size=len(others))


def _at_most(lines: Iterable[Line]) -> Iterator[Line]:
    for count, line in enumerate(lines):
        if count > MAX_REQUESTS:
            raise BadLine(line[0], f"a trace may have at most {MAX_REQUESTS:,} rows; cut it")
        yield line
