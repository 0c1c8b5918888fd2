"""What the controller may ask of a worker's cache. LMCache's own API can run scripts, so it stays on loopback."""

import http.client
import http.server
import json
import socket
import threading
from itertools import islice
from urllib.parse import parse_qs, urlsplit

from .cache_api import ask_cache
from .disk_slot import DiskSlot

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
        endpoint = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self._answer(endpoint.metrics())

            def do_POST(self) -> None:
                url = urlsplit(self.path)
                if url.path == "/purge":
                    self._answer(endpoint.purge())
                elif url.path == "/leave-to-disk":
                    self._answer(endpoint.leave_to_disk(float(parse_qs(url.query)["newer_s"][0])))
                else:
                    self.send_error(http.client.NOT_FOUND)

            def _answer(self, page: bytes) -> None:
                self.send_response(http.client.OK)
                self.send_header("Content-Type", "text/plain; charset=utf-8")
                self.end_headers()
                self.wfile.write(page)

            def log_message(self, *_: object) -> None:
                pass

        class Server(http.server.ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        threading.Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()
