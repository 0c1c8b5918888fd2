"""One commit of each hub repository, one version of each alias and one moment of each S3 folder, for each revision.

Workers that start later then load the same files. The commits are asked for once, before the revision's first
Deployment is made, and are kept on its Deployments. They are no part of the revision's name, so nothing that the hub
does later can make a new revision or restart a pod.
"""

import json
import time
from collections.abc import Callable

from orchestrator.backends.kubernetes.aliases import Aliases
from orchestrator.backends.kubernetes.revisions import COMMITS, Revision
from orchestrator.spec.model import Model
from orchestrator.worker import s3
from orchestrator.worker.download import HubError, can_move, pin

Commits = dict[str, str]  # the spec's sources, each as `ID@COMMIT`

_TIMEOUT_S, _CLOCK_SKEW_S = 3, 1
# A cluster whose workers have a filled cache, and no way to the hub, must still be able to start.
PATIENCE_S = 30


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
        # A store's clock may be a little ahead of ours, and what was uploaded just before must count.
        now_s = time.time() + _CLOCK_SKEW_S
        commits |= {source: s3.pin(source, now_s) for source in model.sources() if source.startswith(s3.SCHEME)}
        if environment.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            return commits  # their cache may lack the hub's newest commit
        failure = None
        for source in _moving_sources(model):
            try:
                commits[source] = pin(source, _TIMEOUT_S, environment.get("HF_ENDPOINT"), environment.get("HF_TOKEN"))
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
    return list(dict.fromkeys(filter(can_move, model.sources())))
