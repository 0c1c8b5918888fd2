"""The settings that may change while a process runs. The backend keeps them in a file."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Settings:
    drain_s: float
    step_s: float
    retention_s: float | None
    file: Path | None = None

    def now(self) -> Self:
        """Those of the command line hold until the file says otherwise."""
        with suppress(OSError, ValueError):
            return replace(self, **json.loads(self.file.read_bytes())) if self.file else self
        return self
