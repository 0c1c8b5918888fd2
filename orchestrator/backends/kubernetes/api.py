"""The API server, in plain dictionaries: the client's typed models take a hundred times as long to build."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec
import urllib3
from kubernetes import client

from orchestrator.errors import TrimtabError
from orchestrator.spec.kubernetes import Native

_COLLECTIONS = {
    "Pod": "/api/v1/namespaces/{}/pods",
    "Service": "/api/v1/namespaces/{}/services",
    "ConfigMap": "/api/v1/namespaces/{}/configmaps",
    "Event": "/api/v1/namespaces/{}/events",
    "Deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "PodDisruptionBudget": "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
    "Lease": "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
}
_TIMEOUT_S = 4
_WATCH_S = 60
_PAGE = 200


class ApiError(TrimtabError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if the server did not answer


class Api:
    def __init__(self, connection: client.ApiClient, namespace: str) -> None:
        self._connection, self._namespace = connection, namespace

    def get(self, kind: str, name: str) -> Native | None:
        try:
            return self._json("GET", kind, name)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, kind: str, selector: str) -> Iterator[Native]:
        following = ""
        while True:
            yield (
                page := self._json(
                    "GET", kind, None, {"labelSelector": selector, "limit": _PAGE, "continue": following}
                )
            )
            if not (following := page["metadata"].get("continue")):
                return

    def watch(self, kind: str, selector: str, version: str) -> Iterator[Native]:
        query = {"labelSelector": selector, "resourceVersion": version, "watch": "true", "allowWatchBookmarks": "true"}
        response = self._call("GET", kind, None, query | {"timeoutSeconds": _WATCH_S}, timeout_s=_WATCH_S + _TIMEOUT_S)
        try:
            with closing(response):
                yield from (msgspec.json.decode(line) for line in response)
        except (urllib3.exceptions.HTTPError, msgspec.DecodeError) as error:
            raise ApiError(f"the watch on {kind} broke: {error}") from None

    def create(self, body: Native) -> Native:
        return self._json("POST", body["kind"], None, body=body)

    def apply(self, body: Native, *, dry_run: bool = False) -> Native:
        query = {"fieldManager": "trimtab", "force": "true", **({"dryRun": "All"} if dry_run else {})}
        return self._json("PATCH", body["kind"], body["metadata"]["name"], query, body, "application/apply-patch+yaml")

    def patch(self, kind: str, name: str, changes: Native) -> Native:
        return self._json("PATCH", kind, name, {"fieldManager": "trimtab"}, changes, "application/merge-patch+json")

    def delete(self, kind: str, name: str) -> None:
        self._json("DELETE", kind, name)

    def _json(self, *arguments: Any, **options: Any) -> Native:
        try:
            return msgspec.json.decode(self._call(*arguments, **options).data, type=Native)
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(f"the API server's answer was cut: {error}") from None

    def _call(
        self,
        method: str,
        kind: str,
        name: str | None,
        query: Native | None = None,
        body: Native | None = None,
        content_type: str = "application/json",
        timeout_s: int = _TIMEOUT_S,
    ) -> Any:
        try:
            return self._connection.call_api(
                _COLLECTIONS[kind].format(self._namespace) + (f"/{name}" if name else ""),
                method,
                query_params=list((query or {}).items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=(_TIMEOUT_S, timeout_s),
            )
        except client.ApiException as error:
            is_status = error.body and error.headers.get("Content-Type") == "application/json"
            raise ApiError(
                msgspec.json.decode(error.body)["message"] if is_status else error.reason, error.status
            ) from None
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(f"cannot reach the API server: {error}") from None
