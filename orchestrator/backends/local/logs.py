"""A process's log: kept small, and searched for why the process ended."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

_MAX_BYTES = 10_000_000
_TAIL_BYTES = 200_000
_MAX_CAUSE = 500
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"\b(?:\w+\.)*\w*(?:Error|Exception): \S.*|\berror: \S.*")
# The outer process repeats these after the real cause, which its engine has logged.
_ECHOES = ("See root cause above", "Engine core initialization failed", "WorkerProc initialization failed")
_HARMLESS = re.compile(r"\b(?:WARN|WARNING|INFO|DEBUG)\b")


def rotate(log: Path) -> bool:
    """By a copy, since the process writes to the file itself, and so never waits for the supervisor."""
    with suppress(OSError):
        if log.stat().st_size > _MAX_BYTES:
            with suppress(OSError):  # on a full disk, making room matters more
                shutil.copyfile(log, log.with_suffix(".1.log"))
            os.truncate(log, 0)
            return True
    return False


def cause_of_exit(log: Path, start_offset: int) -> str:
    with log.open("rb") as file:
        file.seek(max(start_offset, log.stat().st_size - _TAIL_BYTES))
        lines = _COLOUR.sub("", file.read().decode(errors="replace")).strip().splitlines()
    for index in reversed(range(len(lines))):
        line = lines[index]
        match = _EXCEPTION.search(line)
        if match and not _HARMLESS.search(line[: match.start()]) and not any(echo in line for echo in _ECHOES):
            # pydantic, which checks vLLM's settings, puts the reason on the next line.
            following = lines[index + 1 : index + 2] if "validation error" in line else []
            return " ".join([match[0], *map(str.strip, following)])[:_MAX_CAUSE]
    return f"its last words were: {lines[-1][:_MAX_CAUSE]}" if lines else "its log is empty"
