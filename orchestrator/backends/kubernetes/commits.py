"""Pins each revision's sources, so that all of its workers load the same files.

Workers that start later then load the same files. The commits are asked for once, before the revision's first
Deployment is made, and are kept on its Deployments. They are no part of the revision's name, so nothing that the hub
does later can make a new revision or restart a pod.
"""

import json
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from orchestrator.backends.kubernetes.revisions import COMMITS, Revision
from orchestrator.shared.source_names import is_alias, is_hub_branch
from orchestrator.sources.hub import HubError
from orchestrator.sources.resolve import pin
from orchestrator.spec.model import Model

_RETRY_S, _FRESH_S = 10, 120
Commits = dict[str, str]  # the spec's sources, each as `ID@COMMIT`
# A cluster whose workers have a filled cache, and no way to the hub, must still be able to start.
PATIENCE_S = 30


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
        if not (aliases := list(dict.fromkeys(filter(is_alias, sources)))):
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
            question.versions, question.failure = {alias: pin(alias, settings) for alias in aliases}, None
        except OSError as error:
            question.failure = str(error)
        finally:
            question.ended_s = self._clock()


class CommitFinder:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failures: dict[str, tuple[float, str]] = {}  # by revision: since when, and the latest cause
        self._aliases = Aliases(clock)

    def commits_of(self, label: str, revision: Revision, model: Model) -> Commits | None:
        """None while a new revision is to wait for the hub."""
        if (recorded := commits_in(revision)) is not None:
            return recorded
        # These settings are the workers', so that the controller asks the hub that they will ask.
        environment = model.engine.env | next(iter(model.pools.by_role().values())).env
        if (commits := self._aliases.versions(label, model.sources(), environment)) is None:
            return None
        failure = None
        for source in dict.fromkeys(source for source in model.sources() if source not in commits):
            try:
                if (pinned := pin(source, environment)) != source:
                    commits[source] = pinned
            except HubError as error:
                failure = f"the hub did not tell the controller its commit: {error}"
        if failure is None:
            self._failures.pop(label, None)
            return commits
        since_s, _ = self._failures.get(label, (self._clock(), ""))
        self._failures[label] = since_s, failure
        return commits if self._clock() - since_s >= PATIENCE_S else None

    def problem(self, label: str, revision: Revision, model: Model) -> str | None:
        recorded, failure = commits_in(revision), self._failures.get(label)
        loose = ", ".join(source for source in _moving_sources(model) if source not in (recorded or {}))
        if recorded is None and (cause := self._aliases.failure(label)):
            return f"the new revision waits for its registry: {cause}"
        if recorded is None:
            return failure and f"the new revision waits up to {PATIENCE_S} s for {loose}: {failure[1]}"
        if not loose:
            return None
        cause = f" ({failure[1]})" if failure else ""
        return f"{loose} is not pinned, so a new worker may load other files{cause}; write it as ID@COMMIT"


def commits_in(revision: Revision) -> Commits | None:
    """None for a revision that has yet to be made."""
    notes = [group.annotation(COMMITS) for group in revision.values() if group.deployment]
    return next((json.loads(note) for note in notes if note), {}) if notes else None


def _moving_sources(model: Model) -> list[str]:
    return list(dict.fromkeys(filter(is_hub_branch, model.sources())))
