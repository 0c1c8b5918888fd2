"""Usage and requests' records, for the terminal and as CSV."""

import csv
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TextIO

from rich.console import RenderableType
from rich.table import Table

from orchestrator.files.moments import Period
from orchestrator.report.words import milliseconds, percent, plain_table

Fields = Mapping[str, Any]
_COUNTS = ("requests", "errors", "prompt_tokens", "cached_tokens", "output_tokens")
_PHASES = {
    "gateway": "being uploaded, or waiting for room or for the model to wake",
    "queue": "being tokenized, and in the router's queue",
    "prefill": "from a worker's taking it to the first token",
    "unknown": "after the gateway; no frontend has told how this was spent",
    "decode": "from the first token to the last",
}
_PERIOD_FORMATS = {Period.HOUR: "%Y-%m-%d %H:%M", Period.DAY: "%Y-%m-%d", Period.MONTH: "%Y-%m"}
_GAPS_SHOWN = 10
_GATEWAY_LOST = "a gateway was lost, with any requests that it had yet to report"
_NOT_TEXT = re.compile(
    r"[=+@-]|[\d.][\d.:/e+-]*$|(true|false)$|(\d+-?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[-.]?\d+$",
    re.IGNORECASE,
)
_STATUSES = {499: "499 (the client left)", 502: "502 (failed after it had begun)"}


def with_whole_counts(usage: dict[str, Any]) -> dict[str, Any]:
    """The control API gives counts as doubles."""
    for period in (usage, *usage["periods"]):
        for row in (*period["rows"], period["total"], *_by_variant(period)):
            row |= {name: round(row[name]) for name in (*_COUNTS, "untimed", "estimated")}
    for gap in usage["gaps"]:
        gap |= {"requests": round(gap["requests"])} if "requests" in gap else {}
    return usage


def usage_view(usage: Fields, by: Period | None) -> Iterator[RenderableType]:
    total = usage["total"]
    yield f"From {moment(usage['start_s'])} to {moment(usage['end_s'])}"
    has_variants = any(row["variant"] not in ("", row["model"]) for row in _by_variant(usage))
    names = [*([by.value] if by else []), "client", "model", *(["variant"] if has_variants else [])]
    priced = ["cost"] if "cost" in total else []
    table = _unbroken(*names, "requests", "errors", "prompt", "cached", "output", "attained", "GPU-h", *priced)
    rows: list[Fields] = [
        row | ({by.value: time.strftime(_PERIOD_FORMATS[by], time.localtime(period["start_s"]))} if by else {})
        for period in (usage["periods"] if by else [usage])
        for row in (_by_variant(period) if has_variants else period["rows"])
    ]
    for row in (*rows, total | {names[0]: "total"}):
        attainment = percent(row["attainment"]) if "attainment" in row else "-"
        cost = [f"{row['cost']:,.{2 if total['cost'] >= 10 else 4}f}" if "cost" in row else "-" for _ in priced]
        counts = (f"{row[name]:,}" for name in _COUNTS)
        table.add_row(*(row[name] for name in names), *counts, attainment, f"{row['gpu_hours']:,.3f}", *cost)
    yield table
    yield from usage_caveats(usage)


def write_csv(usage: Fields, file: TextIO) -> None:
    names = ("client", "model", "variant")
    figures = (*_COUNTS, "attainment", "untimed", "estimated", "gpu_hours", "unpriced_gpu_hours", "cost")
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("start", "end", *names, *figures))
    for period in usage["periods"] or [usage]:
        span = [datetime.fromtimestamp(int(period[end])).astimezone().isoformat() for end in ("start_s", "end_s")]
        for row in _by_variant(period):
            writer.writerow(
                (*span, *(_as_text(row[name]) for name in names), *(_decimal(row.get(name)) for name in figures))
            )


def usage_caveats(usage: Fields) -> Iterator[str]:
    total = usage["total"]
    if "cost" in total and total["unpriced_gpu_hours"]:
        yield f"The cost leaves out {total['unpriced_gpu_hours']:,.3f} GPU-hours that had no price."
    if total["untimed"]:
        yield f"Attainment leaves out {total['untimed']:,} requests that were not timed."
    if total["estimated"]:
        yield f"The tokens of {total['estimated']:,} requests are estimates: they ended before anyone counted them."
    yield from caveats(usage)


