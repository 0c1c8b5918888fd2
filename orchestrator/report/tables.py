"""Tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.report.result import percentile_ms
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.request import Outcome

ENGINE_NOTES = {"mock": "Dynamo's real frontend and router, with mock workers: GPU timing is simulated"}


def plain_table(*columns: str, title: str | None = None) -> Table:
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_header=any(columns))


def milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f} ms"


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
    targets = result["targets"]
    table.add_row("engine", f"{result['engine']} ({ENGINE_NOTES[result['engine']]})")
    table.add_row("requests", f"{result['requests']:,}, of which {result['failed']:,} failed")
    if result["attainment"] is not None:
        table.add_row("attainment", f"{result['attainment']:.1%} (target {targets['attainment']:.1%})")
    for name, columns in (("ttft", ("p50", "p99", "max")), ("itl", ("p50", "p99"))):
        figures = ", ".join(f"{column} {milliseconds(result[f'{name}_{column}_ms'])}" for column in columns)
        table.add_row(name.upper(), f"{figures} (target {milliseconds(targets[f'{name}_ms'])})")
    table.add_row("GPU-hours", f"{result['gpu_hours']:.3g}")
    for role in result["timeline"][0]["desired"]:
        sizes = [change["desired"][role] for change in result["timeline"]]
        table.add_row(f"{role} workers", f"{sizes[0]} at first, {max(sizes)} at most, {sizes[-1]} at the end")
    return table
