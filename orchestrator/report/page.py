"""`report.html`: one file that needs no network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.report.charts import timeline_chart
from orchestrator.report.result import Run, write_file
from orchestrator.report.words import clock, figures, verdict

_TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)


def write_page(folder: Path, template: str, **values: Any) -> Path:
    return write_file(folder / "report.html", _TEMPLATES.get_template(template).render(values))


def write_run_page(folder: Path, title: str, run: Run, result: Mapping[str, Any]) -> Path:
    events = [*((change.time_s, change.reason) for change in run.history.changes), *run.history.alerts]
    return write_page(
        folder,
        "run.html",
        title=title,
        holds=result["holds"],
        verdict=verdict(result),
        figures=figures(result),
        chart=timeline_chart(run),
        events=[(clock(time_s), text) for time_s, text in sorted(events, key=lambda event: event[0])],
    )
