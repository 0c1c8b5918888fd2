"""Arguments that several commands share."""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.errors import InputError
from orchestrator.files.choices import TimeUnit
from orchestrator.spec.choices import EngineKind

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec, a YAML file.")]
Engine = Annotated[EngineKind | None, typer.Option(case_sensitive=False, help="Use this engine instead of the spec's.")]
EnginePython = Annotated[Path | None, typer.Option(help="The Python of a ready engine environment.")]
TrainingPython = Annotated[Path | None, typer.Option(help="The Python of a ready training environment.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Folder for the results.")]
TRACE_FORMATS = "From `record`; Mooncake JSONL, Dynamo's request trace, or Azure or BurstGPT CSV. May be .gz."
TraceFile = Annotated[Path | None, typer.Option(metavar="FILE", help=TRACE_FORMATS)]
TimeUnitChoice = Annotated[
    TimeUnit | None, typer.Option(case_sensitive=False, help="What the trace's times count, if that is in doubt.")
]
HashBlockSize = Annotated[
    int | None, typer.Option(metavar="TOKENS", min=1, max=10**6, help="Behind each of its hash_ids, likewise.")
]
Url = Annotated[str, typer.Argument(metavar="URL", help="An OpenAI-compatible endpoint.")]
ModelChoice = Annotated[str | None, typer.Option(metavar="NAME", help="Which model, if the spec has several.")]
RateScale = Annotated[
    float, typer.Option(help="Times the trace's load: more conversations if it has them, or else less time.")
]
CONTROLLER = "127.0.0.1:9000"
ControllerAddress = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="TRIMTAB_CONTROLLER", help="The control API.")
]
Authority = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="TRIMTAB_CA", help="Use TLS, and trust this certificate.")
]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="TIME", help="Like 24h, 11:05, 2027-03-01 or '2027-03-01 11:05', in this machine's time zone."
    ),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Likewise. A date means its start. Now if absent.")]


def span_of(since: str | None, until: str | None, usual_s: float = 0) -> tuple[float, float]:
    """Its start and end, in seconds since 1970. Without `since` it lasts `usual_s`, and without `until` for ever."""
    from orchestrator.files.moments import parse_moment
    from orchestrator.spec.units import parse_duration

    def moment(flag: str, text: str, after_s: float | None = None) -> float:
        with suppress(ValueError):
            return max(now_s - parse_duration(text.strip().lower().removesuffix("ago")), 0)
        try:
            return parse_moment(text, now_s, after_s)
        except ValueError as error:
            raise InputError(f"{flag}: {error}") from None

    now_s = time.time()
    if since is None:
        end_s = math.inf if until is None else moment("--until", until)
        return min(end_s, now_s) - usual_s, end_s
    if (start_s := moment("--since", since)) >= now_s:
        raise InputError(f"--since: {since} is not in the past; give a time like 24h")
    end_s = math.inf if until is None else moment("--until", until)
    if until and (":" in since or end_s <= start_s):  # as in `--since '2027-03-01 11:00' --until 11:05`
        end_s = moment("--until", until, start_s)
    if end_s <= start_s:
        raise InputError("--until must be after --since. A date alone means the start of that day")
    return start_s, end_s


def seconds_of(flag: str, text: str | None) -> float | None:
    from orchestrator.spec.units import parse_duration

    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
