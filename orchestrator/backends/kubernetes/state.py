"""Keeps what the next controller needs in ConfigMaps, where a leader that has stalled cannot undo its successor's work.

The release's state ConfigMap has what operators wait on, and the pins and rollouts, which every controller follows.
Each other document has a ConfigMap of its own, since one holds only a megabyte.
"""

import asyncio
import base64
import zlib
from collections.abc import Callable, Mapping

from orchestrator.backends.base import OVERRIDES
from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import CONFLICT, Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.spec.kubernetes import Native

_KEY = "json.zlib"


class StateConfigMap:
    def __init__(self, api: Api, cache: Cache, blank: Callable[[], Native], may_write: Callable[[], bool]) -> None:
        self._api, self._cache, self._blank, self._may_write = api, cache, blank, may_write
        self._seen: Native | None = None

    @property
    def data(self) -> Mapping[str, str]:
        """As of the last `refresh` or `write`."""
        return self._seen["data"] if self._seen and self._seen["is_ours"] else {}

    def refresh(self) -> None:
        self._seen = next(iter(self._cache.state.snapshot().values()), None)

    def write(self, **changes: str) -> None:
        """Fails if anyone has written since the last `refresh`, so that a stalled leader cannot undo its successor."""
        blank, seen = self._blank(), self._seen
        metadata = blank["metadata"]
        if seen and not seen["is_ours"]:
            raise ApiError(f"the ConfigMap {seen['name']} is someone else's, and is left alone")
        is_marked = (
            seen
            and seen["owners"] == metadata["ownerReferences"]
            and metadata["labels"].items() <= seen["labels"].items()
        )
        if is_marked and changes.items() <= self.data.items():
            return
        if not self._may_write():
            raise ApiError("this controller no longer leads; try again", CONFLICT)
        if seen:
            guarded = metadata | {"resourceVersion": str(seen["version"])}
            written = self._api.patch("ConfigMap", seen["name"], {"metadata": guarded, "data": changes})
        else:
            written = self._api.create(blank | {"data": changes})
        self._seen = self._cache.state.remember(written)


class ConfigMapStateStore:
    def __init__(
        self,
        api: Api,
        release: names.Release,
        state: StateConfigMap,
        blank: Callable[[str], Native],
        may_write: Callable[[], bool],
    ) -> None:
        self._api, self._release, self._state, self._blank, self._may_write = api, release, state, blank, may_write
        self._versions: dict[str, str] = {}
        self._texts: dict[str, int] = {}  # their hashes, as stored

    async def read(self, name: str) -> str | None:
        return self._state.data.get("controller") if name == OVERRIDES else await asyncio.to_thread(self._read, name)

    async def write(self, name: str, text: str) -> None:
        if name == OVERRIDES:
            await asyncio.to_thread(self._state.write, controller=text)
        elif self._may_write():
            await asyncio.to_thread(self._write, name, text)

    def locate(self, name: str) -> str:
        if name == OVERRIDES:
            return f"`controller` from the ConfigMap {self._release.own('state')}"
        return f"the ConfigMap {self._release.own(_suffix(name))}"

    def _read(self, name: str) -> str | None:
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

    def _write(self, name: str, text: str) -> None:
        """Fails once if anyone else has written since, so that a stalled leader cannot undo its successor."""
        if self._texts.get(name) == hash(text):
            return
        body: Native = self._blank(_suffix(name)) | {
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
            self._read(name)
            raise
        self._versions[name], self._texts[name] = written["metadata"]["resourceVersion"], hash(text)


def _suffix(name: str) -> str:
    return f"memory-{names.digest(name, 12)}"
