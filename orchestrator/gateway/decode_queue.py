"""Holds requests back at the gateway while decode has no room for their answers.

An engine never interrupts a running answer for a waiting one. So once a flood of long answers has filled decode's KV,
every other client waits for minutes, whatever its priority. The flood must therefore wait before it gets there. No one
knows an answer's length beforehand, so it is learned from the client's earlier requests.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from orchestrator.spec.choices import Priority
from orchestrator.usage.record import Record
from router.queue import LOW_WAITING_SHARE

_RANKS = {Priority.HIGH: 0, Priority.NORMAL: 1, Priority.LOW: 2}
_FILLED = 0.85  # of decode's room. The rest is for the clients that use less than their share
_FIRST_GUESS, _LONGEST_FIRST_GUESS = 1024, 4096  # tokens of an answer, without and with a stated limit
_LEARNING_RATE = 0.2
_FORECAST_EVERY_S = 0.1
_MAX_HABITS = 20_000


class Room(Struct):
    """A model's ready decode workers together, as the controller tells one gateway."""

    kv_tokens: int
    answers: int  # that they write at once
    block_tokens: int
    max_waiting: int  # for each client
    kv_tokens_elsewhere: float = 0  # what other gateways have admitted
    answers_elsewhere: float = 0


class Use(Struct):
    """What one gateway has admitted to a model, and holds back."""

    kv_tokens: float = 0  # at the peak that is still to come
    answers: int = 0
    waiting: int = 0  # batch jobs' rows are left out, since they do not grow the pools


class _Habit(NamedTuple):
    """What a client's requests with a like limit on their length have been."""

    answer_tokens: float
    uncached_share: float = 1  # a cached prefix is held once, however many requests share it


@dataclass(eq=False)
class Need:
    client: str
    priority: Priority
    prompt_tokens: int
    max_tokens: int  # of each answer; 0 if it states none
    answers: int
    is_batch: bool = False
    kv_tokens: float = 0  # this and the next two are set when it is admitted
    habit: _Habit = _Habit(0)  # noqa: RUF009
    admitted_s: float = 0

    @property
    def kind(self) -> tuple[str, int]:
        return self.client, self.max_tokens.bit_length()


