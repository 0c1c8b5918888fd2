"""Gives the heaviest clients of each priority a lane of their own in the router's queue."""

from collections.abc import Collection, Mapping
from heapq import nlargest
from statistics import fmean

from orchestrator.spec.choices import Priority
from orchestrator.spec.gateway import Gateway
from router.queue import OWN_LANES, class_of

_TAKES_OVER = 2  # times a holder's tokens; with less, lanes would change hands by chance


class Lanes:
    def __init__(self) -> None:
        self._holders: dict[Priority, dict[str, int]] = {priority: {} for priority in Priority}

    def classes(self, clients: Collection[str], gateway: Gateway, tokens: Mapping[str, int]) -> dict[str, str]:
        classes: dict[str, str] = {}
        for priority, old in self._holders.items():
            members = [client for client in clients if gateway.priority(client) is priority]
            weights = {c: (tokens.get(c, 0) * (_TAKES_OVER if c in old else 1), c in old) for c in members}
            mean = fmean([tokens[client] for client in members if tokens.get(client)] or [0])
            # The light ones are better off in the shared lane. One that has been silent may turn out to be either.
            suspects = [client for client in members if not 0 < weights[client][0] < mean]
            heaviest = nlargest(OWN_LANES, suspects, key=weights.__getitem__)
            free = iter(set(range(1, 1 + OWN_LANES)) - {old.get(client) for client in heaviest})
            lanes = self._holders[priority] = {client: old.get(client) or next(free) for client in heaviest}
            classes |= {client: class_of(priority, lanes.get(client, 0)) for client in members}
        return classes
