"""Replaces items in texts and examples by their Semantic IDs, and back."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.distill.catalogue import CODE, Catalogue
from orchestrator.distill.examples import Example, Messages
from orchestrator.distill.items import Item
from orchestrator.errors import InputError

_START = re.compile(r"\w+|\S")
_JOINT = re.compile(r"""["'”\u2019»*]*(?:,? by |[,;:] ?| ?[-\u2013—|/] ?| (?=\())\(?""")
_BEFORE = re.compile(r"""(?:^|\n) *(?:[-*•] |\d+[.)] )?\Z|(?:["“«\[]|[:;|] ?)\Z""")
_AFTER = re.compile(r""" *(?:["”»\];|]|\r?\n|\Z)""")
_LOOK_BACK = 12
_QUESTION = "Which item is {}?"
_LESSONS_AN_EXAMPLE = 0.25


class Rewriter:
    """A title counts if the item's other texts follow it, or if it is unique and stands alone: `It` is also a word."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.replaced: dict[str, Item] = {}
        self._titled = defaultdict[str, list[Item]](list)
        lengths = defaultdict[str, set[int]](set)
        for item in items:
            if start := _START.match(title := item.texts[0] if item.texts else item.id):
                self._titled[title].append(item)
                lengths[start[0]].add(len(title))
        self._lengths = {start: sorted(known, reverse=True) for start, known in lengths.items()}

    def encoded(self, text: str) -> str:
        pieces, done = [], 0
        for word in _START.finditer(text):
            if word.start() >= done and (found := self._item_at(text, word.start(), word[0])):
                pieces += [text[done : word.start()], found[0].code]
                self.replaced[found[0].id], done = found[0], found[1]
        return "".join([*pieces, text[done:]])

    def _item_at(self, text: str, start: int, word: str) -> tuple[Item, int] | None:
        for length in self._lengths.get(word, ()):
            namesakes = self._titled.get(text[start : start + length], []) if start + length <= len(text) else []
            in_full = [(item, end) for item in namesakes if (end := _end_of(item, text, start + length))]
            if in_full:
                return max(in_full, key=lambda found: found[1])
            is_alone = len(namesakes) == 1 and _AFTER.match(text, start + length)
            if is_alone and _BEFORE.search(text, max(start - _LOOK_BACK, 0), start):
                return namesakes[0], start + length
        return None


def _end_of(item: Item, text: str, place: int) -> int | None:
    if not (others := list(filter(None, item.texts[1:]))):
        return None
    for other in others:
        if not ((joint := _JOINT.match(text, place)) and text.startswith(other, joint.end())):
            return None
        place = joint.end() + len(other)
        place += joint[0].endswith("(") and text.startswith(")", place)
    return None if text[place : place + 1].isalnum() and text[place - 1].isalnum() else place


class Decoder:
    def __init__(self, items: Sequence[Item]) -> None:
        self.unknown: set[str] = set()
        self._labels = {item.code: item.label for item in items}

    def decoded(self, text: str) -> str:
        return CODE.sub(self._label, text)

    def _label(self, code: re.Match[str]) -> str:
        if code[0] not in self._labels:
            self.unknown.add(code[0])
        return self._labels.get(code[0], code[0])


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
