"""The control API's status, for the terminal."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType

from orchestrator.pools import MOVABLE, Role
from orchestrator.report.words import clock, milliseconds, percent, plain_table


def status_view(status: Mapping[str, Any]) -> Iterator[RenderableType]:
    budget = f" of {status['gpu_budget']}" if "gpu_budget" in status else ""
    yield f"Scaling is {status['mode'] or 'not running yet'}. {status['gpus']}{budget} GPUs are in use."
    yield from (f"Problem: {problem}" for problem in status["problems"])
    for name, model in sorted(status["models"].items()):
        yield f"\n{name} ({model['engine']} engine): {'; '.join(_slis(model))}"
        table = plain_table("pool", "desired", "pending", "starting", "ready", "draining", "waiting", "skew", "state")
        for role in Role:
            if pool := model["pools"].get(role):
                counts = (pool[state] for state in ("desired", "pending", "starting", "ready", "draining"))
                skew = f"{pool['skew']:.1f}x" if "skew" in pool else "-"
                table.add_row(role, *map(str, (*counts, pool["waiting"])), skew, _state(pool))
        yield table
        joined = {role: model["pools"].get(role, {}).get("role_changes", 0) for role in MOVABLE}
        if any(joined.values()):
            yield "Changes of role so far: " + ", ".join(f"{count} to {role}" for role, count in joined.items())
        yield from (f"{source} is {version}" for source, version in sorted(model.get("versions", {}).items()))
        yield from (f"{role}: {_forecast(pool)}" for role in Role if "load" in (pool := model["pools"].get(role, {})))
    if clients := status.get("heaviest_clients"):
        yield "Most tokens of late: " + ", ".join(f"{one['client']} {one['share']:.0%}" for one in clients)
    yield from (f"{_time_of_day(decision['time_s'])} {decision['text']}" for decision in status["decisions"])


def _slis(model: Mapping[str, Any]) -> Iterator[str]:
    yield f"{model.get('requests_per_s', 0):.1f} requests/s"
    for name in ("ttft", "itl"):
        measured = milliseconds(model[f"{name}_s"] * 1000 if f"{name}_s" in model else None)
        yield f"mean {name.upper()} {measured} (target {milliseconds(model[f'{name}_target_s'] * 1000)})"
    if "attainment_estimate" in model:
        yield f"attainment {model['attainment_estimate']:.0%} (target {percent(model['attainment_target'])})"
    if "cached_share" in model:
        yield f"{model['cached_share']:.0%} of prompt tokens cached"
    if hits := model["cache_hits"]:
        yield "hits so far: " + ", ".join(
            f"{tier} {hits[tier]:.0%}" for tier in ("engine", "RAM", "disk", "shared", "disk or shared") if tier in hits
        )
    if "acceptance_rate" in model:
        yield f"{model['acceptance_rate']:.0%} of drafted tokens accepted"
    if model["share"] < 1 or "rollout" in model:
        yield f"{model['share']:.0%} of the requests for {model['public_name']}"
    if "rollout" in model:
        yield model["rollout"]["text"]
    if model["revisions"] > 1:
        yield "upgrading"


def _forecast(pool: Mapping[str, Any]) -> str:
    forecast = f" (forecast: {pool['load_foretold']:.1f})" if "load_foretold" in pool else ""
    period = f"; it recurs every {clock(pool['period_s'])}" if "period_s" in pool else ""
    ahead = f"the forecast for {pool['startup_s']:.0f} s from now is {pool['load_ahead']:.1f}"
    return f"the load is {pool['load']:.1f} workers{forecast}; {ahead}{period}"


def _state(pool: Mapping[str, Any]) -> str:
    until = pool.get("pin", {}).get("until_s")
    detail = f": {pool['detail']}" if pool["detail"] else ""
    return f"{pool['reason']}{detail}" + (f", until {_time_of_day(until)}" if until else "")


def _time_of_day(time_s: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(time_s))
