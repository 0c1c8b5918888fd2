"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.errors import InputError
from orchestrator.spec.choices import EngineKind
from orchestrator.traffic.choices import TimeUnit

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
RateScale = Annotated[float, typer.Option(help="Play the trace this many times as fast.")]
CONTROLLER = "127.0.0.1:9000"
ControllerAddress = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="TRIMTAB_CONTROLLER", help="The control API.")
]
Authority = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="TRIMTAB_CA", help="Use TLS, and trust this certificate.")
]


def seconds_of(flag: str, text: str | None) -> float | None:
    from orchestrator.spec.units import parse_duration

    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
