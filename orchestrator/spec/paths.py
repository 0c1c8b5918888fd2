"""A spec's data, made fit to be saved in another folder."""

from pathlib import Path
from typing import Any

from orchestrator.spec.model import Spec


def with_absolute_paths(data: Any, folder: Path) -> Any:
    return _resolved(data, Spec.model_validate(data, context={"folder": folder}).model_dump(mode="json"))


def _resolved(written: Any, read: Any) -> Any:
    if isinstance(written, dict) and isinstance(read, dict):
        return {key: _resolved(value, read.get(key)) for key, value in written.items()}
    return read if isinstance(read, str) and read.startswith("/") else written
