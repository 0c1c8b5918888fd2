"""The end of every command that measures a run: its files, and its verdict."""

from pathlib import Path
from typing import Any

from orchestrator.cli.terminal import print_json, results
from orchestrator.report.page import write_run_page
from orchestrator.report.result import Run, summarize, write_result
from orchestrator.report.tables import summary_table
from orchestrator.report.words import verdict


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
