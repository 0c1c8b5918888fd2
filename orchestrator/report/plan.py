"""A plan, as a result file, in words, and as a page."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.planning.plan import Plan
from orchestrator.planning.trials import Trial
from orchestrator.pools import Role
from orchestrator.report.charts import BLUE, GREEN, ORANGE, RED, as_svg, finish
from orchestrator.report.page import write_page
from orchestrator.report.result import FORMAT
from orchestrator.report.words import milliseconds, percent
from orchestrator.scaling.goal import LatencyTargets

COLUMNS = ("", "workers", "attains", "p99 TTFT", "cached", "GPU-h", "holds")


def plan_result(plan: Plan) -> dict[str, Any]:
    def described(trial: Trial | None) -> dict[str, Any] | None:
        return asdict(trial) if trial else None

    shown = plan.split or plan.autoscaled
    return {
        "format": FORMAT,
        "engine": "simulated",
        **{key: getattr(shown, key) for key in ("requests", "failed", "attainment", "ttft_p99_ms", "gpu_hours")},
        "timeline": [
            {"time_s": 0, "desired": shown.pools, "reason": "cheapest fixed split" if plan.split else "initial sizes"}
        ],
        "winner": plan.winner,
        "best": described(plan.split),
        "aggregated": described(plan.aggregated),
        "autoscaled": described(plan.autoscaled),
        "changes": {name: described(trial) for name, trial in plan.changes.items()},
        "trials": [described(trial) for trial in (*plan.splits_tried, *plan.aggregated_tried)],
    }


def plan_verdict(plan: Plan) -> str:
    if not plan.winner:
        return "Nothing holds within the spec's bounds and budget. Raise them, or relax the targets."
    costs = {name: trial.gpu_hours for name, trial in plan.options().items() if trial and trial.holds}
    minimum = costs.pop(plan.winner)
    others = "".join(f" {name.capitalize()} takes {cost / minimum - 1:.0%} more." for name, cost in costs.items())
    return f"{plan.winner.capitalize()} is the cheapest that holds, at {minimum:.3g} GPU-hours.{others}"


def describe_sizes(trial: Trial) -> str:
    return ", ".join(f"{size} {role}" for role, size in trial.pools.items())


def plan_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    for name, trial in (*plan.options().items(), *((name, trial) for name, trial in plan.changes.items())):
        if trial is None:
            yield name, "none holds", *["-"] * (len(COLUMNS) - 2)
            continue
        figures = percent(trial.attainment), milliseconds(trial.ttft_p99_ms), f"{trial.cached_share:.0%}"
        sizes = "vary" if trial is plan.autoscaled else ":".join(map(str, trial.pools.values()))
        yield name, sizes, *figures, f"{trial.gpu_hours:.3g}", "yes" if trial.holds else "no"


def lines_to_paste(plan: Plan) -> str | None:
    fixed = plan.aggregated if plan.winner == "fixed aggregated" or not plan.split else plan.split
    if not fixed:
        return None
    pools = (
        f"  {role}: {{min: {size}, max: {size}" + (f", gpus: {fixed.gpus[role]}}}" if fixed.gpus[role] > 1 else "}")
        for role, size in fixed.pools.items()
    )
    return "\n".join(["pools:", *pools])


def write_plan_page(folder: Path, title: str, plan: Plan, targets: LatencyTargets, notes: list[str]) -> Path:
    values = {"columns": COLUMNS, "rows": plan_rows(plan), "paste": lines_to_paste(plan), "notes": notes}
    verdict, chart = plan_verdict(plan), _chart(plan, targets)
    return write_page(folder, "plan.html", title=title, holds=plan.winner, verdict=verdict, chart=chart, **values)


def _chart(plan: Plan, targets: LatencyTargets) -> str:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    cells, frontier = figure.subplots(1, 2)
    for trial in plan.splits_tried:
        place = trial.pools[Role.PREFILL], trial.pools[Role.DECODE]
        style = {"facecolor": GREEN if trial.holds else RED, "edgecolor": "black" if trial is plan.split else "none"}
        cells.plot(*place, alpha=0)
        cells.annotate(
            f"{trial.attainment * 100:.1f}",
            place,
            ha="center",
            va="center",
            color="white",
            fontsize=8,
            bbox=style | {"pad": 2, "linewidth": 2},
        )
    cells.set(xlabel="prefill workers", ylabel="decode workers")
    cells.margins(0.12)
    for axis in (cells.xaxis, cells.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    finish(cells, "Attainment of each split tried, in %. Green holds")
    groups = {"split": plan.splits_tried, "aggregated": plan.aggregated_tried, "autoscaled": [plan.autoscaled]}
    for (name, trials), colour in zip(groups.items(), (BLUE, ORANGE, GREEN), strict=True):
        costs, shares = zip(*sorted((trial.gpu_hours, 100 * trial.attainment) for trial in trials), strict=True)
        frontier.plot(costs, shares, "o", color=colour, label=name)
        frontier.step(costs, np.maximum.accumulate(shares), where="post", color=colour, linewidth=1)
    frontier.axhline(100 * targets.attainment, color=RED, linestyle="--", linewidth=1)
    frontier.set(xlabel="GPU-hours", ylabel="attainment, in %")
    finish(frontier, "Frontier")
    return as_svg(figure, {})
