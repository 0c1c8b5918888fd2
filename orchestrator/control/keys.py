"""API keys, from a file of `client: key` lines or a mounted Secret. No message ever quotes one."""

import re
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.traffic.text_lines import BadLine, numbered_lines

_LINE = re.compile(r"""\s*["']?([\w.@-]{1,64})["']?\s*[:=,;\s]\s*["']?([!#-&(-~]{8,})["']?\s*(#.*\s*)?""", re.ASCII)
_MAX_LINE = 1000
_MAX_KEYS = 10_000


def read_keys(path: Path) -> dict[str, str]:
    keys: dict[str, str] = {}
    known: set[str] = set()
    for place, text in _entries(path):
        if not (match := _LINE.fullmatch(text)):
            raise InputError(f"{place}: write `client: key`, with a key of 8 or more plain characters")
        if match[1] in keys or match[2] in known:
            raise InputError(f"{place}: this client or key is there twice")
        if len(keys) == _MAX_KEYS:
            raise InputError(f"{place}: there may be at most {_MAX_KEYS:,} keys")
        keys[match[1]] = match[2]
        known.add(match[2])
    return keys


def _entries(path: Path) -> list[tuple[str, str]]:
    try:
        if path.is_dir():
            files = (file for file in sorted(path.iterdir()) if not file.name.startswith("."))
            return [
                (str(file), f"{file.name}: " + "".join(text for _, text in numbered_lines(file, _MAX_LINE)))
                for file in files
            ]
        lines = numbered_lines(path, _MAX_LINE)
        return [(f"{path}:{number}", text) for number, text in lines if not text.lstrip().startswith(("#", "---"))]
    except BadLine as bad:
        raise InputError(f"{path}:{bad.number}: {bad.problem}") from None
