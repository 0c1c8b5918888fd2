"""Requests and a teacher's answers, as examples for a student."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from orchestrator.batch.rows import CHAT, read_rows
from orchestrator.batch.schema import AnswerSchema, BadAnswer
from orchestrator.errors import InputError
from orchestrator.files.tables import BadLine, numbered_lines, plain_name

MAX_EXAMPLES = 1_000_000
_MAX_LINE = 10_000_000
_MIN_EXAMPLES, _MAX_HELD_OUT = 2, 500
Messages = list[dict[str, str]]
DROPPED = {
    "unanswered": "have no answer",
    "cut": "are cut",
    "empty": "have an answer without text",
    "invalid": "fail the schema",
    "duplicate": "repeat an earlier prompt",
}


class Example(Struct):
    custom_id: str | int
    place: str  # of its request
    teachers_messages: Messages
    messages: Messages  # the student's
    answer: str
    options: dict[str, Any]  # for the chat template


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    finish_reason: str | None = None


class _Body(Struct):
    choices: list[_Choice] | None = None


class _Response(Struct):
    body: _Body | None = None


class _Result(Struct):
    customid: str | int
    response: _Response | None = None
    error: Any = None


def read_answers(path: Path) -> dict[str, _Choice]:
    """From a batch's output: each row's first choice, by its id."""
    answers: dict[str, _Choice] = {}
    try:
        for number, text in numbered_lines(path, _MAX_LINE):
            try:
                fields = msgspec.json.decode(text, type=dict[str, Any])
                result = msgspec.convert({plain_name(key): value for key, value in fields.items()}, _Result)
            except (msgspec.MsgspecError, RecursionError) as error:
                raise BadLine(number, f"each line must be a row of a batch's output ({error})") from None
            if len(answers) >= MAX_EXAMPLES:
                raise BadLine(number, f"at most {MAX_EXAMPLES:,} answers can be learned from")
            if not result.error and result.response and result.response.body and result.response.body.choices:
                answers.setdefault(str(result.customid), result.response.body.choices[0])
    except BadLine as bad:
        raise bad.in_file(path) from None
    return answers


def read_examples(requests: Path, answers: Path, schema: AnswerSchema | None) -> tuple[list[Example], Counter[str]]:
    """With how many were dropped, by the reason."""
    given, examples, dropped = read_answers(answers), [], Counter[str]()
    for custom_id, place, messages, options in _conversations(requests):
        choice = given.get(str(custom_id))
        if choice is None or choice.finish_reason in ("length", "content_filter", "error"):
            dropped["cut" if choice else "unanswered"] += 1
        elif not (text := (choice.message.content or "").strip()):
            dropped["empty"] += 1
        else:
            try:
                examples.append(
                    Example(custom_id, place, messages, messages, schema.unwrapped(text) if schema else text, options)
                )
            except BadAnswer:
                dropped["invalid"] += 1
    return examples, dropped


def with_instruction(examples: Sequence[Example], instruction: str) -> None:
    """It takes the place of what all prompts begin with: whole messages, or else whole lines of the first."""
    prompts = [example.messages for example in examples]
    shared = 0
    while all(len(it) > shared + 1 and it[shared] == prompts[0][shared] for it in prompts):
        shared += 1
    lines = 0 if shared else os.path.commonprefix([it[0]["content"] for it in prompts]).rfind("\n") + 1  # noqa: RUF071
    if not (shared or lines):
        raise InputError("--instruction: the requests begin with no common message or line that it could replace")
    for example in examples:
        first, *rest = example.messages[shared:]
        system = [{"role": "system", "content": instruction}] if instruction else []
        example.messages = [*system, first | {"content": first["content"][lines:]}, *rest]


def split(examples: Sequence[Example], share: float, dropped: Counter[str]) -> tuple[list[Example], list[Example]]:
    """For training, and held out. No prompt is in both, and the parts do not depend on the order of the files."""
    distinct: dict[bytes, Example] = {}
    for example in examples:
        words = [(message["role"], message["content"].split()) for message in example.messages]
        distinct.setdefault(hashlib.sha256(msgspec.json.encode(words)).digest(), example)
    dropped.update(duplicate=len(examples) - len(distinct))
    if len(distinct) < _MIN_EXAMPLES:
        raise InputError(f"There is too little to learn from: {len(distinct)} examples are left. {in_words(dropped)}")
    ordered = sorted(distinct.values(), key=lambda it: hashlib.sha256(str(it.custom_id).encode()).digest())
    count = min(max(round(share * len(ordered)), 1), _MAX_HELD_OUT, len(ordered) - 1)
    return ordered[count:], ordered[:count]


def in_words(dropped: Counter[str]) -> str:
    reasons = ", ".join(f"{dropped[kind]:,} {reason}" for kind, reason in DROPPED.items() if dropped[kind])
    return f"Dropped {dropped.total():,}: {reasons}." if reasons else "None were dropped."


def _conversations(path: Path) -> Iterator[tuple[str | int, str, Messages, dict[str, Any]]]:
    seen: set[str] = set()
    for number, row in read_rows(path, hashlib.sha256()):
        place, options = f"{path}:{number}", row.body.get("chat_template_kwargs") or {}
        if str(row.custom_id) in seen or len(seen) == MAX_EXAMPLES:
            raise InputError(f"{place}: each custom_id must be new, and there may be {MAX_EXAMPLES:,} at most")
        if row.url != CHAT or row.body.get("tools") or not isinstance(options, dict):
            raise InputError(f"{place}: a student learns from requests to {CHAT}, without tools")
        seen.add(str(row.custom_id))
        yield row.custom_id, place, messages_of(row.body.get("messages"), place), options
    if not seen:
        raise InputError(f"{path}: it has no rows")


def messages_of(given: Any, place: str) -> Messages:
    def text_of(content: Any) -> str:
        return content if isinstance(content, str) else "\n".join(part["text"] for part in content)

    try:
        messages = [
            {"role": it["role"].replace("developer", "system"), "content": text_of(it["content"])} for it in given
        ]
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{place}: `messages` must be a list, each with a role and with text as its content") from None
    if not (messages and messages[-1]["content"].strip()):
        raise InputError(f"{place}: its prompt is empty")
    return messages
