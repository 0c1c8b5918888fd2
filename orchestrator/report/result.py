"""A run's figures and its files: `result.json`, and a load test's row for each request."""

import csv
import io
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, TrimtabError
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.timeline import History
from orchestrator.traffic.request import Cost, Outcome, attainment, cached_share, holds, percentile_ms, token_totals

FORMAT = 1
_LATE_MS = 20
_COLUMNS = ("due_s", "lateness_s", "input_tokens", "cached_tokens", "output_tokens", "ttft_s", "itl_s", "error")


@dataclass(frozen=True)
class Run:
    engine: str
    targets: LatencyTargets
    outcomes: Sequence[Outcome]
    gpu_hours: float | None
    history: History
    notes: Sequence[str] = ()
    cost: Cost | None = None


def summarize(run: Run) -> dict[str, Any]:
    outcomes, targets = run.outcomes, run.targets
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    ttfts, itls = [outcome.ttft_s for outcome in outcomes], [outcome.itl_s for outcome in outcomes]
    return {
        "format": FORMAT,
        "engine": run.engine,
        "targets": {"ttft_ms": targets.ttft_s * 1000, "itl_ms": targets.itl_s * 1000, "attainment": targets.attainment},
        "requests": len(outcomes),
        "failed": errors.total(),
        "errors": dict(errors),
        "attainment": attainment(outcomes, targets),
        "holds": holds(outcomes, targets),
        "ttft_p50_ms": percentile_ms(ttfts, 50),
        "ttft_p95_ms": percentile_ms(ttfts, 95),
        "ttft_p99_ms": percentile_ms(ttfts, 99),
        "ttft_max_ms": percentile_ms(ttfts, 100),
        "itl_p50_ms": percentile_ms(itls, 50),
        "itl_p95_ms": percentile_ms(itls, 95),
        "itl_p99_ms": percentile_ms(itls, 99),
        "cached_share": cached_share(outcomes),
        "gpu_hours": run.gpu_hours,
        "tokens": token_totals(outcomes),
        "cost": run.cost and asdict(run.cost),
        "timeline": [
            {
                "time_s": round(change.time_s, 3),
                "desired": {key.role: size for key, size in change.desired.items()},
                "reason": change.reason,
            }
            for change in run.history.changes
        ],
        "forecasts": [
            {"time_s": round(time_s, 3), "pool": key.role, "load": round(told.load, 2), "ahead_s": told.ahead_s}
            | {"expected": round(told.expected, 2), "period_s": told.period_s}
            for time_s, key, told in run.history.thinned_forecasts()
        ],
        "alerts": [{"time_s": round(time_s, 3), "text": text} for time_s, text in run.history.alerts],
        "notes": list(run.notes),
    }


def make_folder(folder: Path) -> None:
    """Called before a run, so that a bad --out wastes none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot make the folder {folder}: {error.strerror}") from None


def write_file(path: Path, text: str) -> Path:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TrimtabError(f"Cannot write {path}: {error.strerror}") from None
    return path


def write_result(result: dict[str, Any], folder: Path) -> Path:
    return write_file(folder / "result.json", json.dumps(result, indent=1) + "\n")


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
    """A server that is overloaded makes a client on its machine late too, so lateness alone blames nobody."""
    late_ms = percentile_ms((outcome.lateness_s for outcome in run.outcomes), 99) or 0
    if late_ms <= _LATE_MS:
        return []
    lateness = f"sent 1% of requests {late_ms:,.0f} ms late or more"
    on_time = [replace(one, ttft_s=one.ttft_s and one.ttft_s - one.lateness_s) for one in run.outcomes]
    if not holds(on_time, run.targets):
        return [f"the server is the bottleneck: the client {lateness}, but the targets would not hold without that"]
    return [f"the client is the bottleneck: it {lateness}, which counts in TTFT"]


def write_requests_csv(run: Run, folder: Path) -> None:
    text = io.StringIO()
    rows = csv.writer(text)
    rows.writerow([*_COLUMNS, "attains"])
    for outcome in run.outcomes:
        cells = (getattr(outcome, column) for column in _COLUMNS)
        rows.writerow([*(f"{c:.6f}" if isinstance(c, float) else c for c in cells), int(outcome.attains(run.targets))])
    write_file(folder / "requests.csv", text.getvalue())
