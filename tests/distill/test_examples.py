import json
from collections import Counter

import pytest

from orchestrator.batch.schema import AnswerSchema
from orchestrator.distill.examples import read_examples, split, with_instruction
from orchestrator.distill.student import scores
from orchestrator.errors import InputError
from tests.support.lessons import SYSTEM, write_lesson


def schema_in(folder):
    (folder / "schema").write_text('{"type": "object", "required": ["n"]}')
    return AnswerSchema(folder / "schema")


def test_bad_answers_and_repeats_are_dropped_and_counted(tmp_path):
    good = [(f"count {n}", f'```json\n{{"n": {n}}}\n```') for n in range(20)]
    bad = [("cut", '{"n": 1}', "length"), ("wrong", "{}"), ("blank", " "), ("lost", None), ("count  3", '{"n": 4}')]
    examples, dropped = read_examples(*write_lesson(tmp_path, good + bad), schema_in(tmp_path))
    train, held_out = split(examples, 0.2, dropped)
    assert dropped == dict.fromkeys(("cut", "invalid", "empty", "unanswered", "duplicate"), 1)
    assert len(held_out) == 4 and sorted(json.loads(it.answer)["n"] for it in train + held_out) == list(range(20))
    assert split(examples[19::-1], 0.2, Counter())[1] == held_out


@pytest.mark.parametrize("instruction", ["Count.", ""])
def test_a_shorter_instruction_replaces_what_all_requests_share(tmp_path, instruction):
    examples, _ = read_examples(*write_lesson(tmp_path, [("one", "1"), ("two", "2")]), None)
    with_instruction(examples, instruction)
    assert [it["content"] for it in examples[1].messages] == [*filter(None, [instruction]), "two"]
    assert examples[1].teachers_messages[0] == SYSTEM


def test_an_instruction_within_the_users_message_is_replaced_by_whole_lines(tmp_path):
    files = write_lesson(tmp_path, [("Be exact.\nword: one", "1"), ("Be exact.\nword: two", "2")], system=[])
    with_instruction(examples := read_examples(*files, None)[0], "Count.")
    assert [it["content"] for it in examples[0].messages] == ["Count.", "word: one"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "it has no rows"),
        ([("a", "1"), (" ", "2")], "requests.jsonl:2: its prompt is empty"),
        ([([{"type": "image_url"}], "1")], "requests.jsonl:1: `messages` must be"),
        ([("a", None), ("b", None)], "too little to learn from: 0 examples are left. Dropped 2: 2 have no answer"),
    ],
)
def test_what_cannot_be_learned_from_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        examples, dropped = read_examples(*write_lesson(tmp_path, rows), None)
        split(examples, 0.1, dropped)


def test_answers_are_compared_field_by_field(tmp_path):
    teacher = '{"n": 1, "tags": ["red wine", "b"]}'
    answers = [
        teacher,
        '```\n{"tags": ["Red  Wine"], "n": 1.0}\n```',
        '{"n": "1", "tags": ["red", "b"], "x": 0}',
        "No.",
    ]
    found = scores(answers, [teacher] * 4, schema_in(tmp_path))
    assert found["valid_json"] == 0.5 and found["fields"] == {"n": 0.5, "tags[]": 0.5}
    assert (
        found["agreement"] == pytest.approx((1 + 2 / 3 + 1 / 4 + 0) / 4) and found["word_overlap"] > found["agreement"]
    )
