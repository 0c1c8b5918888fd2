"""Stores what the autoscaler has learned and decided, so that the next controller goes on from there."""

import math
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Literal, TypeVar

import msgspec

from orchestrator.backends.base import StateStore
from orchestrator.errors import TrimtabError
from orchestrator.scaling.policy import Policy
from orchestrator.scaling.state import ModelState
from orchestrator.scaling.timeline import Change, History

_EVERY_S = 60
_EVENTS_KEPT = 200
_EVENTS = "events"
Stored = TypeVar("Stored")


class _Events(msgspec.Struct):
    changes: list[tuple[float, str]]
    alerts: list[tuple[float, str]]
    format: Literal[1] = 1


class Checkpoints:
    def __init__(self, store: StateStore, policy: Policy, history: History) -> None:
        self.problem: str | None = None
        self._store, self._policy, self._history = store, policy, history
        self._due_s: dict[str, float] = {}  # of all that has been restored, by its name in the store

    def forget(self) -> None:
        """Another controller leads, and what it stores will be newer than what this one knows."""
        self._due_s.clear()

    async def restore(self, models: Collection[str], now_s: float) -> None:
        self._due_s = {name: due_s for name, due_s in self._due_s.items() if name in (_EVENTS, *map(_name_of, models))}
        try:
            for model in models:
                if state := await self._load(_name_of(model), ModelState, now_s):
                    self._policy.state = {**self._policy.state, model: state}
            if events := await self._load(_EVENTS, _Events, now_s):
                self._history.changes.clear()
                self._history.changes.extend(Change(time_s, {}, text) for time_s, text in events.changes)
                self._history.alerts.clear()
                self._history.alerts.extend(events.alerts)
        except TrimtabError as error:
            self.problem = f"What the last controller had learned cannot be read: {error}"

    def hurry(self, models: Collection[str]) -> None:
        """After news, of which a restart should lose nothing."""
        self._due_s |= {name: -math.inf for name in (_EVENTS, *map(_name_of, models)) if name in self._due_s}

    async def save(self, now_s: float, limit: int | None = None) -> None:
        """`limit` spreads the writes of many models over the ticks."""
        try:
            for name, value in islice(
                (item for item in self._items() if self._due_s.get(item[0], math.inf) <= now_s), limit
            ):
                self._due_s[name] = now_s + _EVERY_S
                await self._store.write(name, msgspec.json.encode(value).decode())
                self.problem = None
        except TrimtabError as error:
            self.problem = f"What the autoscaler has learned cannot be stored: {error}"

    def _items(self) -> Iterator[tuple[str, object]]:
        changes = [(change.time_s, change.reason) for change in islice(reversed(self._history.changes), _EVENTS_KEPT)]
        yield _EVENTS, _Events(changes[::-1], [*islice(reversed(self._history.alerts), _EVENTS_KEPT)][::-1])
        yield from ((_name_of(model), state) for model, state in self._policy.state.items())

    async def _load(self, name: str, kind: type[Stored], now_s: float) -> Stored | None:
        if name in self._due_s:
            return None
        text = await self._store.read(name)
        self._due_s[name] = now_s + _EVERY_S
        try:
            return msgspec.json.decode(text, type=kind) if text is not None else None
        except (msgspec.DecodeError, RecursionError) as error:
            place = self._store.locate(name)
            raise TrimtabError(f"{place} is damaged or from a later release, and is learned anew ({error})") from None


def _name_of(model: str) -> str:
    return f"autoscaler of {model}"
