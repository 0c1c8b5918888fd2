"""What only a load test has to report: goodput, the client's own lateness, and a row per request."""

import csv
import io
from pathlib import Path
from typing import Any

from orchestrator.report.result import Run, write_file
from orchestrator.traffic.score import percentile_ms

_LATE_MS = 20
_COLUMNS = ("due_s", "lateness_s", "input_tokens", "cached_tokens", "output_tokens", "ttft_s", "itl_s", "error")


def client_figures(run: Run) -> dict[str, Any]:
    ends_s = (o.due_s + (o.ttft_s or 0) + (o.itl_s or 0) * (o.output_tokens - 1) for o in run.outcomes)
    duration_s = max(ends_s, default=0) or 1
    return {
        "duration_s": duration_s,
        "goodput_per_s": sum(outcome.attains(run.targets) for outcome in run.outcomes) / duration_s,
        "output_tokens_per_s": sum(outcome.output_tokens for outcome in run.outcomes) / duration_s,
        "cached_tokens": sum(outcome.cached_tokens for outcome in run.outcomes),
        "lateness_p99_ms": percentile_ms((outcome.lateness_s for outcome in run.outcomes), 99),
    }


def client_warnings(run: Run) -> list[str]:
    late_ms = percentile_ms((outcome.lateness_s for outcome in run.outcomes), 99) or 0
    warning = (
        f"the client is the bottleneck: it sent 1% of requests {late_ms:,.0f} ms late or more, which counts in TTFT"
    )
    return [warning] if late_ms > _LATE_MS else []


def write_requests_csv(run: Run, folder: Path) -> None:
    text = io.StringIO()
    rows = csv.writer(text)
    rows.writerow([*_COLUMNS, "attains"])
    for outcome in run.outcomes:
        cells = (getattr(outcome, column) for column in _COLUMNS)
        rows.writerow([*(f"{c:.6f}" if isinstance(c, float) else c for c in cells), int(outcome.attains(run.targets))])
    write_file(folder / "requests.csv", text.getvalue())
