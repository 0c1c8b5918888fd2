"""Finds the frontends that have not found their model, although its workers are ready. No I/O.

Dynamo's discovery can hang as a frontend starts. The startup probe would end that only after `startupTimeout`, since it
must also outlast the loading of the weights.
"""

from collections import Counter

from orchestrator.backends.kubernetes.names import BATCH, FRONTEND
from orchestrator.backends.kubernetes.revisions import Group, Revision, Running
from orchestrator.pools import Role
from orchestrator.spec.kubernetes import Native

_PATIENCE_S = 45  # finding the workers and their tokenizer takes a few seconds


class StuckFrontends:
    def __init__(self) -> None:
        self._since_s: dict[str, float] = {}  # by uid, from when a pod could have found its model
        self._replaced = Counter[tuple[str, str]]()  # rounds, by model and revision

    def to_replace(self, running: Running, now_s: float) -> list[Native]:
        since_s: dict[str, float] = {}
        stuck = []
        for model, revisions in running.items():
            for label, revision in revisions.items():
                searching = _searching_in_vain(revision)
                since_s |= {pod["uid"]: self._since_s.get(pod["uid"], now_s) for pod in searching}
                # Each round gets twice the time, so that a slow download of the tokenizer ends at last.
                patience_s = _PATIENCE_S * 2 ** self._replaced[model, label]
                if overdue := [pod for pod in searching if now_s - since_s[pod["uid"]] > patience_s]:
                    self._replaced[model, label] += 1
                    stuck += overdue
        self._since_s = since_s
        return stuck


def _searching_in_vain(revision: Revision) -> list[Native]:
    pools = [group for component, group in revision.items() if component in list(Role) and group.deployment]
    if not (pools and all(pool.ready() for pool in pools)):
        return []
    frontends = (pod for component in (FRONTEND, BATCH) for pod in revision.get(component, Group()).staying())
    return [pod for pod in frontends if pod["is_starting"] and not pod["failure"]]
