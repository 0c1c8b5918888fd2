"""`trimtab record`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.cli.options import CONTROLLER, Authority, ControllerAddress, Json, ModelChoice, seconds_of
from orchestrator.errors import InputError, TrimtabError


def record(
    duration: Annotated[str | None, Option("--for", metavar="TIME", help="How long. Until Ctrl-C if absent.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A new file for the trace. May end in .gz.")] = None,
    profile: Annotated[Path | None, Option(metavar="FILE", help="For the workers' timings, as an .npz file.")] = None,
    model: ModelChoice = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Write live traffic as a trace with no text, and the workers' timings as a profile."""
    from contextlib import nullcontext

    from orchestrator.cli.record_session import RecordSession
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import ControlClient
    from orchestrator.planning.fitted_profile import fitted_profile, what_was_seen
    from orchestrator.traffic.recording import recording
    from orchestrator.traffic.trace import read_trace

    if not (out or profile):
        raise InputError("Give --out for a trace, --profile for the timings, or both")
    if out and (out.exists() or out == profile):
        raise InputError(f"--out: {out} is taken, and a recording cannot be made again; choose another name")
    if profile and (profile.is_dir() or not profile.parent.is_dir()):
        raise InputError(f"--profile: name a file in a folder that exists, not {profile}")
    if (for_s := seconds_of("--for", duration)) == 0:
        raise InputError("--for: give a time above 0, like 1h")
    client, result, lines = ControlClient(controller, ca), dict[str, object](), []
    session = RecordSession(client, model)
    with recording(out) if out else nullcontext() as rows:
        if rows or for_s:
            session.run(rows, for_s)
    if out and rows and rows.counts["written"]:
        trace = read_trace(out)
        result |= {"trace": trace.facts(), "notes": session.notes}
        lines += [f"{out}: {trace}", *(f"note: {note}" for note in session.notes)]
    elif out:
        out.unlink()
        raise TrimtabError(". ".join(["No request was answered in that time, so there is no trace", *session.notes]))
    if profile:
        fitted = fitted_profile(timings := client.call("GetTimings", model=model))
        try:
            fitted.save(profile)
        except OSError as error:
            raise TrimtabError(f"Cannot write {profile}: {error.strerror}") from None
        result["profile"] = {"kv_tokens": fitted.kv_tokens, "startup_s": fitted.startup_s}
        lines.append(f"{profile}: fitted to {' and '.join(what_was_seen(timings))}. Name it as simulated.profile.")
    if as_json:
        print_json(result)
    else:
        results.print("\n".join(lines), soft_wrap=True)
    if session.is_cut:
        raise TrimtabError("The controller did not answer at the end, so the recording stops early")
