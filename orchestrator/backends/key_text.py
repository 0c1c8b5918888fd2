"""The API keys as their owner wrote them. A backend keeps the last text that it could read, through any mishap."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError

_MAX_CHARACTERS = 4 * 2**20
_ANY_CONTENT = re.compile(r"^[ \t]*(?!#|---|\{\})\S", re.MULTILINE)
_ANY_ENTRY = re.compile(r"""^[ \t{]{0,80}["']?[\w.@-]{1,200}["']? ?:""", re.MULTILINE)
_SAVING_S = 0.5  # an editor empties a file before it writes it


@dataclass(frozen=True)
class KeyText:
    origin: str  # for messages
    content: str | dict[str, str]  # a file's text, or a Secret's entries

    def __repr__(self) -> str:
        return f"KeyText({self.origin!r})"


def read_key_file(path: Path) -> KeyText:
    try:
        # A stray byte spoils its own entry alone, since no key or name may hold what it becomes.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path}: a keys file may have at most {_MAX_CHARACTERS:,} characters")
    if "\0" in text:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8")
    if _ANY_CONTENT.search(text) and not _ANY_ENTRY.search(text):  # such as a CSV, which must not revoke every key
        raise InputError(f"{path}: this is no YAML file of keys; write a line `client: sk-…` for each client")
    return KeyText(str(path), text)


class KeyFile:
    def __init__(self) -> None:
        self.text: KeyText | None = None
        self.problem: str | None = None

    def follow(self, path: Path | None) -> None:
        try:
            text = read_key_file(path) if path else None
        except InputError as error:
            self.problem = f"The API keys stay as they were: {error}"
            return
        with suppress(OSError):
            if not (self.text and path and 0 <= time.time() - path.stat().st_mtime < _SAVING_S):
                self.text, self.problem = text, None
