"""Usage and requests' records, for the terminal."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from orchestrator.report.tables import plain_table
from orchestrator.report.words import milliseconds, percent

Fields = Mapping[str, Any]
_COUNTS = ("requests", "errors", "prompt_tokens", "cached_tokens", "output_tokens")
_PHASES = {
    "gateway": "being uploaded, or waiting for the model to wake",
    "queue": "being tokenized, and in the router's queue",
    "prefill": "from a worker's taking it to the first token",
    "decode": "from the first token to the last",
}
_STATUSES = {499: "499 (the client left)", 502: "502 (failed after it had begun)"}


def usage_view(usage: Fields) -> Iterator[RenderableType]:
    total = usage["total"]
    yield f"From {_moment(usage['start_s'])} to {_moment(usage['end_s'])}"
    priced = ["cost"] if "cost" in total else []
    table = _unbroken(
        "client", "model", "requests", "errors", "prompt", "cached", "output", "attained", "GPU-h", *priced
    )
    for row in (*usage["rows"], total | {"client": "total"}):
        attainment = percent(row["attainment"]) if "attainment" in row else "-"
        cost = [f"{row['cost']:,.{2 if total['cost'] >= 10 else 4}f}" if "cost" in row else "-" for _ in priced]
        counts = (f"{row[name]:,}" for name in _COUNTS)
        table.add_row(row["client"], row["model"], *counts, attainment, f"{row['gpu_hours']:,.3f}", *cost)
    yield table
    if priced and total["unpriced_gpu_hours"]:
        yield f"The cost leaves out {total['unpriced_gpu_hours']:,.3f} GPU-hours that had no price."
    if total["untimed"]:
        yield f"Attainment leaves out {total['untimed']:,} requests that were not timed."


def request_view(record: Fields) -> Table:
    table, phases = plain_table("", ""), _phases_s(record)
    verdict = {True: "met both targets", False: "missed", None: "was not timed"}[record.get("attains")]
    prompt, cached, output = (record[f"{kind}_tokens"] for kind in ("prompt", "cached", "output"))
    rows = {
        "id": _printable(record["id"]),
        "arrived": _moment(record["time_s"]),
        "client": record["client"],
        "model": record["model"],
        "variant": record["variant"],
        "route": _printable(record["route"]),
        "status": f"{_STATUSES.get(record['status'], record['status'])}; {verdict}",
        "tokens": f"{prompt:,} prompt, {cached:,} of them cached; {output:,} output",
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
    table = _unbroken("id", "client", "model", "status", "prompt", "TTFT", *_PHASES)
    for record in records:
        times = map(_time, (record.get("ttft_s"), *map(_phases_s(record).get, _PHASES)))
        about = (record["client"], record["model"], str(record["status"]), f"{record['prompt_tokens']:,}")
        table.add_row(_printable(record["id"]), *about, *times)
    return table


def not_found(answer: Fields) -> str:
    kept = f"reach back to {_moment(answer['oldest_s'])}" if "oldest_s" in answer else "are empty"
    return f"No request has that id. This controller's records {kept}, and one appears a few seconds after its end."


def _phases_s(record: Fields) -> dict[str, float]:
    phases, ttft_s = {"gateway": record["gateway_s"]}, record.get("ttft_s")
    if "queue_s" in record:
        phases["queue"] = record["queue_s"]
    if ttft_s is not None:
        phases |= {"prefill": max(ttft_s - sum(phases.values()), 0), "decode": max(record["total_s"] - ttft_s, 0)}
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


def _moment(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(time_s))
