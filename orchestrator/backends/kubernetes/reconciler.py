"""Applies the difference between desired and observed objects, and tells of it in Events.

An object that fails holds up no other. All Events are about the spec's ConfigMap, so one `kubectl events` shows them.

The API server fills in defaults and respells values, and webhooks change more. So an object is compared with the
server's own answer to our last apply, and the server alone decides which of the fields that have changed are ours.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from orchestrator.backends.kubernetes.api import CONFLICT, INVALID, NOT_FOUND, Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.backends.kubernetes.names import Release, bare_object, with_metadata
from orchestrator.spec.kubernetes import Native

_MAX_CHARACTERS = 1000
Key = tuple[str, str]  # kind and name
_MAX_PAUSE_S = 8
_OF_NO_OBJECT = "1"  # as a precondition, this version lets an apply create an object, but not change one


class Events:
    def __init__(self, api: Api, cache: Cache, release: Release) -> None:
        self._api, self._cache, self._release = api, cache, release

    def record(self, reason: str, message: str, *, is_warning: bool) -> None:
        release, now = self._release, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {"apiVersion": "v1", "kind": "ConfigMap", "name": release.own("spec"), "namespace": release.namespace}
        with suppress(ApiError):  # the log has it too
            event = {
                "involvedObject": about | {"uid": self._cache.spec.snapshot().get(about["name"], {}).get("uid")},
                "type": "Warning" if is_warning else "Normal",
                "reason": reason,
                "message": message[:_MAX_CHARACTERS],
                "source": {"component": "trimtab"},
                "firstTimestamp": now,
                "lastTimestamp": now,
            }
            name = release.own(f"{time.time_ns():x}")
            self._api.create(bare_object(release, "v1", "Event", name, release.labels()) | event)


@dataclass(frozen=True)
class _Applied:
    body: Native
    answer: Native


@dataclass(frozen=True)
class _Failure:
    message: str
    pause_s: float
    retry_s: float


class Reconciler:
    def __init__(self, api: Api, cache: Cache, events: Events, may_write: Callable[[], bool]) -> None:
        self._api, self._cache, self._events, self._may_write = api, cache, events, may_write
        self._applied: dict[Key, _Applied] = {}
        self._failures: dict[Key, _Failure] = {}

    @property
    def problems(self) -> dict[str, str]:
        return {" ".join(key): failure.message for key, failure in self._failures.items()}

    def forget(self) -> None:
        """For a controller that does not lead: what has changed meanwhile is the leader's work, and no drift."""
        self._applied, self._failures = {}, {}

    def deployments(self) -> list[Native]:
        """Ours, as we last left them, so that nobody's edit can become the base of a decision."""
        observed = self._cache.reconciled["Deployment"].snapshot()
        found = {name: seen for name, seen in observed.items() if seen["is_ours"]}
        for (kind, name), applied in self._applied.items():
            if kind == "Deployment" and (name in found or applied.answer["spec"]["replicas"]):
                found[name] = applied.answer | {"conditions": found.get(name, applied.answer)["conditions"]}
        return list(found.values())

    async def reconcile(self, bodies: Sequence[Native]) -> None:
        """What is ours and not among `bodies` is deleted."""
        if not (owners := self._cache.owners()):  # the release is being uninstalled
            return
        desired = {
            (body["kind"], body["metadata"]["name"]): with_metadata(body, ownerReferences=owners) for body in bodies
        }
        observed = {
            (kind, name): seen
            for kind, informer in self._cache.reconciled.items()
            for name, seen in informer.snapshot().items()
        }
        self._applied = {key: applied for key, applied in self._applied.items() if key in desired}
        work: dict[Key, Callable[[], object]] = {
            key: partial(self._apply, key, body, observed.get(key))
            for key, body in desired.items()
            if not self._is_current(key, body, observed.get(key))
        }
        for key, seen in observed.items():
            if seen["is_ours"] and key not in desired and seen["deadline_s"] == float("inf"):
                work[key] = partial(self._api.delete, *key, seen["uid"])
        self._failures = {key: failure for key, failure in self._failures.items() if key in work}
        due = [key for key in work if key not in self._failures or self._failures[key].retry_s <= time.monotonic()]
        await asyncio.gather(*(asyncio.to_thread(self._attempt, key, work[key]) for key in due))

    def _is_current(self, key: Key, body: Native, seen: Native | None) -> bool:
        applied = self._applied.get(key)
        if not (applied and seen and seen["is_ours"] and applied.body == body):
            return False
        return _content(seen, body) == _content(applied.answer, body)

    def _attempt(self, key: Key, write: Callable[[], object]) -> None:
        try:
            if self._may_write():
                write()
            self._failures.pop(key, None)
        except ApiError as error:
            is_first = key not in self._failures
            pause_s = 1 if is_first else min(2 * self._failures[key].pause_s, _MAX_PAUSE_S)
            if error.status not in (NOT_FOUND, CONFLICT):  # for which the cache was behind; the next pass knows better
                message = f"The {key[0]} {key[1]} cannot be written: {error}"
                self._failures[key] = _Failure(message, pause_s, time.monotonic() + pause_s)

    def _apply(self, key: Key, body: Native, seen: Native | None) -> None:
        if seen and not seen["is_ours"]:
            raise ApiError("someone else's has this name, and is left alone. Remove it, or rename the model")
        guarded = with_metadata(body, uid=seen["uid"]) if seen else with_metadata(body, resourceVersion=_OF_NO_OBJECT)
        try:
            answer = self._api.apply(guarded)
        except ApiError as error:
            if not seen or error.status != INVALID:
                raise
            # An edit of a list's key, such as a port's number, leaves an entry that clashes with ours.
            self._api.patch(*key, {"metadata": {"uid": seen["uid"]}, "spec": body["spec"]})
            answer = self._api.apply(guarded)
        before, now = self._applied.get(key), self._cache.reconciled[key[0]].remember(answer)
        self._applied[key] = _Applied(body, now)
        if before and (drift := _drift(before, seen, now)):
            logging.warning(message := f"Someone {drift} the {key[0]} {key[1]}, which is undone")
            self._events.record("DriftUndone", message, is_warning=True)


def _content(seen: Native, body: Native) -> Native:
    ours = {
        part: {key: seen[part].get(key) for key in body["metadata"].get(part, ())} for part in ("labels", "annotations")
    }
    return ours | {"owners": seen["owners"], "spec": seen["spec"]}


def _drift(before: _Applied, seen: Native | None, now: Native) -> str | None:
    if not seen:
        return "deleted"
    left, found, restored = (_content(state, before.body) for state in (before.answer, seen, now))
    undone = list(_restored(left, found, restored))
    return f"changed {', '.join(undone)} of" if undone else None


def _restored(before: Any, seen: Any, now: Any, path: str = "") -> Iterator[str]:
    if all(isinstance(state, dict) for state in (before, seen, now)):
        for key in {**before, **seen}:
            yield from _restored(before.get(key), seen.get(key), now.get(key), f"{path}.{key}".lstrip("."))
    elif before != seen != now:
        yield path
