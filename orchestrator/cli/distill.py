"""`trimtab distill`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.cli.options import Json, TrainingPython
from orchestrator.errors import InputError

_MAX_TEXT = 1_000_000


def distill(
    student: Annotated[str, Option(metavar="MODEL", help="The base to tune: a hub id, a folder, or another source.")],
    requests: Annotated[Path, Option(metavar="FILE", help="What the teacher was asked, in OpenAI's batch format.")],
    answers: Annotated[Path, Option(metavar="FILE", help="What it answered: the output of `batch`.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the student and its report. Run again with it to go on.")],
    schema: Annotated[Path | None, Option(metavar="FILE", help="Answers that do not fit it are dropped.")] = None,
    instruction: Annotated[
        Path | None, Option(metavar="FILE", help="The student's, in place of what all requests begin with.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="The spec's chatTemplate, if it has one.")
    ] = None,
    semantic_ids: Annotated[
        Path | None, Option(metavar="DIR", help="Teach it these codes, in place of the items in prompts.")
    ] = None,
    merge: Annotated[bool, Option("--merge", help="Write whole weights instead of an adapter.")] = False,
    name: Annotated[str, Option(help="What it will be served as, for the file of held-out requests.")] = "student",
    held_out: Annotated[float, Option(min=0, max=0.9, help="Share of the examples, 500 at most.")] = 0.1,
    epochs: Annotated[float, Option(min=0.01, max=1000)] = 3,
    learning_rate: Annotated[float, Option(min=1e-8, max=1)] = 3e-4,
    batch_size: Annotated[int, Option(min=1, max=65_536, help="Examples a step, over all GPUs.")] = 8,
    rank: Annotated[int, Option(min=1, max=512, help="Of the LoRA.")] = 16,
    max_tokens: Annotated[int, Option(min=2, help="A longer example is refused.")] = 8192,
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
    log: Annotated[
        str | None, Option(metavar="URI", help="Log the run to wandb://ENTITY/PROJECT or mlflow://EXPERIMENT.")
    ] = None,
    publish: Annotated[
        str | None, Option(metavar="URI", help="As wandb://ENTITY/PROJECT/NAME:ALIAS or models:/NAME@ALIAS.")
    ] = None,
    training_python: TrainingPython = None,
    as_json: Json = False,
) -> None:
    """Train a small student on a teacher's answers, by LoRA."""
    from orchestrator.backends.local.model_files import folder_of_source
    from orchestrator.batch.schema import AnswerSchema
    from orchestrator.cli.terminal import print_json, results, say
    from orchestrator.cli.training import run_task
    from orchestrator.distill import examples
    from orchestrator.distill.catalogue import Catalogue
    from orchestrator.distill.publishing import Destination
    from orchestrator.distill.rewriting import with_codes
    from orchestrator.distill.student import MODELS, PARTS, TrainingData, conclude, is_finished, workplace
    from orchestrator.report.result import FORMAT, write_result
    from orchestrator.report.student import student_rows, student_verdict, write_student_page
    from orchestrator.report.words import plain_table

    if math.isnan(held_out + epochs + learning_rate):
        raise InputError("--held-out, --epochs and --learning-rate must be numbers")
    destination, answer_schema = Destination.of(log, publish), AnswerSchema(schema) if schema else None
    found, dropped = examples.read_examples(requests, answers, answer_schema)
    if instruction and len(found) > 1:
        examples.with_instruction(found, _text_of("--instruction", instruction).strip())
    train, tested = examples.split(found, held_out, dropped)
    notes = [
        f"{len(train):,} examples train the student, and {len(tested):,} are held out. {examples.in_words(dropped)}"
    ]
    counts, codes = {"train": len(train), "held_out": len(tested), "dropped": dict(+dropped)}, {}
    if semantic_ids:
        catalogue = Catalogue.load(semantic_ids)
        about_codes, codes = with_codes(train, tested, catalogue), catalogue.tokens()
        train, merge = [*train, *about_codes], True
        notes.append(
            f"{len(about_codes):,} more teach it items' codes. New tokens need merged weights, so it gets those."
        )
    settings = {"source": student, "merge": merge, "epochs": epochs, "learning_rate": learning_rate, "rank": rank}
    settings |= {"batch_size": batch_size, "seed": seed}
    template = _text_of("--chat-template", chat_template) if chat_template else None
    data = TrainingData(train, tested, codes, settings | {"chat_template": template})
    for note in notes:
        say(note)

    with workplace(out, data) as work:
        if not is_finished(work):
            places = {"student": folder_of_source("--student", student, say), "out": out, "work": work, "parts": PARTS}
            task = {**data.settings, **places, "max_tokens": max_tokens}
            run_task(training_python, "student", task, work / "training.log")
        result = {"format": FORMAT, "student": student, "settings": settings, "examples": counts}
        result |= conclude(out, data, answer_schema, name)
        page, result_file = write_student_page(out, result, notes), write_result(result, out)
        if destination:
            say(f"Sending it to {destination}")
            result["published"] = destination.send(out, result)
            write_result(result, out)
    if as_json:
        print_json(result)
        return
    table = plain_table("", *MODELS)
    for row in student_rows(result):
        table.add_row(*row)
    source = result.get("published") or out.absolute()
    serve = f"source: {source}" if merge else f"adapters: {{{name}: {source}}}"
    results.print(student_verdict(result), soft_wrap=True)
    results.print(table)
    results.print(f"Serve it with `{serve}`. See {page} and {result_file}", soft_wrap=True)


def _text_of(flag: str, path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_MAX_TEXT + 1)) > _MAX_TEXT:
                raise InputError(f"{flag}: {path} may have at most {_MAX_TEXT:,} characters")
            return text
    except OSError as error:
        raise InputError(f"{flag}: {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{flag}: {path} is not UTF-8 text; save it as UTF-8") from None
