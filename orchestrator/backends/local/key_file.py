"""Follows the keys' file. The supervisor does, so that the last text that could be read outlives the controller."""

import time
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.key_text import KeyText, read_key_file
from orchestrator.errors import InputError

_SAVING_S = 0.5  # an editor empties a file before it writes it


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
