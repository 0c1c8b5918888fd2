"""A student beside its base and its teacher."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from orchestrator.report.charts import BLUE, as_svg, finish
from orchestrator.report.page import write_page
from orchestrator.report.words import percent

_FIELDS_SHOWN = 30


def student_verdict(result: Mapping[str, Any]) -> str:
    base, student = (percent(result["models"][model]["agreement"]) for model in ("base", "student"))
    count = result["examples"]["held_out"]
    return f"The student agrees with the teacher on {student} of {count:,} held-out answers' fields; its base, {base}."


def student_rows(result: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    models = result["models"].values()
    if result["models"]["teacher"]["valid_json"]:
        yield "valid JSON, unguided", *(percent(model["valid_json"]) for model in models)
    yield "agreement", *(percent(model["agreement"]) for model in models)
    for field in list(result["models"]["teacher"]["fields"])[:_FIELDS_SHOWN]:
        yield f"  {field}", *(percent(model["fields"][field]) for model in models)
    yield "words in common", *(percent(model["word_overlap"]) for model in models)
    for name, key in (("prompt", "input_tokens"), ("answer", "output_tokens")):
        yield f"{name} tokens a request", *(f"{model[key]:,.0f}" for model in models)


def write_student_page(folder: Path, result: Mapping[str, Any], notes: list[str]) -> Path:
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([step for step, _ in result["losses"]], [loss for _, loss in result["losses"]], color=BLUE, linewidth=1)
    finish(axes, "Loss on the answers' tokens, by step")
    models = result["models"]
    return write_page(
        folder,
        "student.html",
        title=f"a student of {result['student']}",
        holds=models["student"]["agreement"] > models["base"]["agreement"],
        verdict=student_verdict(result),
        models=list(models),
        rows=student_rows(result),
        notes=notes,
        chart=as_svg(figure, {}),
        samples=result["samples"],
    )
