"""A run's figures, and `result.json`."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.timeline import Change
from orchestrator.errors import InputError
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.request import Outcome

FORMAT = 1


@dataclass(frozen=True)
class Run:
    engine: str
    targets: LatencyTargets
    outcomes: Sequence[Outcome]
    gpu_hours: float
    timeline: Sequence[Change]


def percentile_ms(seconds: Iterable[float | None], percent: float) -> float | None:
    measured = [value for value in seconds if value is not None]
    return round(float(np.percentile(measured, percent)) * 1000, 1) if measured else None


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
        "attainment": sum(outcome.attains(targets) for outcome in outcomes) / len(outcomes) if outcomes else None,
        "ttft_p50_ms": percentile_ms(ttfts, 50),
        "ttft_p99_ms": percentile_ms(ttfts, 99),
        "ttft_max_ms": percentile_ms(ttfts, 100),
        "itl_p50_ms": percentile_ms(itls, 50),
        "itl_p99_ms": percentile_ms(itls, 99),
        "gpu_hours": run.gpu_hours,
        "timeline": [
            {
                "time_s": round(change.time_s, 3),
                "desired": {key.role: size for key, size in change.desired.items()},
                "reason": change.reason,
            }
            for change in run.timeline
        ],
    }


def make_folder(folder: Path) -> None:
    """Called before a run, so that a bad --out wastes none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot make the folder {folder}: {error.strerror}") from None


def write_result(result: dict[str, Any], folder: Path) -> Path:
    path = folder / "result.json"
    path.write_text(json.dumps(result, indent=1) + "\n")
    return path
