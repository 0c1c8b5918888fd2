"""`trimtab record`."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from orchestrator.cli.options import (
    CONTROLLER,
    Authority,
    ControllerAddress,
    Json,
    ModelChoice,
    Until,
    seconds_of,
    span_of,
)
from orchestrator.errors import InputError, TrimtabError

if TYPE_CHECKING:
    from orchestrator.control.api.client import ControlClient

_ON_THEIR_WAY_S = 1  # within which a request that has ended is in the database
_MAX_STRAGGLING_S = 300
_RETURN_S = 60  # for which a controller that is away at the end is waited for


def record(
    duration: Annotated[str | None, Option("--for", metavar="TIME", help="How long. Until Ctrl-C if absent.")] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Take a span that has passed, as in `usage`.")] = None,
    until: Until = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A new file for the trace. May end in .gz.")] = None,
    profile: Annotated[Path | None, Option(metavar="FILE", help="For the workers' timings, as an .npz file.")] = None,
    model: ModelChoice = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Write live or past traffic as a trace with no text, and the workers' timings as a profile."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import ControlClient
    from orchestrator.planning.fitted_profile import fitted_profile, what_was_seen
    from orchestrator.traffic.trace import read_trace

    if not (out or profile):
        raise InputError("Give --out for a trace, --profile for the timings, or both")
    if out and (out.exists() or out == profile):
        raise InputError(f"--out: {out} is taken, and is not overwritten; choose another name")
    if profile and (profile.is_dir() or not profile.parent.is_dir()):
        raise InputError(f"--profile: name a file in a folder that exists, not {profile}")
    if (for_s := seconds_of("--for", duration)) == 0:
        raise InputError("--for: give a time above 0, like 1h")
    if until and (for_s or not since):
        raise InputError("--until needs --since, and takes the place of --for")
    client, result, lines = ControlClient(controller, ca), dict[str, object](), []
    if since:
        start_s, end_s = span_of(since, until)
        end_s = start_s + for_s if for_s else end_s
    elif out or for_s:
        start_s, end_s = _wait_while_recording(client, model, for_s or math.inf, waits_for_stragglers=bool(out))
    if out:
        notes = _export(client, model, start_s, end_s, out)
        trace = read_trace(out)
        result |= {"trace": trace.facts(), "notes": notes}
        lines += [f"{out}: {trace}", *(f"note: {note}" for note in notes)]
    if profile:
        fitted = fitted_profile(timings := client.call("GetTimings", model=model))
        try:
            fitted.save(profile)
        except OSError as error:
            raise TrimtabError(f"Cannot write {profile}: {error.strerror}") from None
        result["profile"] = {
            "kv_tokens": fitted.kv_tokens,
            "startup_s": fitted.startup_s,
            "accept_rates": fitted.accept_rates,
        }
        lines.append(f"{profile}: fitted to {' and '.join(what_was_seen(timings))}. Name it as simulated.profile.")
    if as_json:
        print_json(result)
    else:
        results.print("\n".join(lines), soft_wrap=True)


def _wait_while_recording(
    client: "ControlClient", model: str | None, for_s: float, *, waits_for_stragglers: bool
) -> tuple[float, float]:
    """Returns the span, by the controller's clock. The database does the recording, so a kill loses nothing."""
    import asyncio

    from orchestrator.cli.terminal import Interruption, live_view, say
    from orchestrator.report.usage import moment
    from orchestrator.report.words import clock

    first = client.call("GetTraffic", model=model)
    start_s, began_s, interruption = (
        first["time_s"],
        time.monotonic(),
        Interruption("Stopping, with the requests so far."),
    )
    count, longest_s = 0, 0.0

    def is_over() -> bool:
        """A request is reported when it ends, so those that came last are waited for."""
        straggling_s = min(1.5 * longest_s, _MAX_STRAGGLING_S) if waits_for_stragglers else 0
        return time.monotonic() - began_s > for_s + straggling_s

    async def follow() -> None:
        nonlocal count, longest_s
        page, failure = first, None
        while failure or not is_over():
            await asyncio.sleep(0 if page["has_more"] and not failure else _ON_THEIR_WAY_S)
            try:
                page, failure = (
                    await asyncio.to_thread(client.call, "GetTraffic", model=model, cursor=page["cursor"]),
                    None,
                )
            except TrimtabError as error:
                if time.monotonic() - began_s > for_s + _RETURN_S:
                    raise TrimtabError(
                        f"{error}. Nothing is lost: later, give --since '{moment(start_s)[:19]}'"
                    ) from None
                if not failure:
                    say(f"{error}. Trying again.")
                failure = error
                continue
            count += len(page["requests"])
            longest_s = max([longest_s, *(one["total_s"] for one in page["requests"])])

    async def main() -> None:
        say(f"Recording {f'for {clock(for_s)}' if for_s < math.inf else 'until Ctrl-C'}, from {moment(start_s)}")
        async with live_view(lambda: f"{clock(time.monotonic() - began_s)}: {count:,} requests"):
            await interruption.unless_asked_to_stop(follow())
            await asyncio.sleep(_ON_THEIR_WAY_S)

    interruption.run(main)
    return start_s, start_s + min(for_s, time.monotonic() - began_s)


def _export(client: "ControlClient", model: str | None, start_s: float, end_s: float, out: Path) -> list[str]:
    """Returns notes on the trace."""
    from orchestrator.cli.terminal import say
    from orchestrator.control.api.client import QUERY_TIMEOUT_S
    from orchestrator.report.usage import caveats
    from orchestrator.traffic.recording import Lengths, write_trace

    history = client.call("GetHistory", QUERY_TIMEOUT_S, model=model, start_s=start_s, end_s=end_s)
    end_s = min(end_s, history["time_s"])
    say(f"Reading {history['requests']:,.0f} records")
    lengths = Lengths(client.records(model, start_s, end_s))
    notes = [*write_trace(out, client.records(model, start_s, end_s, with_hashes=True), lengths), *caveats(history)]
    if not out.exists():
        raise TrimtabError(". ".join(["No request came in that time, so there is no trace", *notes]))
    return notes
