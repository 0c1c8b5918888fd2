"""Asks for answers in a JSON schema, and lets none pass that is not."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jsonschema
import referencing
import referencing.exceptions

from orchestrator.errors import InputError
from orchestrator.traffic.batch.nesting import DEEPEST_NESTING, check_nesting

_MAX_SCHEMA = 1_000_000


class BadAnswer(Exception):
    pass


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def _read(path: Path) -> Any:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_MAX_SCHEMA + 1)
    if len(text) > _MAX_SCHEMA:
        raise InputError(f"--schema: {path} may have at most {_MAX_SCHEMA:,} characters")
    check_nesting(text, schema := json.loads(text))
    return schema


class AnswerSchema:
    def __init__(self, path: Path) -> None:
        try:
            schema = _read(path)
            kind = jsonschema.validators.validator_for(schema)
            kind.check_schema(schema)
        except OSError as error:
            raise InputError(f"--schema: {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"--schema: {path} is not UTF-8 text; save it as UTF-8") from None
        except RecursionError:
            raise InputError(f"--schema: {path} may be nested at most {DEEPEST_NESTING} deep") from None
        except (ValueError, TypeError, jsonschema.SchemaError) as error:
            raise InputError(f"--schema: {path} is no JSON schema: {getattr(error, 'message', error)}") from None
        self.digest = hashlib.sha256(json.dumps(schema, sort_keys=True).encode()).hexdigest()
        self.response_format = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema, "strict": True},
        }
        self._validator = kind(schema, registry=referencing.Registry())  # an empty one, so that no $ref is fetched

    def clean(self, completion: dict[str, Any]) -> None:
        """Leaves each choice's content as bare JSON."""
        if not completion.get("choices"):
            raise BadAnswer("there is no answer")
        for choice in completion["choices"]:
            if choice.get("finish_reason") == "length":
                raise BadAnswer("the answer is cut; raise max_tokens")
            choice["message"]["content"] = self._unwrapped((choice.get("message") or {}).get("content") or "")

    def _unwrapped(self, text: str) -> str:
        text = text.rpartition("</think>")[2].strip() if text.lstrip().startswith("<think>") else text.strip()
        # Only the first opening counts: a later one could be a valid piece of a broken whole.
        opening = None if text.startswith('"') else re.search(r"[\[{]", text)
        start = opening.start() if opening else 0
        try:
            value, end = _DECODER.raw_decode(text, start)
            self._validator.validate(value)
        except (ValueError, RecursionError) as error:
            raise BadAnswer(f"the answer is not JSON: {error}") from None
        except jsonschema.ValidationError as error:
            raise BadAnswer(f"the answer does not fit the schema at {error.json_path}: {error.message[:200]}") from None
        except referencing.exceptions.Unresolvable as error:
            raise InputError(f"--schema: cannot resolve the $ref {error.ref}") from None
        return text[start:end]
