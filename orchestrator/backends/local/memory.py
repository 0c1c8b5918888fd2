"""What controllers hand on to each other, as files beside the logs."""

import hashlib
import re
from pathlib import Path

from orchestrator.errors import TrimtabError


class Memory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, name: str) -> str | None:
        try:
            return self._file(name).read_text(errors="replace")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise TrimtabError(f"{error.filename}: {error.strerror}") from None

    def remember(self, name: str, text: str) -> None:
        draft = self._file(name).with_suffix(".draft")
        try:
            draft.write_text(text)
            draft.replace(self._file(name))
        except OSError as error:
            raise TrimtabError(f"{self._file(name)}: {error.strerror}") from None

    def forget(self) -> None:
        for file in self._folder.glob(f"*-{'[0-9a-f]' * 8}.json"):
            file.unlink()

    def _file(self, name: str) -> Path:
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]
        return self._folder / f"{re.sub(r'[^A-Za-z0-9]', '-', name)}-{digest}.json"
