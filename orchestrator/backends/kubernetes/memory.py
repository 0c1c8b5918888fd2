"""What controllers hand on to each other besides the release's state, in a ConfigMap each."""

import base64
import zlib
from collections.abc import Callable
from typing import Any

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.spec.kubernetes import Native

_KEY = "json.zlib"


class Memory:
    def __init__(self, api: Api, release: names.Release, blank: Callable[[str], Native]) -> None:
        self._api, self._release, self._blank = api, release, blank
        self._versions: dict[str, str] = {}
        self._texts: dict[str, int] = {}  # their hashes, as stored

    def locate(self, name: str) -> str:
        return f"the ConfigMap {self._release.own(_suffix(name))}"

    def recall(self, name: str) -> str | None:
        self._versions.pop(name, None)
        self._texts.pop(name, None)
        if not (found := self._api.get("ConfigMap", self._release.own(_suffix(name)))):
            return None
        if not self._release.has_made(found["metadata"]):
            raise ApiError(f"the ConfigMap {found['metadata']['name']} is someone else's, and is left alone")
        self._versions[name] = found["metadata"]["resourceVersion"]
        try:
            return zlib.decompress(base64.b64decode(found.get("binaryData", {}).get(_KEY, ""))).decode()
        except (zlib.error, UnicodeDecodeError):
            return "damaged"  # which its reader reports, as it does any other text that it cannot use

    def remember(self, name: str, text: str) -> None:
        """Fails once if anyone else has written since, so that a stalled leader cannot undo its successor."""
        if self._texts.get(name) == hash(text):
            return
        body: dict[str, Any] = self._blank(_suffix(name)) | {
            "binaryData": {_KEY: base64.b64encode(zlib.compress(text.encode())).decode()}
        }
        body["metadata"]["annotations"] = {"trimtab.dev/holds": name}
        try:
            if version := self._versions.get(name):
                body["metadata"]["resourceVersion"] = version
            written = (
                self._api.patch("ConfigMap", body["metadata"]["name"], body) if version else self._api.create(body)
            )
        except ApiError:
            self.recall(name)
            raise
        self._versions[name], self._texts[name] = written["metadata"]["resourceVersion"], hash(text)


def _suffix(name: str) -> str:
    return f"memory-{names.digest(name, 12)}"
