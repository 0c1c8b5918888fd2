"""One student's folder: what goes into it before the training, and how it is scored after."""

import fcntl
import hashlib
import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from orchestrator.batch.rows import CHAT, Row
from orchestrator.batch.schema import AnswerSchema, BadAnswer, json_in
from orchestrator.distill.examples import Example
from orchestrator.errors import InputError, TrimtabError

_WHOLE = "(answer)"
Field = tuple[str | int, ...]
MODELS = ("base", "student", "teacher")
HELD_OUT, EVALUATION, WORK = "held-out.jsonl", "evaluation.jsonl", "work"
PARTS = ("train.jsonl", "test.jsonl")
_SAMPLES = 10
_DIGEST_FILE = "lesson"  # students that releases have stored have this name
_WEIGHTS = ("adapter_config.json", "config.json")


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


@dataclass(frozen=True)
class TrainingData:
    train: Sequence[Example]
    held_out: Sequence[Example]
    codes: Mapping[str, list[str]]  # new tokens, each with texts of the items under it
    settings: Mapping[str, Any]  # all else that decides what the student learns

    def digest(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode([self.settings, self.codes, len(self.train)]))
        for example in (*self.train, *self.held_out):
            digest.update(msgspec.json.encode([example.messages, example.answer, example.options]))
        return digest.hexdigest()


@contextmanager
def workplace(out: Path, data: TrainingData) -> Iterator[Path]:
    """Checkpoints in it are those of exactly this data."""
    work, digest = out / WORK, data.digest()
    try:
        work.mkdir(parents=True, exist_ok=True)
        with (work / _DIGEST_FILE).open("a+") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_learned = any((out / name).exists() for name in _WEIGHTS) or any(work.glob("checkpoints/*"))
            if has_learned and (work / _DIGEST_FILE).read_text() != digest:
                raise InputError(f"--out: {out} holds a model from other examples or settings; choose another folder")
            mark.truncate(0)
            print(digest, end="", file=mark, flush=True)
            for name, examples in zip(PARTS, (data.train, data.held_out), strict=True):
                _write_lines(work / name, examples)
            (work / "codes.json").write_bytes(msgspec.json.encode(data.codes))
            yield work
    except BlockingIOError:
        raise TrimtabError(f"Another run is writing {out}") from None
    except OSError as error:
        raise TrimtabError(f"Cannot write {error.filename or out}: {error.strerror}") from None


def is_finished(work: Path) -> bool:
    try:
        return bool(json.loads((work / "measured.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return False


def conclude(out: Path, data: TrainingData, schema: AnswerSchema | None, name: str) -> dict[str, Any]:
    """Writes the held-out part, as requests for the model `name` and with each model's answers."""
    measured, held_out = json.loads((out / WORK / "measured.json").read_bytes()), data.held_out
    texts = {model: [answer["text"] for answer in measured["answers"][model]] for model in MODELS}
    rows = [
        {
            "custom_id": it.custom_id,
            "prompt": it.messages[-1]["content"],
            **{model: texts[model][n] for model in MODELS},
        }
        for n, it in enumerate(held_out)
    ]
    _write_lines(out / EVALUATION, rows)
    body = {"model": name, "temperature": 0, "max_tokens": measured["answer_limit"]}
    _write_lines(out / HELD_OUT, (Row(it.custom_id, body | _prompt_of(it), url=CHAT) for it in held_out))
    shutil.rmtree(out / WORK / "checkpoints", ignore_errors=True)
    return {
        "models": {
            model: scores(texts[model], texts["teacher"], schema)
            | {
                key: fmean(answer[key] for answer in measured["answers"][model])
                for key in ("input_tokens", "output_tokens")
            }
            for model in MODELS
        },
        "samples": rows[:_SAMPLES],
        "losses": measured["losses"],
        "device": measured["device"],
    }


def _prompt_of(example: Example) -> dict[str, Any]:
    return {"messages": example.messages} | ({"chat_template_kwargs": example.options} if example.options else {})


def _write_lines(path: Path, rows: Iterable[object]) -> None:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
