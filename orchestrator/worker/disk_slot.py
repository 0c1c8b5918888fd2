"""Gives a worker its own folder of the disk tier, for KV of the same weights and engine, and keeps it within its cap.

LMCache finds the files of an earlier run but neither counts nor evicts them. They stay here for as long as there is
room, and go, oldest first, as new ones arrive.
"""

import fcntl
import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TextIO

_MIN_PAUSE_S = 0.5
_MAX_PAUSE_S = 600
_NEW_RETENTION_S = 5  # after which a change of it is noticed
_PAUSE_PER_SCAN = 20  # so that scanning a huge folder takes a twentieth of a core


class DiskSlot:
    def __init__(
        self, parent: Path, layout: str, keep_bytes: int, retention_s: Callable[[], float | None] = lambda: None
    ) -> None:
        self._parent, self._retention_s = parent, retention_s
        folder, self._lock = _claim_folder(parent)
        self.files = folder / "kv"
        self.files.mkdir(exist_ok=True)
        self._keep_bytes = keep_bytes
        self._closed = threading.Event()
        sizes = self._scan()
        self._inherited = deque(sorted(sizes, key=lambda name: sizes[name].st_mtime))
        stamp = folder / "layout"
        if not stamp.exists() or stamp.read_text() != layout:
            self._drop_inherited(down_to=-1)  # KV of another layout would be read as garbage
            stamp.write_text(layout)
        self.make_room()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_making_room, daemon=True).start()
        threading.Thread(target=self._keep_expiring, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._lock.close()

    def make_room(self) -> None:
        self._drop_inherited(down_to=self._keep_bytes)

    def expire(self, age_s: float = 0) -> int:
        """Deletes the files that are older, also in the slots of workers that have left. Returns their number."""
        deleted, latest_s = 0, time.time() - age_s
        for file in self._parent.glob("slot-*/kv/*"):
            with suppress(FileNotFoundError):
                if file.stat().st_mtime <= latest_s:
                    file.unlink()
                    deleted += 1
        return deleted

    def newer_than(self, age_s: float) -> list[str]:
        earliest_s = time.time() - age_s
        return [name for name, status in self._scan().items() if status.st_mtime >= earliest_s]

    def _keep_expiring(self) -> None:
        expired_s = -math.inf
        while not self._closed.is_set():
            retention_s = self._retention_s() or math.inf
            every_s = min(retention_s / 10, _MAX_PAUSE_S)
            if retention_s < math.inf and time.monotonic() - expired_s >= every_s:
                self.expire(retention_s)
                expired_s = time.monotonic()
            self._closed.wait(min(every_s, _NEW_RETENTION_S))

    def _keep_making_room(self) -> None:
        pause_s = _MIN_PAUSE_S
        while self._inherited and not self._closed.wait(pause_s):
            began = time.monotonic()
            self.make_room()
            pause_s = max(_MIN_PAUSE_S, (time.monotonic() - began) * _PAUSE_PER_SCAN)

    def _drop_inherited(self, down_to: int) -> None:
        present = self._scan()
        used = sum(status.st_size for status in present.values())
        while self._inherited and used > down_to:
            name = self._inherited.popleft()
            (self.files / name).unlink(missing_ok=True)
            used -= present[name].st_size if name in present else 0

    def _scan(self) -> dict[str, os.stat_result]:
        found = {}
        with os.scandir(self.files) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # LMCache evicts while we look
                    if entry.is_file(follow_symlinks=False):
                        found[entry.name] = entry.stat()
        return found


def _claim_folder(parent: Path) -> tuple[Path, TextIO]:
    """The lowest slot that no running worker holds, so that a restarted worker finds a warm folder."""
    parent.mkdir(parents=True, exist_ok=True)
    slots = itertools.count()
    while True:
        folder = parent / f"slot-{next(slots)}"
        folder.mkdir(mode=0o700, exist_ok=True)  # KV derives from users' prompts
        lock = (folder / "lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder, lock
