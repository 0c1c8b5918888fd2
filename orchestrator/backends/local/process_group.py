"""Ends a child with all its descendants, and removes the shared memory that they, and only they, leave behind."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

_LEFT_BEHIND = re.compile(r"/dev/shm/(?:psm_|lmcache_)[\w.-]+$", re.MULTILINE)


def shared_memory_of(group: int) -> set[str]:
    files: set[str] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended meanwhile
            if os.getpgid(int(process.name)) == group:
                files.update(_LEFT_BEHIND.findall((process / "maps").read_text(errors="replace")))
    return files


def destroy(group: int, known_shared_memory: set[str]) -> None:
    files = known_shared_memory | shared_memory_of(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    for file in files:
        Path(file).unlink(missing_ok=True)
