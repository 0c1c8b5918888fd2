"""`trimtab usage` and `trimtab requests`."""

from typing import Annotated, Any

import typer

from orchestrator.cli.options import CONTROLLER, Authority, ControllerAddress, Json, seconds_of
from orchestrator.errors import InputError, TrimtabError

Client = Annotated[str | None, typer.Option(metavar="NAME", help="Only this client's.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's.")]
Since = Annotated[str, typer.Option(metavar="TIME", help="How far back, like 10m, 24h or 30d.")]


def usage(
    since: Since = "24h",
    client: Client = None,
    model: Model = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Show tokens, attainment and cost, by client and model."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import ControlClient
    from orchestrator.report.accounts import usage_view

    seen = ControlClient(controller, ca).call("GetUsage", since_s=_span_s(since), client=client, model=model)
    for row in (*seen["rows"], seen["total"]):
        row |= _whole_counts(row)
    if as_json:
        print_json(seen)
    else:
        results.print(*usage_view(seen), sep="\n")


def requests(
    request_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="An answer's x-request-id.")] = None,
    slowest: Annotated[int | None, typer.Option(metavar="N", min=1, max=1000, help="By TTFT. 10 if absent.")] = None,
    since: Since = "10m",
    client: Client = None,
    model: Model = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Show where one request's time went, or that of the slowest."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import ControlClient
    from orchestrator.report.accounts import not_found, request_view, slowest_view

    if request_id and slowest:
        raise InputError("Give either an id or --slowest")
    fields: dict[str, Any] = {
        "id": request_id,
        "limit": slowest,
        "since_s": _span_s(since),
        "client": client,
        "model": model,
    }
    seen = ControlClient(controller, ca).call("GetRequests", **fields)
    if request_id and not seen["requests"]:
        raise TrimtabError(not_found(seen))
    if as_json:
        print_json(seen)
    elif request_id:
        results.print(*map(request_view, seen["requests"]), sep="\n")
    else:
        results.print(
            slowest_view(seen["requests"]) if seen["requests"] else f"No request has ended in the last {since}."
        )


def _span_s(since: str) -> float:
    if not (seconds := seconds_of("--since", since)) or seconds < 0:
        raise InputError("--since: give a time above 0, like 24h")
    return seconds


def _whole_counts(row: dict[str, Any]) -> dict[str, int]:
    return {
        name: round(row[name]) for name in row if name in ("requests", "errors", "untimed") or name.endswith("_tokens")
    }
