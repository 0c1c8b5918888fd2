"""Puts a result into words and tables, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.scaling.goal import TAIL_FACTOR, LatencyTargets
from orchestrator.traffic.request import Outcome, percentile_ms

ENGINE_NOTES = {
    "mock": "Dynamo's real frontend and router, with mock workers: GPU timing is simulated",
    "simulated": "Dynamo's simulator, in virtual time",
    "cpu": "real vLLM, on the CPU",
    "gpu": "real vLLM, on GPUs",
    "unknown": "whatever the endpoint runs; --controller would tell",
}


def clock(time_s: float) -> str:
    minutes, seconds = divmod(round(time_s), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f} ms"


def percent(share: float) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return f"{int(share * 1000 + 1e-9) / 10:g}%"


def money(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:,.{0 if amount >= 1000 else 2 if amount >= 0.1 else 4}f}"


def cost_in_words(cost: Mapping[str, Any]) -> str:
    hour, month, tokens, output = (
        money(cost[f"per_{unit}"]) for unit in ("hour", "month", "million_tokens", "million_output_tokens")
    )
    return f"{hour} an hour, {month} a month, {tokens} per million tokens ({output} per million output tokens)"


def verdict(result: Mapping[str, Any]) -> str:
    if result["attainment"] is None:
        return "No request was answered."
    targets = result["targets"]
    met = f"{percent(result['attainment'])} of requests met both targets"
    cost = "" if result["gpu_hours"] is None else f", on {result['gpu_hours']:.3g} GPU-hours"
    if result["holds"]:
        return f"The targets hold: {met}{cost}."
    if result["attainment"] < targets["attainment"]:
        return f"The targets do not hold: {met}{cost}. {percent(targets['attainment'])} should."
    tail = f"p99 TTFT is {milliseconds(result['ttft_p99_ms'])}, over {TAIL_FACTOR} times its target"
    return f"The targets do not hold: {met}{cost}, but {tail}."


def figures(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "engine", f"{result['engine']} ({ENGINE_NOTES[result['engine']]})"
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in result["errors"].items())
    yield "requests", f"{result['requests']:,}, of which {result['failed']:,} failed" + (f": {kinds}" if kinds else "")
    for name, columns in (("ttft", ("p50", "p99", "max")), ("itl", ("p50", "p99"))):
        measured = ", ".join(f"{column} {milliseconds(result[f'{name}_{column}_ms'])}" for column in columns)
        yield name.upper(), f"{measured} (target {milliseconds(result['targets'][f'{name}_ms'])})"
    if "goodput_per_s" in result:
        yield "goodput", f"{result['goodput_per_s']:.3g} requests a second met both targets"
    if "search" in result:
        yield "highest rate", f"{result['max_rate']:.3g} requests a second" if result["max_rate"] else "none holds"
    if result["cached_share"] is not None:
        yield "cached", f"{percent(result['cached_share'])} of prompt tokens"
    if result.get("cost"):
        yield "cost", cost_in_words(result["cost"])
    for role in result["timeline"][0]["desired"] if result["timeline"] else ():
        sizes = [change["desired"][role] for change in result["timeline"]]
        yield f"{role} workers", f"{sizes[0]} at first, {max(sizes)} at most, {sizes[-1]} at the end"
    for note in result["notes"]:
        yield "note", note
    if alerts := result["alerts"]:
        yield "alerts", f"{len(alerts)}; the last, at {clock(alerts[-1]['time_s'])}: {alerts[-1]['text']}"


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
