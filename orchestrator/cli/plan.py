"""`trimtab plan`."""

import math
import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import (
    HashBlockSize,
    Json,
    ModelChoice,
    Out,
    RateScale,
    SpecFile,
    TimeUnitChoice,
    TraceFile,
    seconds_of,
)
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.planning.plan import Plan
    from orchestrator.traffic.trace import Trace

_LOSERS_SHOWN, _MAX_HEADROOM = 5, 3
_HEADING = "# Written by `trimtab plan`, which replaces it at its next run.\n"


def plan(
    spec: SpecFile,
    trace: TraceFile = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PRICE", help="A GPU type to choose from, and its price for an hour. Repeat it."),
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Instead of a trace: requests a second.")] = None,
    input_tokens: Annotated[int, typer.Option(min=1, max=10**7, help="With --rate: mean prompt length.")] = 2000,
    output_tokens: Annotated[int, typer.Option(min=1, max=10**6, help="With --rate: mean answer length.")] = 200,
    duration: Annotated[str, typer.Option(metavar="TIME", help="With --rate: how long the load lasts.")] = "10m",
    headroom: Annotated[str, typer.Option(metavar="PERCENT", help="Hold with this much more traffic too.")] = "10%",
    what_ifs: Annotated[bool, typer.Option(help="After the answer, search for changes that would cost less.")] = True,
    out: Out = Path("trimtab-plan"),
    model: ModelChoice = None,
    rate_scale: RateScale = 1.0,
    time_unit: TimeUnitChoice = None,
    hash_block_size: HashBlockSize = None,
    as_json: Json = False,
) -> None:
    """Find the cheapest hardware and pools that hold the targets, and write their spec."""
    from orchestrator.cli.runs import read_aloud
    from orchestrator.cli.terminal import print_json, results, say
    from orchestrator.planning.candidates import Candidate
    from orchestrator.planning.designs import Designer
    from orchestrator.planning.plan import planner_for
    from orchestrator.planning.trials import Trial
    from orchestrator.planning.what_ifs import WhatIf
    from orchestrator.report import plan as report
    from orchestrator.report.result import make_folder
    from orchestrator.traffic.trace import Trace
    from orchestrator.traffic.workloads import Shape, requests_of

    spare_share = _headroom(headroom)
    if (trace is None) == (rate is None):
        raise InputError("Give either --trace or --rate")
    designer = Designer.load(spec, model, dict(map(_gpu_and_price, gpu or ())))
    if trace:
        load = read_aloud(trace, rate_scale, time_unit, hash_block_size, designer.base.name)
    else:
        shape = Shape(rate or 0, seconds_of("--duration", duration) or 0, input_tokens, output_tokens)
        load = Trace(requests_of("steady", shape), {})
    make_folder(out)

    def tell(candidate: Candidate, trial: Trial) -> None:
        sizes = "" if candidate.is_autoscaled else f", {report.describe_sizes(trial)}"
        say(f"{report.name_of(candidate)}{sizes}: {report.attainment_text(trial)}{', holds' if trial.holds else ''}")

    def tell_of(what_if: WhatIf, done: int, count: int) -> None:
        say(f"What-if {done} of {count} is done: {what_if.change.title}")

    say(f"Searching with {len(load.requests):,} requests, in Dynamo's simulator")
    title = f"a plan for {designer.base.name} under {trace.name if trace else f'{rate:g} requests a second'}"
    with planner_for(designer, load, spare_share, out, tell) as planner:
        found = planner.plan()
        result, files = _write_files(found, load, title, out)
        if not as_json:
            _print_the_answer(found, result["notes"])
        if what_ifs:
            say("The answer is written. Searching for what might cost less; Ctrl-C keeps the answer")
            found = planner.with_what_ifs(found, tell_of)
            result, files = _write_files(found, load, title, out)
    if as_json:
        print_json(result)
        return
    _print_table(report.cache_table(found))
    for text, lines in report.advice(found):
        results.print(f"\n{text}" + (f"\n{textwrap.indent(lines, '    ')}" if lines else ""), soft_wrap=True)
    results.print(f"\nSee {', '.join(map(str, files[:-1]))} and {files[-1]}", soft_wrap=True)


