"""A plan, as a page."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.planning.candidates import Candidate
from orchestrator.planning.plan import KINDS, Plan
from orchestrator.pools import Role
from orchestrator.report import plan as words
from orchestrator.report.charts import BLUE, GREEN, GREY, ORANGE, RED, as_svg, finish
from orchestrator.report.page import write_page
from orchestrator.report.plan import in_words
from orchestrator.report.words import milliseconds, money, percent
from orchestrator.scaling.goal import TAIL_FACTOR
from orchestrator.traffic.request import HOURS_PER_MONTH

# As docs/benchmarks.md has it.
_DISTANCE_FROM_A_REAL_RUN = (
    "Beside a run on mock workers, a replay was 0.4 points off in attainment and 1% in GPU-hours. Beside real vLLM on"
    " two shared CPU cores, its median ITL was 26% too long and its median TTFT 139%."
)


def write_plan_page(folder: Path, title: str, plan: Plan, spec: str | None, notes: list[str], load: str) -> Path:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    frontier, cells = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_frontier(frontier, plan)
    _draw_cells(cells, plan.of_kind("fixed split"))
    return write_page(
        folder,
        "plan.html",
        title=title,
        holds=plan.winner,
        verdict=words.plan_verdict(plan),
        tables=[table for table in (words.plan_table(plan), words.cache_table(plan)) if table],
        summary=list(words.summary(plan)),
        advice=words.advice(plan),
        assumptions=list(_assumptions(plan, load, notes)),
        chart=as_svg(figure, {}),
        spec=spec and re.sub(r"(://[^:@/\s]*):[^@\s]+@", r"\1:***@", spec),  # the page is for handing on
        paste=words.lines_to_paste(plan),
        losers=[*words.ruled_out(plan), *words.losers(plan)],
    )


def _assumptions(plan: Plan, load: str, notes: list[str]) -> Iterator[str]:
    targets = plan.designer.base.targets
    yield "Every figure is simulated, in Dynamo's simulator. No plan has been compared with a run on GPUs."
    yield _DISTANCE_FROM_A_REAL_RUN
    yield f"The traffic is {load}. A month is {HOURS_PER_MONTH} hours of the same."
    latencies = f"a first token within {milliseconds(targets.ttft_s * 1000)}, and {milliseconds(targets.itl_s * 1000)}"
    tail = f"1% may wait over {TAIL_FACTOR} times as long for that first token"
    yield f"To hold, {percent(targets.attainment)} of requests must get {latencies} for each further one. Only {tail}."
    if prices := plan.designer.prices:
        listed = ", ".join(f"{money(price)} for {gpu}" for gpu, price in prices.items())
        yield f"An hour of one GPU costs {listed}. Step times are NVIDIA's measurements of those GPUs."
    yield "Only GPUs are counted, and not the hosts, the network or the storage."
    yield from (f"{note[0].upper()}{note[1:]}." for note in notes)


def _draw_frontier(axes: Axes, plan: Plan) -> None:
    every = sorted((trial.objective, 100 * trial.attainment) for it in plan.candidates for trial in it.trials)
    if every:
        costs, shares = zip(*every, strict=True)
        axes.step(costs, np.maximum.accumulate(shares), where="post", color=GREY, linewidth=1)
    for kind, style in zip(KINDS, ((BLUE, "o"), (ORANGE, "o"), (BLUE, "^"), (ORANGE, "^")), strict=True):
        trials = [trial for it in plan.candidates if it.kind == kind for trial in it.trials]
        points = [trial.objective for trial in trials], [100 * trial.attainment for trial in trials]
        axes.plot(
            *points,
            style[1],
            color=style[0],
            label=in_words(kind).replace("autoscaled", "scaled").replace("egated", "."),
        )
    for gpu in plan.designer.prices:
        if (alone := plan.on_gpu(gpu)) and (best := alone.best):
            axes.annotate(
                gpu, (best.objective, 100 * best.attainment), (4, -12), textcoords="offset points", fontsize=9
            )
    if plan.winner and (best := plan.winner.best):
        axes.plot(best.objective, 100 * best.attainment, "o", color=GREEN, fillstyle="none", markersize=15)
    axes.axhline(100 * plan.designer.base.targets.attainment, color=RED, linestyle="--", linewidth=1)
    is_priced = plan.designer.prices or plan.designer.base.prices
    axes.set(xlabel="cost for an hour" if is_priced else "GPU-hours", ylabel="attainment, in %")
    finish(axes, "Frontier")


def _draw_cells(cells: Axes, split: Candidate | None) -> None:
    for trial in split.trials if split else ():
        place = trial.pools[Role.PREFILL], trial.pools[Role.DECODE]
        style = {
            "facecolor": GREEN if trial.holds else RED,
            "edgecolor": "black" if split and trial is split.best else "none",
        }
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
    finish(cells, "Fixed pools: attainment in %. Green holds")
