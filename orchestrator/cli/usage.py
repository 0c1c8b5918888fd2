"""`trimtab usage`, `requests` and `report`: what happened in a span of live traffic."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.options import (
    CONTROLLER,
    Authority,
    ControllerAddress,
    Json,
    ModelChoice,
    Out,
    Since,
    Until,
    span_of,
)
from orchestrator.errors import InputError, TrimtabError
from orchestrator.files.moments import Period, period_starts

Client = Annotated[str | None, typer.Option(metavar="NAME", help="Only this client's.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's, or this variant's.")]
_LONGEST_KEPT_S = 402 * 86_400


def usage(
    since: Since = None,
    until: Until = None,
    by: Annotated[Period | None, typer.Option(case_sensitive=False, help="Give each period rows of its own.")] = None,
    client: Client = None,
    model: Model = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
) -> None:
    """Show tokens, attainment and cost, by client, model and variant. Of the last 24 hours if not told."""
    from orchestrator.cli.terminal import print_json, results, say
    from orchestrator.control.api.client import QUERY_TIMEOUT_S, ControlClient
    from orchestrator.report.usage import usage_caveats, usage_view, with_whole_counts, write_csv

    if as_json and as_csv:
        raise InputError("Give either --json or --csv")
    (start_s, end_s), now_s = span_of(since, until, 86_400), time.time()
    cuts_s = list(period_starts(max(start_s, now_s - _LONGEST_KEPT_S), min(end_s, now_s), by)) if by else []
    fields = {"start_s": start_s, "end_s": end_s, "cuts_s": cuts_s, "client": client, "model": model}
    seen = with_whole_counts(ControlClient(controller, ca).call("GetUsage", QUERY_TIMEOUT_S, **fields))
    if as_json:
        print_json(seen)
    elif as_csv:
        write_csv(seen, sys.stdout)
        for caveat in usage_caveats(seen):
            say(caveat)
    else:
        results.print(*usage_view(seen, by), sep="\n")


def requests(
    request_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="An answer's x-request-id, or its beginning.")
    ] = None,
    slowest: Annotated[int | None, typer.Option(metavar="N", min=1, max=1000, help="By TTFT. 10 if absent.")] = None,
    since: Since = None,
    until: Until = None,
    client: Client = None,
    model: Model = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Show where one request's time went, or that of the slowest. Of the last 10 minutes if not told."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import QUERY_TIMEOUT_S, ControlClient
    from orchestrator.report.usage import none_found, request_view, slowest_view

    if request_id and slowest:
        raise InputError("Give either an id or --slowest")
    start_s, end_s = span_of(since, until, 600)
    fields: dict[str, Any] = {"id": request_id, "limit": slowest, "client": client, "model": model}
    seen = ControlClient(controller, ca).call("GetRequests", QUERY_TIMEOUT_S, start_s=start_s, end_s=end_s, **fields)
    if request_id and not seen["requests"]:
        raise TrimtabError(none_found("has that id", seen))
    if as_json:
        print_json(seen)
    elif request_id:
        results.print(*map(request_view, seen["requests"]), sep="\n")
    else:
        results.print(slowest_view(seen["requests"]) if seen["requests"] else none_found("is of that time", seen))


def report(
    since: Since = None,
    until: Until = None,
    out: Out = Path("trimtab-report"),
    model: ModelChoice = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Write the page that `simulate` writes, for live traffic. Of the last hour if not told."""
    from orchestrator.cli.runs import publish
    from orchestrator.cli.terminal import progress_bar
    from orchestrator.control.api.client import QUERY_TIMEOUT_S, ControlClient
    from orchestrator.report.live import MAX_REQUESTS, live_run
    from orchestrator.report.result import make_folder
    from orchestrator.report.usage import moment

    (start_s, end_s), client = span_of(since, until, 3600), ControlClient(controller, ca)
    history = client.call("GetHistory", QUERY_TIMEOUT_S, model=model, start_s=start_s, end_s=end_s)
    name, count, end_s = history["model"], history["requests"], min(end_s, history["time_s"])
    if count > MAX_REQUESTS:
        raise InputError(
            f"That span has {count:,.0f} requests, and a report takes {MAX_REQUESTS:,}; choose a shorter one"
        )
    if not count:
        raise TrimtabError(". ".join([f"No request for {name} arrived in that time", *history["problems"]]))
    make_folder(out)
    status = client.call("GetStatus")["models"][name]
    with progress_bar(f"Reading {count:,.0f} records", count) as advance:
        run, start_s = live_run(client.records(name, start_s, end_s), history, status, start_s, end_s, advance)
    span = {"start_s": start_s, "end_s": end_s}
    publish(run, f"{name} from {moment(start_s)} to {moment(end_s)}", out, as_json=as_json, span=span)
