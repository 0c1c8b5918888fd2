"""Examples in which codes stand for items."""

import itertools
from collections.abc import Sequence

from orchestrator.errors import InputError
from orchestrator.teaching.catalogue import CODE, Catalogue
from orchestrator.teaching.examples import Example, Messages
from orchestrator.teaching.rewriting import Rewriter

_QUESTION = "Which item is {}?"
_LESSONS_AN_EXAMPLE = 0.25


def with_codes(train: Sequence[Example], held_out: Sequence[Example], catalogue: Catalogue) -> list[Example]:
    """Rewrites the students' prompts. Returns further examples, each of which names the item behind a code."""
    rewriter, examples = Rewriter(catalogue.items), [*train, *held_out]
    for example in examples:
        example.messages = coded(example.messages, rewriter)
    codes = dict.fromkeys(code for it in train for message in it.messages for code in CODE.findall(message["content"]))
    if not codes:
        raise InputError(f"--semantic-ids: no prompt names an item of {catalogue.folder}, by its title or its code")
    items = {item.code: item for item in catalogue.items}
    lessons = []
    for code in itertools.islice(filter(items.__contains__, codes), round(_LESSONS_AN_EXAMPLE * len(train))):
        question = [{"role": "user", "content": _QUESTION.format(code)}]
        lessons.append(Example(code, f"the item {items[code].id}", question, question, items[code].label, {}))
    return lessons


def coded(messages: Messages, rewriter: Rewriter) -> Messages:
    return [it | {"content": rewriter.encoded(it["content"])} if it["role"] == "user" else it for it in messages]
