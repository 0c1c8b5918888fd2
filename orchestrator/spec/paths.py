"""A spec's data, made fit to be saved in another folder."""

from pathlib import Path
from typing import Any

from orchestrator.spec.document import Document
from orchestrator.spec.load import typed_spec


def with_absolute_paths(document: Document, folder: Path) -> Any:
    return _resolved(document.data, typed_spec(document, folder).model_dump(mode="json"))


def _resolved(written: Any, read: Any) -> Any:
    if isinstance(written, dict) and isinstance(read, dict):
        return {key: _resolved(value, read.get(key)) for key, value in written.items()}
    return read if isinstance(read, str) and read.startswith("/") else written