class DecodeQueue:
    """For one model. Clients take turns by priority and then by how little they hold, each in order of arrival."""

    def __init__(self) -> None:
        self.room: Room | None = None  # None admits all
        self.gateways = 1
        self._waiting: dict[tuple[str, Priority], deque[Need]] = {}
        self._running: dict[tuple[str, Priority], set[Need]] = {}
        self._kv_tokens, self._answers = Counter[str](), Counter[str]()  # that are admitted, by client
        self._habits: dict[tuple[str, int], _Habit] = {}
        self._itl_s: float | None = None
        self._peak, self._forecast_s = Use(), -math.inf
        self._unreported = Use()  # admitted since the other gateways last heard of this one

    def add(self, need: Need) -> bool:
        """False if too many of its client's requests wait already."""
        line = self._waiting.setdefault((need.client, need.priority), deque())
        if self.room and line and not need.is_batch:
            share = LOW_WAITING_SHARE if need.priority is Priority.LOW else 1
            if len(line) * share * self.gateways >= self.room.max_waiting:
                return False
        line.append(need)
        return True

    def admit(self, now_s: float) -> list[Need]:
        """Takes out of the queue all that may go now."""
        admitted: list[Need] = []
        if self._waiting:
            self._forecast(now_s)
        lines, is_full = set(self._waiting), False
        while lines:
            key = min(lines, key=lambda key: (_RANKS[key[1]], self._kv_tokens[key[0]]))
            need = self._waiting[key][0]
            self._size(need)
            # Once the first in turn does not fit, smaller ones must not take the room that it waits for.
            is_full = is_full or not self._fits(need)
            if is_full and not self._is_within_its_share(need):
                lines.remove(key)
                continue
            self._start(need, now_s)
            admitted.append(need)
            if key not in self._waiting:
                lines.remove(key)
        return admitted

    def remove(self, need: Need, record: Record | None = None) -> None:
        """When it has ended, or has given up waiting."""
        key = need.client, need.priority
        if need in self._running.get(key, ()):
            self._running[key].remove(need)
            self._kv_tokens[need.client] -= round(need.kv_tokens)
            self._answers[need.client] -= need.answers
            self._peak.answers -= need.answers
            if not self._running[key]:
                del self._running[key]
            if record and record.status == 200 and record.prompt_tokens:
                self._learn(need, record)
        elif need in self._waiting.get(key, ()):
            self._leave_the_line(need)

    def report(self, now_s: float) -> Use:
        self._forecast(now_s)
        self._unreported = Use()
        waiting = sum(len(line) for line in self._waiting.values() if not line[0].is_batch)
        return Use(self._peak.kv_tokens, self._peak.answers, waiting)

    def _size(self, need: Need) -> None:
        guess = min(need.max_tokens, _LONGEST_FIRST_GUESS) or _FIRST_GUESS
        need.habit = self._habits.get(need.kind) or _Habit(guess)
        need.kv_tokens = self._prompt_kv_tokens(need) + need.answers * self._expected_tokens(need, 0)

    def _prompt_kv_tokens(self, need: Need) -> float:
        share = 1 if need.priority is Priority.LOW else need.habit.uncached_share
        half_empty_blocks = need.answers * (self.room.block_tokens if self.room else 0) / 2
        return need.prompt_tokens * share + half_empty_blocks

    def _expected_tokens(self, need: Need, written: float) -> float:
        """An answer that has outlasted its client's habit may be far from its end."""
        usual = need.habit.answer_tokens
        return min(usual if written < usual else 1.5 * written, need.max_tokens or math.inf)

    def _fits(self, need: Need) -> bool:
        if not (room := self.room):
            return True
        others = self.gateways - 1  # which may each have admitted as much since they last reported
        kv_tokens = self._peak.kv_tokens + room.kv_tokens_elsewhere + others * self._unreported.kv_tokens
        answers = self._peak.answers + room.answers_elsewhere + others * self._unreported.answers
        most_kv_tokens, most_answers = _FILLED * room.kv_tokens, max(int(_FILLED * room.answers), 1)
        # However large a request is, its client may have one running once half of the room is free.
        largest = math.inf if self._answers[need.client] else 0.5
        has_kv = kv_tokens + min(need.kv_tokens, largest * most_kv_tokens) <= most_kv_tokens
        return has_kv and answers + min(need.answers, largest * most_answers) <= most_answers

    def _is_within_its_share(self, need: Need) -> bool:
        """Of the room that the clients of its own priority and above have between them."""
        if not self.room or need.priority is Priority.LOW:
            return False
        rivals = {
            client for client, priority in (*self._running, *self._waiting) if _RANKS[priority] <= _RANKS[need.priority]
        }
        share = _FILLED / len(rivals) / self.gateways
        has_kv = self._kv_tokens[need.client] + need.kv_tokens <= share * self.room.kv_tokens
        return has_kv and self._answers[need.client] + need.answers <= max(share * self.room.answers, 1)

    def _start(self, need: Need, now_s: float) -> None:
        self._leave_the_line(need)
        need.admitted_s = now_s
        self._running.setdefault((need.client, need.priority), set()).add(need)
        self._kv_tokens[need.client] += round(need.kv_tokens)
        self._answers[need.client] += need.answers
        for use in (self._peak, self._unreported):
            use.kv_tokens += need.kv_tokens
            use.answers += need.answers

    def _leave_the_line(self, need: Need) -> None:
        key = need.client, need.priority
        self._waiting[key].remove(need)
        if not self._waiting[key]:
            del self._waiting[key]

    def _forecast(self, now_s: float) -> None:
        """KV peaks just before an answer ends, and the answers do not all end together."""
        if abs(now_s - self._forecast_s) < _FORECAST_EVERY_S and self._running:
            return
        stages = []
        for need in (need for needs in self._running.values() for need in needs):
            written = (now_s - need.admitted_s) / self._itl_s if self._itl_s else 0
            expected = self._expected_tokens(need, written)
            written = min(written, expected)
            stages.append((expected - written, self._prompt_kv_tokens(need) + need.answers * written, need.answers))
        peak, held, answers = 0.0, 0.0, 0
        for remaining, kv_tokens, count in sorted(stages, reverse=True):  # with those that will outlast it
            held, answers = held + kv_tokens, answers + count
            peak = max(peak, held + answers * remaining)
        self._peak, self._forecast_s = Use(peak, answers), now_s

    def _learn(self, need: Need, record: Record) -> None:
        seen = _Habit(record.output_tokens / need.answers, 1 - record.cached_tokens / record.prompt_tokens)
        known = self._habits.pop(need.kind, None) or seen
        self._habits[need.kind] = _Habit(
            *(old + _LEARNING_RATE * (new - old) for old, new in zip(known, seen, strict=True))
        )
        if len(self._habits) > _MAX_HABITS:
            del self._habits[next(iter(self._habits))]
        if seen.answer_tokens > 1:
            itl_s = (
                record.itl_s * need.answers
                if record.itl_s
                else (record.total_s - record.gateway_s) / seen.answer_tokens
            )
            self._itl_s = itl_s if not self._itl_s else self._itl_s + _LEARNING_RATE * (itl_s - self._itl_s)