def caveats(answer: Fields) -> Iterator[str]:
    """Why an answer of the control API may be incomplete."""
    gaps = answer["gaps"]
    for gap in gaps[-_GAPS_SHOWN:]:
        lost = f"{gap['requests']:,.0f} requests were not counted" if "requests" in gap else _GATEWAY_LOST
        yield f"Gap from {moment(gap['start_s'])} to {moment(gap['end_s'])}: {lost}."
    if len(gaps) > _GAPS_SHOWN:
        yield f"There are {len(gaps) - _GAPS_SHOWN:,} earlier gaps, which `usage --json` lists."
    yield from (f"{problem.rstrip('.')}." for problem in answer["problems"])


def _by_variant(usage: Fields) -> list[dict[str, Any]]:
    return [part for row in usage["rows"] for part in row["variants"]]


def _as_text(name: str) -> str:
    """A spreadsheet would take some names for a formula, a number or a date, unless an apostrophe comes first."""
    return f"'{name}" if _NOT_TEXT.match(name) else name


def _decimal(number: float | None) -> str:
    return "" if number is None else f"{number:.6f}".rstrip("0").rstrip(".")


def request_view(record: Fields) -> Table:
    table, phases = plain_table("", ""), _phases_s(record)
    verdict = {True: "met both targets", False: "missed", None: "was not timed"}[record.get("attains")]
    prompt, cached, output = (record[f"{kind}_tokens"] for kind in ("prompt", "cached", "output"))
    rows = {
        "id": _printable(record["id"]),
        "arrived": moment(record["time_s"]),
        "client": record["client"],
        "model": record["model"],
        "variant": record["variant"],
        "route": _printable(record["route"]),
        "status": f"{_STATUSES.get(record['status'], record['status'])}; {verdict}",
        "tokens": f"{prompt:,} prompt, {cached:,} of them cached; {output:,} output"
        + " (estimated)" * record["is_estimated"],
        "TTFT": _time(record.get("ttft_s")),
        "ITL": _time(record.get("itl_s")),
        "workers": " then ".join(dict.fromkeys(filter(None, (record["prefill_worker"], record["decode_worker"])))),
        **{name: f"{_time(seconds)} {_PHASES[name]}" for name, seconds in phases.items()},
        "total": _time(record["total_s"]),
    }
    for name, text in rows.items():
        if text:
            table.add_row(name, text)
    return table


def slowest_view(records: Sequence[Fields]) -> Table:
    phases = [name for name in _PHASES if name != "unknown" or any(name in _phases_s(one) for one in records)]
    table = _unbroken("id", "client", "model", "status", "prompt", "TTFT", *phases)
    for record in records:
        times = map(_time, (record.get("ttft_s"), *map(_phases_s(record).get, phases)))
        about = (record["client"], record["model"], str(record["status"]), f"{record['prompt_tokens']:,}")
        table.add_row(_printable(record["id"]), *about, *times)
    return table


def none_found(what: str, answer: Fields) -> str:
    kept = f"reach back to {moment(answer['oldest_s'])}" if "oldest_s" in answer else "are empty"
    return f"No request {what}. The records {kept}, and one appears a few seconds after its request ends."


def _phases_s(record: Fields) -> dict[str, float]:
    """Only a frontend's report tells the queue from prefill, and some requests never have one."""
    phases, ttft_s = {"gateway": record["gateway_s"]}, record.get("ttft_s")
    if "queue_s" in record:
        phases["queue"] = record["queue_s"]
    rest = "prefill" if "queue_s" in record and ttft_s is not None else "unknown"
    phases[rest] = max((record["total_s"] if ttft_s is None else ttft_s) - sum(phases.values()), 0)
    if ttft_s is not None:
        phases["decode"] = max(record["total_s"] - ttft_s, 0)
    return phases


def _unbroken(*columns: str) -> Table:
    """A narrow terminal folds a cell, and never cuts a number or an id short."""
    table = plain_table(*columns)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else "?" for sign in text)


def _time(seconds: float | None) -> str:
    return milliseconds(None if seconds is None else seconds * 1000)


def moment(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(time_s))
