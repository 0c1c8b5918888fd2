"""`trimtab plan`."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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

_LOSERS_SHOWN = 5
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
    from orchestrator.planning.plan import make_plan
    from orchestrator.planning.trials import Trial
    from orchestrator.report import plan as report
    from orchestrator.report.plan_page import write_plan_page
    from orchestrator.report.result import make_folder, write_result
    from orchestrator.report.words import percent, plain_table
    from orchestrator.traffic.trace import Trace
    from orchestrator.traffic.workloads import Shape, requests_of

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
        say(f"{report.name_of(candidate)}{sizes}: {percent(trial.attainment)}{', holds' if trial.holds else ''}")

    say(f"Searching with {len(load.requests):,} requests, in Dynamo's simulator")
    found = make_plan(designer, load, out, tell)
    replayed = next((candidate for candidate in found.candidates if candidate.trials), None)
    notes = [*(designer.subject(replayed.design).notes if replayed else ()), *load.notes()]
    if not load.shares_prefixes():
        notes.append("no two prompts share a prefix, so a RAM tier buys nothing, and KV routing only balances load")
    spec_file = _write_spec(found, out, notes)
    result = report.plan_result(found) | {"trace": load.facts(), "spec": spec_file and str(spec_file), "notes": notes}
    result_file = write_result(result, out)
    title = f"a plan for {designer.base.name} under {trace.name if trace else f'{rate:g} requests a second'}"
    page = write_plan_page(out, title, found, spec_file.read_text("utf-8") if spec_file else None, notes)
    if as_json:
        print_json(result)
        return
    results.print(report.plan_verdict(found), soft_wrap=True)
    for columns, *rows in filter(None, (report.plan_table(found), report.cache_table(found))):
        table = plain_table(*columns)
        for row in rows:
            table.add_row(*row)
        results.print(table)
    lost = [*report.ruled_out(found), *list(report.losers(found))[:_LOSERS_SHOWN]]
    lines = [*report.savings(found), *(f"{name}: {why}" for name, why in lost), *(f"note: {note}" for note in notes)]
    files = ", ".join(str(file) for file in (spec_file, page) if file)
    lines += ["If you want fixed sizes, paste this.", paste] if (paste := report.lines_to_paste(found)) else []
    results.print("\n".join(lines), soft_wrap=True)
    results.print(f"See {files} and {result_file}", soft_wrap=True)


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
    write_file(path, _HEADING + yaml.safe_dump(spec_of(found, found.winner), sort_keys=False, allow_unicode=True))
    try:
        load_spec(path)
    except InputError as refusal:
        notes.append(f"on its own engine, `check` refuses this spec: {refusal}")
    return path
