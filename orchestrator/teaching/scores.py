"""How close answers come to the teacher's."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from orchestrator.traffic.batch.schema import AnswerSchema, BadAnswer, json_in

_WHOLE = "(answer)"
Field = tuple[str | int, ...]


def scores(answers: Sequence[str], teachers: Sequence[str], schema: AnswerSchema | None) -> dict[str, Any]:
    """A field that only one of the two has counts as a disagreement."""
    agreements, overlaps, by_field = [], [], defaultdict[str, list[bool]](list)
    for answer, teacher in zip(answers, teachers, strict=True):
        given, wanted = _fields(answer), _fields(teacher)
        if () in given and () not in wanted:  # it is no JSON, which is not a field of its own
            given = {}
        agrees = {field: given.get(field) == wanted.get(field) for field in wanted | given}
        for field in wanted:
            by_field[_name(field)].append(agrees[field])
        agreements.append(fmean(agrees.values()))
        overlaps.append(fmean(_overlap(given.get(field, ""), wanted.get(field, "")) for field in agrees))
    return {
        "valid_json": fmean(_is_valid(answer, schema) for answer in answers),
        "agreement": fmean(agreements),
        "word_overlap": fmean(overlaps),
        "fields": {name: fmean(marks) for name, marks in by_field.items()},
    }


def _is_valid(text: str, schema: AnswerSchema | None) -> bool:
    """As it is: a fence or a word around it would break the program that reads it."""
    try:
        json.loads(text)
        (schema.unwrapped if schema else json_in)(text)
    except (ValueError, RecursionError, BadAnswer):
        return False
    return True


def _fields(text: str) -> dict[Field, str]:
    try:
        return dict(_leaves(json_in(text)[0], ()))
    except BadAnswer:
        return dict(_leaves(text, ()))


def _leaves(value: Any, field: Field) -> Iterator[tuple[Field, str]]:
    if value and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*field, key))
    elif isinstance(value, str):
        yield field, f"'{' '.join(value.casefold().split())}'"
    else:
        yield field, json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _name(field: Field) -> str:
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in field).removeprefix(".") or _WHOLE


def _overlap(given: str, wanted: str) -> float:
    """The F1 score of their words."""
    first, second = (Counter(re.findall(r"\w+", text)) for text in (given, wanted))
    return 1 if given == wanted else 2 * (first & second).total() / (first.total() + second.total() or 1)
