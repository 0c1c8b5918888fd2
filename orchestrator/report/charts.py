"""Draws a run's load, latency and pools as inline SVG, so that a report needs no script and no network."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from orchestrator.report.result import Run
from orchestrator.report.words import clock
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.timeline import History
from orchestrator.traffic.request import Outcome

_MAX_STRETCHES = 240
_MIN_REQUESTS = 12  # in the average stretch
BLUE, ORANGE, GREEN, RED, GREY = "#1f6fb2", "#d9730d", "#2a8a5b", "#c4302b", "#7b8794"
_SVG = "http://www.w3.org/2000/svg"
_MAX_MARKS = 400
_TICK_STEPS_S = (1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86_400, 7 * 86_400)


@dataclass(frozen=True)
class Series:
    times_s: list[float]
    requests_per_s: list[float]
    missed_per_s: list[float]
    ttft_ms: dict[str, list[float]]  # by percentile
    itl_ms: dict[str, list[float]]


def series_of(outcomes: Sequence[Outcome], targets: LatencyTargets) -> Series:
    count = min(max(len(outcomes) // _MIN_REQUESTS, 2), _MAX_STRETCHES)
    width_s = max(max((outcome.due_s for outcome in outcomes), default=0), 1) / count
    stretches: list[list[Outcome]] = [[] for _ in range(count)]
    for outcome in outcomes:
        stretches[min(int(outcome.due_s / width_s), count - 1)].append(outcome)

    def percentiles(seconds: list[list[float | None]]) -> dict[str, list[float]]:
        known = [[value * 1000 for value in values if value is not None] for values in seconds]
        pairs = np.array([np.percentile(values, (50, 95)) if values else (math.nan, math.nan) for values in known])
        return {"median": pairs[:, 0].tolist(), "p95": pairs[:, 1].tolist()}

    return Series(
        times_s=[(index + 0.5) * width_s for index in range(count)],
        requests_per_s=[len(stretch) / width_s for stretch in stretches],
        missed_per_s=[sum(not outcome.attains(targets) for outcome in stretch) / width_s for stretch in stretches],
        ttft_ms=percentiles([[outcome.ttft_s for outcome in stretch] for stretch in stretches]),
        itl_ms=percentiles([[outcome.itl_s for outcome in stretch] for stretch in stretches]),
    )


def timeline_chart(run: Run) -> str:
    series = series_of(run.outcomes, run.targets)
    end_s = max([series.times_s[0] + series.times_s[-1], *(change.time_s for change in run.history.changes)])
    panels = 3 + bool(run.history.changes) + bool(run.history.forecasts)
    figure = Figure(figsize=(11, 1.9 * panels + 0.4), layout="constrained")
    load, ttft, itl, *pools = figure.subplots(panels, sharex=True, height_ratios=[1, 1, 1, 1.7, 1.3][:panels])
    load.fill_between(series.times_s, series.requests_per_s, color=BLUE, alpha=0.25, label="arrived")
    load.fill_between(series.times_s, series.missed_per_s, color=RED, label="missed a target or failed")
    finish(load, "Load, in requests a second")
    for axes, lines, target_s in ((ttft, series.ttft_ms, run.targets.ttft_s), (itl, series.itl_ms, run.targets.itl_s)):
        for (name, values), colour in zip(lines.items(), (GREY, BLUE), strict=True):
            axes.plot(series.times_s, values, color=colour, linewidth=1.2, label=name)
        axes.axhline(target_s * 1000, color=RED, linestyle="--", linewidth=1, label="target")
    ttft.set_yscale("log")
    ttft.yaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:,g}"), minor_formatter=NullFormatter())
    itl.set_ylim(0, itl.get_ylim()[1] * 1.1)
    finish(ttft, "Time to first token, in ms")
    finish(itl, "Time between tokens, in ms")
    tips = _draw_pools(pools[0], run.history, end_s) if pools else {}
    if run.history.forecasts:
        _draw_forecasts(pools[1], run.history)
    step_s = next((step for step in _TICK_STEPS_S if end_s / step <= 12), _TICK_STEPS_S[-1])
    ticks = range(0, int(end_s) + 1, step_s)
    load.set(xlim=(0, end_s), ylim=(0, None), xticks=ticks, xticklabels=map(clock, ticks))
    return as_svg(figure, tips)


def _draw_pools(axes: Axes, history: History, end_s: float) -> dict[str, str]:
    tips = {}
    desired = [(change.time_s, change.desired) for change in history.changes]
    colours = dict(zip(desired[0][1], (BLUE, ORANGE, GREEN), strict=False))
    for key, colour in colours.items():
        times, sizes = _steps([(time_s, pools[key]) for time_s, pools in history.ready], end_s)
        axes.fill_between(times, sizes, step="post", color=colour, alpha=0.15, linewidth=0)
        times, sizes = _steps([(time_s, pools[key]) for time_s, pools in desired], end_s)
        axes.step(times, sizes, where="post", color=colour, label=key.role)
        for index in range(1, len(desired) if len(desired) <= _MAX_MARKS else 0):
            if sizes[index] != sizes[index - 1]:
                name = f"decision-{key.role}-{index}"
                axes.plot(times[index], sizes[index], "o", color=colour, markersize=4.5, gid=name)
                tips[name] = f"{clock(times[index])} {history.changes[index].reason}"
    axes.set_ylim(0, None)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    finish(axes, "Workers: desired (line) and ready (shade). Point at a dot for its reason")
    return tips


def _draw_forecasts(axes: Axes, history: History) -> None:
    for key, colour in zip(history.changes[0].desired, (BLUE, ORANGE, GREEN), strict=False):
        made = [(time_s, told) for time_s, pool, told in history.thinned_forecasts() if pool == key]
        axes.plot([t for t, _ in made], [told.load for _, told in made], color=colour, linewidth=0.8, label=key.role)
        foretold = [t + told.ahead_s for t, told in made], [told.expected for _, told in made]
        axes.plot(*foretold, color=colour, linewidth=1.2, linestyle=":", label=f"{key.role}, forecast")
    axes.set_ylim(0, None)
    finish(axes, "Load in workers: what came, and its forecast")


def _steps(points: Sequence[tuple[float, int]], end_s: float) -> tuple[list[float], list[int]]:
    return [*(time_s for time_s, _ in points), end_s], [size for _, size in [*points, *points[-1:]]]


def finish(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=4, frameon=False, fontsize=9)


def as_svg(figure: Figure, tips: Mapping[str, str]) -> str:
    """`tips` gives the text to show over each element that has that id."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trimtab"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    root = ElementTree.fromstring(text.getvalue())
    for element in list(root.iter()):
        # Inside HTML, SVG needs no namespaces.
        element.tag = element.tag.removeprefix(f"{{{_SVG}}}")
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if tip := tips.get(element.get("id", "")):
            ElementTree.SubElement(element, "title").text = tip
    del root.attrib["width"], root.attrib["height"]
    return ElementTree.tostring(root, encoding="unicode")
