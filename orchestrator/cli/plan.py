"""`trimtab plan`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Json, ModelChoice, Out, RateScale, SpecFile, TraceFile, seconds_of
from orchestrator.errors import InputError


def plan(
    spec: SpecFile,
    trace: TraceFile = None,
    rate: Annotated[float | None, typer.Option(help="Instead of a trace: requests a second.")] = None,
    input_tokens: Annotated[int, typer.Option(min=1, max=10**7, help="With --rate: mean prompt length.")] = 2000,
    output_tokens: Annotated[int, typer.Option(min=1, max=10**6, help="With --rate: mean answer length.")] = 200,
    duration: Annotated[str, typer.Option(metavar="TIME", help="With --rate: how long the load lasts.")] = "10m",
    out: Out = Path("trimtab-plan"),
    model: ModelChoice = None,
    rate_scale: RateScale = 1.0,
    as_json: Json = False,
) -> None:
    """Find the cheapest fixed split, beside aggregated workers and the autoscaler."""
    from orchestrator.backends.replay.replay import replay_of
    from orchestrator.backends.replay.subject import load_subject
    from orchestrator.cli.terminal import print_json, results, say
    from orchestrator.planning.plan import make_plan
    from orchestrator.planning.trials import Trial
    from orchestrator.report import plan as report
    from orchestrator.report.result import make_folder, write_result
    from orchestrator.report.tables import plain_table
    from orchestrator.report.words import percent
    from orchestrator.traffic.catalogue import Shape, requests_of
    from orchestrator.traffic.trace import Trace, read_trace

    if (trace is None) == (rate is None):
        raise InputError("Give either --trace or --rate")
    subject = load_subject(spec, model)
    if trace:
        load = read_trace(trace, rate_scale)
    else:
        shape = Shape(rate or 0, seconds_of("--duration", duration) or 0, input_tokens, output_tokens)
        load = Trace(requests_of("steady", shape), {})
    notes = subject.notes + load.notes()
    if not (shares_prefixes := load.shares_prefixes()):
        notes.append("no two prompts share a prefix, so a RAM tier buys nothing, and KV routing only balances load")
    make_folder(out)

    def tell(trial: Trial) -> None:
        say(f"{report.describe_sizes(trial)}: {percent(trial.attainment)}{', holds' if trial.holds else ''}")

    say(f"Searching with {len(load.requests):,} requests, in Dynamo's simulator")
    with replay_of(subject, load.requests, out) as replay:
        found = make_plan(subject, replay, shares_prefixes=shares_prefixes, report=tell)
    result = report.plan_result(found) | {"router": replay.cluster.router, "notes": notes}
    result_file = write_result(result, out)
    title = f"a plan for {subject.name} under {trace.name if trace else f'{rate:g} requests a second'}"
    page = report.write_plan_page(out, title, found, subject.targets, notes)
    if as_json:
        print_json(result)
        return
    table = plain_table(*report.COLUMNS)
    for row in report.plan_rows(found):
        table.add_row(*row)
    results.print(report.plan_verdict(found), soft_wrap=True)
    results.print(table)
    lines = [*(f"note: {note}" for note in notes), report.lines_to_paste(found), f"See {page} and {result_file}"]
    results.print("\n".join(filter(None, lines)), soft_wrap=True)
