"""Finds, in a process's log, why it ended."""

import re
from pathlib import Path

_TAIL_BYTES = 200_000
_MAX_CAUSE = 500
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"\b(?:\w+\.)*\w*(?:Error|Exception): \S.*|\berror: \S.*")
# The outer process repeats these after the real cause, which its engine has logged.
_ECHOES = ("See root cause above", "Engine core initialization failed", "WorkerProc initialization failed")
_HARMLESS = re.compile(r"\b(?:WARN|WARNING|INFO|DEBUG)\b")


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
