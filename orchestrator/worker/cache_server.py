"""Runs LMCache's server for as long as its worker runs."""

import http.client
import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

_POLL_S = 0.2


@contextmanager
def cache_server(arguments: list[str], http_port: int, folder: Path | None) -> Iterator[None]:
    server = subprocess.Popen([sys.executable, "-P", "-m", "lmcache.cli.main", "server", *arguments], cwd=folder)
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


def serve_stats(http_port: int, stats_port: int, purge_disk: Callable[[], int]) -> None:
    """The server's own API can run scripts, so it stays on loopback. This offers its metrics, and a purge."""

    def ask(method: str, path: str) -> bytes:
        with closing(http.client.HTTPConnection("127.0.0.1", http_port, timeout=60)) as connection:
            connection.request(method, path)
            if (answer := connection.getresponse()).status != http.client.OK:
                raise OSError(f"LMCache answered {path} with {answer.status}")
            return answer.read()

    class Stats(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer(ask("GET", "/metrics"))

        def do_POST(self) -> None:
            ask("POST", "/cache/clear")
            self._answer(b"%d" % purge_disk())

        def _answer(self, page: bytes) -> None:
            self.send_response(http.client.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in os.environ["DYN_SYSTEM_HOST"] else socket.AF_INET

    server = Server((os.environ["DYN_SYSTEM_HOST"], stats_port), Stats)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _healthy(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            connection.request("GET", "/healthcheck")
            return connection.getresponse().status == http.client.OK
    except (OSError, http.client.HTTPException):
        return False


def _end_worker_with(server: "subprocess.Popen[bytes]", leaving: threading.Event) -> None:
    """A worker without its cache would serve on, slowly and silently. Draining it gets it replaced."""
    status = server.wait()
    if not leaving.is_set():
        print(f"RuntimeError: LMCache's server ended with status {status}", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGTERM)
