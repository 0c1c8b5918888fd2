"""Talks to the API server, and keeps local copies of objects current, so that looking costs it nothing.

Objects are plain dictionaries, since the client's typed models take a hundred times as long.

The client's own informer cannot say that it has fallen behind, and retries a failed watch without a pause.
"""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import msgspec
import urllib3
from kubernetes import client

from orchestrator.errors import TrimtabError
from orchestrator.spec.kubernetes import Native

_COLLECTIONS = {
    "Pod": "/api/v1/namespaces/{}/pods",
    "Node": "/api/v1/nodes",
    "Service": "/api/v1/namespaces/{}/services",
    "ConfigMap": "/api/v1/namespaces/{}/configmaps",
    "Secret": "/api/v1/namespaces/{}/secrets",
    "ReplicaSet": "/apis/apps/v1/namespaces/{}/replicasets",
    "Event": "/api/v1/namespaces/{}/events",
    "Deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "PodDisruptionBudget": "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
    "Lease": "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
}
_TIMEOUT_S = 4
_WATCH_S = 20  # a connection that has died without a word is noticed this late at most
_PAGE = 200
_MAX_THROTTLED_S = 300
_ADDRESS_IN_MEMORY = re.compile(r" at 0x\w+")  # it would make each repeat of an error look new
_MANAGER = {"fieldManager": "trimtab"}
FORBIDDEN, NOT_FOUND, CONFLICT, GONE, INVALID, TOO_MANY = 403, 404, 409, 410, 422, 429
_MIN_PAUSE_S, _MAX_PAUSE_S = 1, 8
Slim = Callable[[Native], Native]  # what to keep of an object; it must keep `name` and `version`


class ApiError(TrimtabError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if the server did not answer


class Api:
    def __init__(self, connection: client.ApiClient, namespace: str) -> None:
        self._connection, self._namespace = connection, namespace
        self._throttled_until_s: dict[tuple[str, str], float] = {}  # by method and kind

    def get(self, kind: str, name: str) -> Native | None:
        try:
            return self._json("GET", kind, name)
        except ApiError as error:
            if error.status == NOT_FOUND:
                return None
            raise

    def pages(self, kind: str, selectors: Native) -> Iterator[Native]:
        following = ""
        while True:
            yield (page := self._json("GET", kind, None, selectors | {"limit": _PAGE, "continue": following}))
            if not (following := page["metadata"].get("continue")):
                return

    def watch(self, kind: str, selectors: Native, version: str) -> Iterator[Native]:
        query = {"resourceVersion": version, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_S}
        response = self._call("GET", kind, None, selectors | query, timeout_s=_WATCH_S + _TIMEOUT_S)
        try:
            with closing(response):
                for event in map(msgspec.json.decode, response):
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise self._refusal("GET", kind, status, status.get("details", {}).get("retryAfterSeconds"))
                    yield event
        except (urllib3.exceptions.HTTPError, msgspec.DecodeError) as error:
            raise ApiError(f"the watch broke: {error}") from None

    def create(self, body: Native) -> Native:
        return self._json("POST", body["kind"], None, _MANAGER, body)

    def apply(self, body: Native, *, dry_run: bool = False) -> Native:
        query = _MANAGER | {"force": "true", **({"dryRun": "All"} if dry_run else {})}
        return self._json("PATCH", body["kind"], body["metadata"]["name"], query, body, "application/apply-patch+yaml")

    def patch(self, kind: str, name: str, changes: Native) -> Native:
        return self._json("PATCH", kind, name, _MANAGER, changes, "application/merge-patch+json")

    def replace(self, kind: str, name: str, path: str, value: Native) -> Native:
        steps = [{"op": "replace", "path": path, "value": value}]
        return self._json("PATCH", kind, name, _MANAGER, steps, "application/json-patch+json")

    def delete(self, kind: str, name: str, uid: str) -> Native:
        return self._json("DELETE", kind, name, None, {"preconditions": {"uid": uid}})

    def _json(self, *arguments: Any, **options: Any) -> Native:
        try:
            return msgspec.json.decode(self._call(*arguments, **options).data, type=Native)
        except (urllib3.exceptions.HTTPError, msgspec.DecodeError) as error:
            raise ApiError(f"the API server's answer was cut: {error}") from None

    def _call(
        self,
        method: str,
        kind: str,
        name: str | None,
        query: Native | None = None,
        body: object = None,
        content_type: str = "application/json",
        timeout_s: int = _TIMEOUT_S,
    ) -> Any:
        if time.monotonic() < self._throttled_until_s.get((method, kind), 0):
            raise ApiError("the API server has asked for a pause", TOO_MANY)
        request = self._connection.param_serialize(
            method,
            _COLLECTIONS[kind].format(self._namespace) + (f"/{name}" if name else ""),
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._connection.call_api(*request, _request_timeout=(_TIMEOUT_S, timeout_s)).response
            if response.status < 300:
                return response
            status = {"code": response.status, "message": f"{response.status} {response.reason}"}
            if (answer := response.data) and response.headers.get("Content-Type") == "application/json":
                status |= msgspec.json.decode(answer, type=Native)
        except (client.ApiException, urllib3.exceptions.HTTPError, msgspec.DecodeError) as error:
            raise ApiError(f"cannot reach the API server: {_ADDRESS_IN_MEMORY.sub('', str(error))}") from None
        raise self._refusal(method, kind, status, response.headers.get("Retry-After"))

    def _refusal(self, method: str, kind: str, status: Native, retry_after_s: object) -> ApiError:
        if str(retry_after_s).isdecimal():
            self._throttled_until_s[method, kind] = time.monotonic() + min(int(str(retry_after_s)), _MAX_THROTTLED_S)
        return ApiError(status["message"], status["code"])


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
