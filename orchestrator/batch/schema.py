"""Asks for answers in a JSON schema, and lets none pass that is not."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NoReturn

import jsonschema_rs

from orchestrator.batch.rows import DEEPEST_NESTING, check_nesting
from orchestrator.errors import InputError

_MAX_SCHEMA = 1_000_000
# Under which the APIs of OpenAI and others carry a schema. None of them is a keyword that takes an object.
_WRAPPERS = ("response_format", "text", "format", "json_schema", "schema", "function", "parameters", "input_schema")
_CONSTRAINTS = re.compile(
    r"type|enum|const|not|if|required|pattern|format|multipleOf|(any|all|one)Of|\$\w*[rR]ef|depend\w+|propertyNames"
    r"|\w*([pP]roperties|[iI]tems|[cC]ontains|[mM]inimum|[mM]aximum|Length)"
)
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description"}
_FENCED = re.compile(r"([^`]*)```(?:json\b)?(.*)```([^`]*)", re.DOTALL | re.IGNORECASE)
_BRACKET = re.compile(r"[\[\]{}]")


class BadAnswer(Exception):
    pass


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"{what} is not allowed")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def json_in(text: str) -> tuple[Any, str]:
    """An answer's value, and its text. Words around it pass only if they present it: a citation is no list."""
    text = text.rpartition("</think>")[2].strip() if text.lstrip().startswith("<think>") else text.strip()
    before, after, is_presented = "", "", True
    if text[:1] not in '"[{' and (fence := _FENCED.fullmatch(text)):
        before, text, after = (part.strip() for part in fence.groups())
    elif text[:1] not in '"[{' and (opening := _BRACKET.search(text)):
        before, text = text[: opening.start()], text[opening.start() :]
        is_presented = text.startswith("{") or (before.rstrip().endswith(":") and text.endswith("]"))
    try:
        value, end = _DECODER.raw_decode(text)
        check_nesting(text, value if isinstance(value, dict | list) else ())
    except (ValueError, RecursionError) as error:
        raise BadAnswer(f"the answer is not JSON: {error}") from None
    rest = text[end:]
    if words := before + rest + after:
        is_whole = isinstance(value, dict) or (isinstance(value, list) and rest[:1] in ("", "\n"))
        if not (value and is_presented and is_whole) or _BRACKET.search(words):
            raise BadAnswer("the answer is not JSON alone, and its other words may change what it means")
    return value, text[:end]


def _read(path: Path) -> Any:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_MAX_SCHEMA + 1)
    if len(text) > _MAX_SCHEMA:
        raise InputError(f"--schema: {path} may have at most {_MAX_SCHEMA:,} characters")
    check_nesting(text, schema := _DECODER.decode(text))
    return schema


def _within_wrappers(schema: Any) -> Any:
    while isinstance(schema, dict) and (key := next((k for k in _WRAPPERS if isinstance(schema.get(k), dict)), None)):
        schema = schema[key]
    if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS and not any(map(_CONSTRAINTS.fullmatch, schema)):
        raise ValueError("none of its keys, such as `type` or `properties`, constrains an answer")
    return schema


def _validator(schema: Any) -> jsonschema_rs.Validator:
    if not isinstance(schema, dict | bool):  # the library would read a string as the text of one
        raise ValueError("it must be an object")
    if isinstance(schema, dict) and isinstance(draft := schema.get("$schema"), str) and "json-schema.org" not in draft:
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=lambda _: _refuse("fetching it"))


class AnswerSchema:
    def __init__(self, path: Path) -> None:
        try:
            schema = _within_wrappers(stated := _read(path))
            self._validator = _validator(schema)
        except OSError as error:
            raise InputError(f"--schema: {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"--schema: {path} is not UTF-8 text; save it as UTF-8") from None
        except RecursionError:
            raise InputError(f"--schema: {path} may be nested at most {DEEPEST_NESTING} deep") from None
        except (ValueError, TypeError) as error:
            place = "".join(f"{key}: " for key in getattr(error, "instance_path", ()))
            raise InputError(f"--schema: {path} is no JSON schema: {place}{getattr(error, 'message', error)}") from None
        self.digest = hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()
        self.response_format = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema, "strict": True},
        }

    def clean(self, completion: dict[str, Any]) -> None:
        """Leaves each choice's content as bare JSON, beside the text that it had. If one fails, none changes."""
        messages = []
        for choice in completion["choices"]:
            if (reason := choice.get("finish_reason")) in ("length", "content_filter"):
                raise BadAnswer(f"the answer is cut{'; raise max_tokens' if reason == 'length' else ' by a filter'}")
            if not (isinstance(message := choice.get("message"), dict) and isinstance(message.get("content"), str)):
                raise BadAnswer("the answer has no text")
            messages.append((message, self.unwrapped(message["content"])))
        for message, bare in messages:
            message |= {"raw_content": message["content"]} if bare != message["content"].strip() else {}
            message["content"] = bare

    def unwrapped(self, text: str) -> str:
        value, bare = json_in(text)
        try:
            self._validator.validate(value)
        except ValueError as error:
            place = "".join(f"/{key}" for key in getattr(error, "instance_path", ())) or "/"
            cause = str(getattr(error, "message", error))[:200]
            raise BadAnswer(f"the answer does not fit the schema at {place}: {cause}") from None
        return bare
