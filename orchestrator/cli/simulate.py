"""`trimtab simulate`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import (
    TRACE_FORMATS,
    HashBlockSize,
    Json,
    ModelChoice,
    Out,
    RateScale,
    SpecFile,
    TimeUnitChoice,
)


def simulate(
    spec: SpecFile,
    trace: Annotated[Path, typer.Option(metavar="FILE", help=TRACE_FORMATS)],
    out: Out = Path("trimtab-simulate"),
    model: ModelChoice = None,
    rate_scale: RateScale = 1.0,
    time_unit: TimeUnitChoice = None,
    hash_block_size: HashBlockSize = None,
    start: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%dT%H:%M%z", "%Y-%m-%dT%H:%M:%S%z"],
            metavar="TIME",
            help="When the trace begins, for `schedule`, like 2027-03-01T08:00+01:00. Its own date if it has one.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace under the autoscaler, in virtual time."""
    from orchestrator.cli.runs import publish, read_aloud
    from orchestrator.cli.terminal import progress_bar
    from orchestrator.planning.candidates import Arithmetic
    from orchestrator.report.result import Run, make_folder
    from orchestrator.simulator.replay import USUAL_START, Autoscaler, replay_of
    from orchestrator.simulator.subject import load_subject
    from orchestrator.traffic.request import holds

    subject = load_subject(spec, model)
    recorded = read_aloud(trace, rate_scale, time_unit, hash_block_size, subject.name)
    start = start or (datetime.fromtimestamp(recorded.start_s, UTC) if recorded.start_s else USUAL_START)
    notes = subject.notes + recorded.notes()
    if subject.model.schedule:
        notes.append(f"for the schedule, the trace begins on {start:%A %Y-%m-%d at %H:%M %Z}; --start moves it")
    make_folder(out)
    with (
        replay_of(subject, recorded.requests, out) as replay,
        progress_bar(f"Replaying {len(recorded.requests):,} requests", recorded.requests[-1].due_s) as advance,
    ):
        autoscaler = Autoscaler(subject.goal, replay.cluster.sizes, advance, start.timestamp())
        replayed = replay.run(autoscaler)
    if not holds(replayed.outcomes, subject.targets) and (cause := Arithmetic(recorded).why_out_of_reach(subject)):
        notes.append(f"more workers would not hold the targets: {cause}")
    run = Run(
        "simulated", subject.targets, replayed.outcomes, replayed.gpu_hours, autoscaler.history, notes, replayed.cost
    )
    extra = {
        "router": replay.cluster.router,
        "trace": {"rate_scale": rate_scale, **recorded.facts(), **recorded.irregular},
    }
    publish(run, f"{subject.name} under {trace.name}", out, as_json=as_json, **extra)
