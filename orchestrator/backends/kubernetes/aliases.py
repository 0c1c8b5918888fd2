"""Asks a registry what its aliases mean, beside the control loop: an answer takes seconds, and a failure more."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from orchestrator.worker import registry

_RETRY_S, _FRESH_S = 10, 120


@dataclass
class _Question:
    versions: dict[str, str] | None = None
    failure: str | None = None
    ended_s: float | None = None


class Aliases:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._questions: dict[str, _Question] = {}  # by revision

    def versions(self, label: str, sources: Iterable[str], settings: Mapping[str, str]) -> dict[str, str] | None:
        """None until all are known. No revision starts without them, or its workers could load different files."""
        if not (aliases := list(dict.fromkeys(filter(registry.is_alias, sources)))):
            return {}
        question = self._questions.get(label)
        # The same revision may be made again much later, by a rollback.
        lasts_s = _FRESH_S if question and question.versions else _RETRY_S
        if not question or (question.ended_s is not None and self._clock() - question.ended_s > lasts_s):
            question = self._questions[label] = _Question(failure=question.failure if question else None)
            threading.Thread(target=self._ask, args=(question, aliases, settings), daemon=True).start()
        return question.versions and dict(question.versions)

    def failure(self, label: str) -> str | None:
        return self._questions[label].failure if label in self._questions else None

    def _ask(self, question: _Question, aliases: list[str], settings: Mapping[str, str]) -> None:
        try:
            question.versions, question.failure = {alias: registry.pin(alias, settings) for alias in aliases}, None
        except OSError as error:
            question.failure = str(error)
        finally:
            question.ended_s = self._clock()
