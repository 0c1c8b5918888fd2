import json
from contextlib import suppress

import pytest

from orchestrator.batch.schema import AnswerSchema, BadAnswer
from orchestrator.errors import InputError

INNER = {"type": "object", "required": ["n"]}


def schema_of(folder, schema):
    (folder / "schema").write_text(json.dumps(schema))
    return AnswerSchema(folder / "schema")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"items":' * 100_000, "nested at most 64 deep"),
        (" " * 1_000_001, "at most 1,000,000 characters"),
        ('{"type": "text"}', "is no JSON schema"),
        ('{"$schema": 7}', "is no JSON schema: .schema: 7"),
        ('{"name": "Ada", "age": 36}', "none of its keys"),
        ('{"$ref": "urn:other"}', "fetching it is not allowed"),
    ],
    ids=["deep", "long", "wrong", "version", "example", "reference"],
)
def test_a_bad_schema_is_refused(tmp_path, text, message):
    (tmp_path / "schema").write_text(text)
    with pytest.raises(InputError, match=message):
        AnswerSchema(tmp_path / "schema")


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "x", "strict": True, "schema": INNER},
        {"type": "json_schema", "json_schema": {"name": "x", "schema": INNER}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": INNER}}},
        {"type": "function", "function": {"name": "x", "parameters": INNER}},
    ],
)
def test_the_schema_within_an_apis_wrapper_applies(tmp_path, wrapped):
    schema = schema_of(tmp_path, wrapped)
    assert schema.response_format["json_schema"]["schema"] == INNER and schema.unwrapped('{"n": 1}')
    with pytest.raises(BadAnswer, match="does not fit"):
        schema.unwrapped("[4]")


def test_patterns_are_those_of_json_schema(tmp_path):
    named = {r"^\p{Lu}": {"pattern": r"^\p{L}+$"}}
    schema = schema_of(tmp_path, {"patternProperties": named, "additionalProperties": False})
    assert schema.unwrapped('{"Ä": "żółw"}')
    for text in ('{"ä": "a"}', '{"A": "a1"}', '{"A": "a\\n"}'):
        with pytest.raises(BadAnswer):
            schema.unwrapped(text)


@pytest.mark.parametrize(
    ("text", "bare"),
    [
        ("```\n[4, 8]\n```", "[4, 8]"),
        ("The numbers: [4, 8]", "[4, 8]"),
        ("<think>[1]</think> []", "[]"),
        ('{"code": "```[1]```"}', '{"code": "```[1]```"}'),
        ("See note [2] for [4, 8]", None),
        ("As it says in [2]", None),
        ("[2] is the source", None),
        ("Sorry, I can't: []", None),
        ("No.\n```json\n{}\n```", None),
        ('Not {"n": 1} but {"n": 2}', None),
        ("2,500", None),
        ("3 or 4", None),
        ('"yes" is wrong', None),
        ("", None),
    ],
)
def test_a_piece_of_a_sentence_is_no_answer(tmp_path, text, bare):
    completion = {"choices": [{"message": {"content": text}}]}
    with suppress(BadAnswer):
        schema_of(tmp_path, {}).clean(completion)
        assert bare
    message = completion["choices"][0]["message"]
    assert message["content"] == (bare or text) and message.get("raw_content", message["content"]) == text
