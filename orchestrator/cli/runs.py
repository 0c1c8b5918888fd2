"""What the commands that measure a run share: reading a trace aloud, and publishing the files and the verdict."""

from pathlib import Path
from typing import Any

from orchestrator.cli.terminal import print_json, results, say
from orchestrator.files.choices import TimeUnit
from orchestrator.report.page import write_run_page
from orchestrator.report.result import Run, summarize, write_result
from orchestrator.report.words import summary_table, verdict
from orchestrator.traffic.trace import Trace, read_trace


def read_aloud(path: Path, rate_scale: float, unit: TimeUnit | None, block_size: int | None, model: str) -> Trace:
    trace = read_trace(path, rate_scale, time_unit=unit, block_size=block_size, model=model)
    say(f"Read {path}{f' at {rate_scale:g} times its rate' if rate_scale != 1 else ''}: {trace}")
    for note in trace.notes():
        say(note)
    return trace


def publish(run: Run, title: str, folder: Path, *, as_json: bool, **extra: Any) -> dict[str, Any]:
    result = summarize(run) | extra
    result_file = write_result(result, folder)
    page = write_run_page(folder, title, run, result)
    if as_json:
        print_json(result)
    else:
        results.print(verdict(result), soft_wrap=True)
        results.print(summary_table(result))
        results.print(f"See {page} and {result_file}", soft_wrap=True)
    return result
