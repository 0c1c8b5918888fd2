"""Runs LMCache's server for as long as its worker runs."""

import http.client
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .cache_api import API_KEY, ask_cache

_POLL_S = 0.2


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
