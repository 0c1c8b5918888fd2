"""The release's state ConfigMap: what the next controller needs, and what operators wait on."""

from collections.abc import Callable, Mapping

from orchestrator.backends.kubernetes.api import CONFLICT, Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.spec.kubernetes import Native


class State:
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
