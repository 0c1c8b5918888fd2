"""A folder that all workers see, as a store. Whichever worker holds its lock is the janitor, who holds the cap.

A network file system can hang for ever, and no signal ends such a call. So each runs on a thread that can be left
behind, and never on LMCache's own memory.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TextIO, TypeVar

from .store import Refusal, time_left

Result = TypeVar("Result")
_CHUNK, _DRAFT = ".kv", ".draft"
_KEPT_SHARE = 0.8  # of the cap; the rest absorbs what is written between two rounds
_DRAFT_S = 600  # an older one was left by a worker that died
_THREADS = 16


class Folder:
    def __init__(self, path: Path, scope: str) -> None:
        self.name, self._folder = str(path), path / scope
        self._threads = ThreadPoolExecutor(_THREADS)
        self._janitors_lock: TextIO | None = None

    def find(self, keys: Sequence[str], deadline_s: float) -> list[bool]:
        def touch(path: Path) -> bool:
            """A file's time of access orders the eviction, and its time of change the retention."""
            with suppress(FileNotFoundError):
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
                return True
            return False

        return self._in_time(lambda: [touch(self._path(key)) for key in keys], deadline_s)

    def load(self, key: str, into: memoryview, deadline_s: float) -> bool:
        with suppress(FileNotFoundError):
            if len(value := self._in_time(self._path(key).read_bytes, deadline_s)) == into.nbytes:
                into[:] = value
                return True
        return False

    def save(self, key: str, value: memoryview, retention_s: float | None, deadline_s: float) -> None:
        content, draft = bytes(value), self._folder / f"{uuid.uuid4().hex}{_DRAFT}"

        def write() -> None:
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)  # KV derives from users' prompts
                with draft.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fdatasync(file)  # or a crash could leave a file of the right size, full of zeros
                draft.replace(self._path(key))
            except OSError as error:
                draft.unlink(missing_ok=True)
                raise Refusal(error.strerror) from None

        self._in_time(write, deadline_s)

    def tidy(self, cap_bytes: int | None, retention_s: float | None) -> None:
        if not self._is_janitor():
            return
        now_s, room = time.time(), _KEPT_SHARE * (cap_bytes or float("inf"))
        for path, status in self._files(_DRAFT):
            if now_s - status.st_mtime > _DRAFT_S:
                path.unlink(missing_ok=True)
        for path, status in sorted(self._files(_CHUNK), key=lambda pair: -pair[1].st_atime):
            is_expired = retention_s and now_s - status.st_mtime > retention_s
            room -= 0 if is_expired else status.st_size
            if is_expired or room < 0:
                path.unlink(missing_ok=True)

    def purge(self) -> int:
        deleted = 0
        for path, _ in self._files(_CHUNK):
            with suppress(FileNotFoundError):  # every worker purges
                path.unlink()
                deleted += 1
        return deleted

    def _is_janitor(self) -> bool:
        """The lock ends with its worker, and another then takes it."""
        if not self._janitors_lock:
            with suppress(BlockingIOError, FileNotFoundError):
                lock = (self._folder / "janitor.lock").open("w")
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._janitors_lock = lock
        return bool(self._janitors_lock)

    def _files(self, suffix: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._folder.glob(f"*{suffix}"):
            with suppress(FileNotFoundError):
                yield path, path.stat()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{_CHUNK}"

    def _in_time(self, work: Callable[[], Result], deadline_s: float) -> Result:
        wait_s, future = time_left(deadline_s), self._threads.submit(work)
        try:
            return future.result(wait_s)
        except TimeoutError:
            future.cancel()
            raise TimeoutError("timed out") from None
