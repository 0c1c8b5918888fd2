"""What the controller may ask of a worker's cache. LMCache's own API can do much more, and is the worker's alone."""

import json
from collections.abc import Callable
from itertools import islice

from .cache_api import ask_cache
from .disk_slot import DiskSlot
from .pages import serve_pages

_MAX_KEYS = 10_000  # LMCache's limit for one call


class CacheEndpoint:
    def __init__(self, admin_port: int, slot: DiskSlot | None) -> None:
        self._admin_port, self._slot = admin_port, slot

    def metrics(self) -> bytes:
        return ask_cache(self._admin_port, "GET", "/metrics")

    def purge(self) -> bytes:
        """Answers with the number of files deleted."""
        ask_cache(self._admin_port, "POST", "/cache/clear")
        return b"%d" % (self._slot.expire() if self._slot else 0)

    def leave_to_disk(self, newer_s: float) -> bytes:
        """Drops from RAM what the disk has stored this recently, so that its next use must read it back."""
        # Private, and slow to import. It gives None for a file that is no finished chunk.
        from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import _filename_to_object_key

        stored = filter(None, map(_filename_to_object_key, self._slot.newer_than(newer_s) if self._slot else ()))
        fields = ("model_name", "kv_rank", "object_group_id", "cache_salt")
        keys = [
            {"chunk_hash_hex": key.chunk_hash.hex(), **{field: getattr(key, field) for field in fields}}
            for key in islice(stored, _MAX_KEYS)
        ]
        return ask_cache(self._admin_port, "DELETE", "/cache/objects", json.dumps({"tier": "l1", "keys": keys}))

    def serve(self, host: str, port: int) -> None:
        pages: dict[str, Callable[..., bytes]] = {"GET /metrics": self.metrics, "POST /purge": self.purge}
        serve_pages(host, port, pages | {"POST /leave-to-disk": lambda newer_s: self.leave_to_disk(float(newer_s))})
