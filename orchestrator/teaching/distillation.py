"""One student's folder: what goes into it before the training, and what is made of it after."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from orchestrator.errors import InputError, TrimtabError
from orchestrator.teaching.examples import Example
from orchestrator.teaching.scores import scores
from orchestrator.traffic.batch.rows import CHAT, Row
from orchestrator.traffic.batch.schema import AnswerSchema

MODELS = ("base", "student", "teacher")
HELD_OUT, EVALUATION, WORK = "held-out.jsonl", "evaluation.jsonl", "work"
PARTS = ("train.jsonl", "test.jsonl")
_SAMPLES = 10
_WEIGHTS = ("adapter_config.json", "config.json")


@dataclass(frozen=True)
class Lesson:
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
def workplace(out: Path, lesson: Lesson) -> Iterator[Path]:
    """Checkpoints in it are those of this very lesson."""
    work, digest = out / WORK, lesson.digest()
    try:
        work.mkdir(parents=True, exist_ok=True)
        with (work / "lesson").open("a+") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_learned = any((out / name).exists() for name in _WEIGHTS) or any(work.glob("checkpoints/*"))
            if has_learned and (work / "lesson").read_text() != digest:
                raise InputError(f"--out: {out} holds a model from other examples or settings; choose another folder")
            mark.truncate(0)
            print(digest, end="", file=mark, flush=True)
            for name, examples in zip(PARTS, (lesson.train, lesson.held_out), strict=True):
                _write_lines(work / name, examples)
            (work / "codes.json").write_bytes(msgspec.json.encode(lesson.codes))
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


def conclude(out: Path, lesson: Lesson, schema: AnswerSchema | None, name: str) -> dict[str, Any]:
    """Writes the held-out part, as requests for the model `name` and with each model's answers."""
    measured, held_out = json.loads((out / WORK / "measured.json").read_bytes()), lesson.held_out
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
