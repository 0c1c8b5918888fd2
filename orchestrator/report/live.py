"""A span of live traffic as a run, so that it gets the same page and figures as a replay."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from orchestrator.pools import PoolKey, Role
from orchestrator.report.result import Run
from orchestrator.report.usage import caveats
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.timeline import Change, History
from orchestrator.traffic.request import Outcome

Fields = Mapping[str, Any]
MAX_REQUESTS = 3_000_000
_ERRORS = {499: "left by the client", 502: "cut short"}


def live_run(
    records: Iterable[Fields],
    history: Fields,
    status: Fields,
    start_s: float,
    end_s: float,
    advance: Callable[[float], None],
) -> tuple[Run, float]:
    """Also gives the time from which it counts, which is later than `start_s` if the deployment began later."""
    outcomes, untimed = list[Outcome](), 0
    known_s = [event["time_s"] for event in history["events"][:1]]
    for number, record in enumerate(records):
        if not number:
            start_s = max(start_s, min(record["time_s"], *known_s, end_s))
        if record["status"] == 200 and "ttft_s" not in record:
            untimed += 1
        else:
            outcomes.append(_outcome_of(record, start_s))
        advance(number)
    notes = list(caveats(history))
    if untimed:
        notes.append(f"{untimed:,} requests were answered but not timed, and are left out")
    targets = LatencyTargets(status["ttft_target_s"], status["itl_target_s"], status["attainment_target"])
    pools = _history_of(history, start_s, list(status["pools"]))
    return Run(status["engine"], targets, outcomes, history["gpu_hours"], pools, notes), start_s


def _outcome_of(record: Fields, start_s: float) -> Outcome:
    status, tokens = record["status"], (record[f"{kind}_tokens"] for kind in ("prompt", "output", "cached"))
    error = None if status == 200 else _ERRORS.get(status, f"HTTP {status}")
    prompt, output, cached = tokens
    return Outcome(
        record["time_s"] - start_s,
        prompt,
        output,
        0 if error else cached,
        record.get("ttft_s"),
        record.get("itl_s"),
        error,
    )


def _history_of(history: Fields, start_s: float, roles: list[str]) -> History:
    found = History()
    for event in history["events"]:
        time_s = max(event["time_s"] - start_s, 0)
        if event["is_alert"]:
            found.alerts.extend([(time_s, event["text"])] if event["time_s"] >= start_s else [])
            continue
        desired, ready = (
            {PoolKey(history["model"], role): event[kind].get(role, 0) for role in Role if role in roles}
            for kind in ("desired", "ready")
        )
        if not time_s:  # only the last of those before the span counts
            found.changes.clear()
            found.ready.clear()
        if not found.changes or found.changes[-1].desired != desired:
            found.changes.append(Change(time_s, desired, event["text"] if found.changes else "initial sizes"))
        found.ready.append((time_s, ready))
    return found