def _write_files(found: "Plan", load: "Trace", title: str, out: Path) -> tuple[dict[str, Any], list[Path]]:
    from orchestrator.report.plan import plan_result
    from orchestrator.report.plan_page import write_plan_page
    from orchestrator.report.result import write_result

    replayed = found.winner or next((candidate for candidate in found.candidates if candidate.trials), None)
    notes = [*(found.designer.subject(replayed.design).notes if replayed else ()), *load.notes()]
    if not load.shares_prefixes():
        notes.append("no two prompts share a prefix, so a RAM tier buys nothing, and KV routing only balances load")
    spec_file = _write_spec(found, out, notes)
    result = plan_result(found) | {"trace": load.facts(), "spec": spec_file and str(spec_file), "notes": notes}
    page = write_plan_page(out, title, found, spec_file.read_text("utf-8") if spec_file else None, notes, str(load))
    return result, [file for file in (spec_file, page, write_result(result, out)) if file]


def _print_the_answer(found: "Plan", notes: list[str]) -> None:
    from orchestrator.cli.terminal import results
    from orchestrator.report import plan as report

    summary = (f"{heading}: {text}" for heading, text in report.summary(found))
    results.print("\n".join([report.plan_verdict(found), *summary]), soft_wrap=True)
    _print_table(report.plan_table(found))
    lost = [*report.ruled_out(found), *list(report.losers(found))[:_LOSERS_SHOWN]]
    lines = [*(f"{name}: {why}" for name, why in lost), *(f"note: {note}" for note in notes)]
    if paste := report.lines_to_paste(found):
        lines += ["For pools of a fixed size, put this in the model's section of your spec.", paste]
    results.print("\n".join(lines), soft_wrap=True)


def _print_table(header_and_rows: list[tuple[str, ...]]) -> None:
    from orchestrator.cli.terminal import results
    from orchestrator.report.words import plain_table

    if header_and_rows:
        table = plain_table(*header_and_rows[0])
        for row in header_and_rows[1:]:
            table.add_row(*row)
        results.print(table)


def _headroom(text: str) -> float:
    """A bare number could mean either a share or a percentage, unless it is 0."""
    number = re.fullmatch(r"\+?\s*(\d{1,3}(?:[.,]\d{1,3})?)\s*%|0", text.strip())
    if not number or (share := float((number[1] or "0").replace(",", ".")) / 100) > _MAX_HEADROOM:
        raise InputError(f"--headroom: write it as a percentage from 0% to {_MAX_HEADROOM:.0%}, like 20%")
    return share


def _gpu_and_price(text: str) -> tuple[str, float | None]:
    from orchestrator.spec.gpus import GPUS, find_gpu

    name, _, price = text.partition("=")
    try:
        is_timed = bool(find_gpu(name).system)
    except ValueError:
        is_timed = False
    if not is_timed:
        timed = ", ".join(gpu.name for gpu in GPUS.values() if gpu.system)
        raise InputError(f"--gpu: there are no timings for {name!r:.40}; name one of {timed}")
    if not price.strip():
        return find_gpu(name).name, None
    amount = re.fullmatch(r"[$€£]?\s*(\d{0,6}(\.\d+|,\d\d?)?)", price.strip())
    if not (amount and amount[1] and 0 < (value := float(amount[1].replace(",", "."))) < math.inf):
        raise InputError(f"--gpu: {price!r:.40} is no price for an hour; write it like {name}=2.50")
    return find_gpu(name).name, value


def _write_spec(found: "Plan", out: Path, notes: list[str]) -> Path | None:
    import yaml

    from orchestrator.report.plan import spec_of
    from orchestrator.report.result import write_file
    from orchestrator.spec.load import load_spec

    def is_somebodys(path: Path) -> bool:
        return path.exists() and not path.read_bytes().startswith(_HEADING.encode())

    path = out / "spec.yaml"
    while is_somebodys(path):
        path = path.with_stem(f"planned-{path.stem}")
    if not found.winner:
        path.unlink(missing_ok=True)  # an earlier plan's
        return None
    write_file(
        path, _HEADING + yaml.safe_dump(spec_of(found.designer, found.winner), sort_keys=False, allow_unicode=True)
    )
    try:
        load_spec(path)
    except InputError as refusal:
        notes.append(f"on its own engine, `check` refuses this spec: {refusal}")
    return path
