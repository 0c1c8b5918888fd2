"""Tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.report.words import figures, milliseconds
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.request import Outcome
from orchestrator.traffic.score import percentile_ms


def plain_table(*columns: str, title: str | None = None) -> Table:
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_header=any(columns))


def live_table(
    title: str, pools: Mapping[PoolKey, WorkerCounts], recent: Sequence[Outcome], targets: LatencyTargets
) -> Table:
    table = plain_table("pool", "desired", "starting", "ready", "draining", "p95 latency", "target", title=title)
    ttft = ("TTFT", percentile_ms((outcome.ttft_s for outcome in recent), 95), targets.ttft_s)
    itl = ("ITL", percentile_ms((outcome.itl_s for outcome in recent), 95), targets.itl_s)
    for key, counts in pools.items():
        name, measured_ms, target_s = ttft if key.role.prefills else itl
        sizes = (counts.desired, counts.starting, counts.ready, counts.draining)
        table.add_row(key.role, *map(str, sizes), f"{name} {milliseconds(measured_ms)}", milliseconds(target_s * 1000))
    return table


def summary_table(result: Mapping[str, Any]) -> Table:
    table = plain_table("", "")
    for name, text in figures(result):
        table.add_row(name, text)
    return table
