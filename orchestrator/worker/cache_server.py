"""Runs LMCache's server for as long as its worker runs, and offers the controller a few of its functions.

LMCache's own HTTP API can do much more, so it listens on loopback, behind a token.
"""

import http.client
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from .disk_slot import DiskSlot
from .pages import serve_pages
from .shared_cache.store import Store

API_KEY = "LMCACHE_API_KEY"  # a worker's own, which its server reads from the environment
_POLL_S = 0.2
_MAX_KEYS = 10_000  # LMCache's limit for one call


def ask_cache(port: int, method: str, path: str, body: str | None = None, timeout_s: float = 60) -> bytes:
    headers = {"Authorization": f"Bearer {os.environ[API_KEY]}", "Content-Type": "application/json"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_s)) as connection:
        connection.request(method, path, body, headers)
        if (answer := connection.getresponse()).status != http.client.OK:
            raise OSError(f"LMCache answered {path} with {answer.status}")
        return answer.read()


@contextmanager
def cache_server(arguments: list[str], http_port: int, folder: Path | None) -> Iterator[None]:
    os.environ[API_KEY] = secrets.token_urlsafe()
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.cache_main", "server", *arguments], cwd=folder
    )
    leaving = threading.Event()
    try:
        while not _healthy(http_port):
            if server.poll() is not None:
                sys.exit(f"LMCache's server ended with status {server.returncode} before it was ready")
            time.sleep(_POLL_S)
        threading.Thread(target=_end_worker_with, args=(server, leaving), daemon=True).start()
        yield
    finally:
        leaving.set()
        # All that it holds is a cache, and its own shutdown takes seconds in which the GPUs stay taken.
        server.kill()
        server.wait()


def _healthy(port: int) -> bool:
    try:
        ask_cache(port, "GET", "/healthcheck", timeout_s=2)
    except (OSError, http.client.HTTPException):
        return False
    return True


def _end_worker_with(server: "subprocess.Popen[bytes]", leaving: threading.Event) -> None:
    """A worker without its cache would serve on, slowly and silently. Draining it gets it replaced."""
    status = server.wait()
    if not leaving.is_set():
        print(f"RuntimeError: LMCache's server ended with status {status}", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGTERM)


class CacheEndpoint:
    def __init__(self, admin_port: int, slot: DiskSlot | None, shared: Sequence[Store] = ()) -> None:
        self._admin_port, self._slot, self._shared = admin_port, slot, shared

    def metrics(self) -> bytes:
        return ask_cache(self._admin_port, "GET", "/metrics")

    def purge(self) -> bytes:
        """Answers with the number of files and shared chunks deleted."""
        ask_cache(self._admin_port, "POST", "/cache/clear")
        files = self._slot.expire() if self._slot else 0
        return b"%d" % (files + sum(store.purge() for store in self._shared))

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
