"""What a rule has to say about a key of the spec."""

from dataclasses import dataclass
from enum import StrEnum

from orchestrator.spec.document import KeyPath


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    path: KeyPath
    message: str


def error(message: str, *path: str | int) -> Finding:
    return Finding(Severity.ERROR, path, message)


def warning(message: str, *path: str | int) -> Finding:
    return Finding(Severity.WARNING, path, message)


def note(message: str, *path: str | int) -> Finding:
    return Finding(Severity.NOTE, path, message)
