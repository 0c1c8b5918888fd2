"""A local copy of some objects, kept current by a watch, so that looking costs the API server nothing.

The client's own informer cannot say that it has fallen behind, and retries a failed watch without a pause.
"""

import logging
import math
import threading
import time
from collections.abc import Callable

from orchestrator.backends.kubernetes.api import GONE, Api, ApiError
from orchestrator.spec.kubernetes import Native

_MIN_PAUSE_S, _MAX_PAUSE_S = 1, 8
Slim = Callable[[Native], Native]  # what to keep of an object; it must keep `name` and `version`


class Informer:
    def __init__(self, api: Api, kind: str, selectors: Native, slim: Slim) -> None:
        self.problem: str | None = f"{kind} objects are not listed yet"
        self.failed_s = -math.inf
        self._api, self._kind, self._selectors, self._slim = api, kind, selectors, slim
        self._objects: dict[str, Native] = {}
        self._version = 0  # up to which every change has been seen
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def snapshot(self) -> dict[str, Native]:
        if self.problem:
            raise ApiError(self.problem)
        with self._lock:
            return dict(self._objects)

    def remember(self, full: Native) -> Native:
        """Take our own write in at once, or the next look could undo it."""
        seen = self._slim(full)
        with self._lock:
            if seen["version"] > self._version:  # or the watch has passed it, and perhaps its deletion
                self._take(seen, is_deleted=False)
        return seen

    def _take(self, seen: Native, *, is_deleted: bool) -> None:
        if (known := self._objects.get(seen["name"])) and known["version"] > seen["version"]:
            return
        if is_deleted:
            self._objects.pop(seen["name"], None)
        else:
            self._objects[seen["name"]] = seen

    def _follow(self) -> None:
        pause_s = _MIN_PAUSE_S
        while not self._closed.is_set():
            try:
                self._list()
                while not self._closed.is_set():
                    self._watch()
                    pause_s = _MIN_PAUSE_S
            except Exception as error:  # whatever it is, the copy must not be trusted, nor this thread end
                self.problem = f"cannot follow {self._kind} objects: {error}"
                if not isinstance(error, ApiError):
                    logging.exception(self.problem)
                if getattr(error, "status", None) != GONE:  # which is routine, and no outage
                    self.failed_s = time.monotonic()
                self._closed.wait(pause_s)
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    def _list(self) -> None:
        objects: dict[str, Native] = {}
        version = 0
        for page in self._api.pages(self._kind, self._selectors):
            objects |= {seen["name"]: seen for seen in map(self._slim, page["items"])}
            version = int(page["metadata"]["resourceVersion"])
        with self._lock:
            self._objects, self._version, self.problem = objects, version, None

    def _watch(self) -> None:
        began_s = time.monotonic()
        for event in self._api.watch(self._kind, self._selectors, str(self._version)):
            with self._lock:
                self._version = int(event["object"]["metadata"]["resourceVersion"])
                if event["type"] != "BOOKMARK":
                    self._take(self._slim(event["object"]), is_deleted=event["type"] == "DELETED")
        self._closed.wait(began_s + _MIN_PAUSE_S - time.monotonic())  # a proxy may end every watch at once
