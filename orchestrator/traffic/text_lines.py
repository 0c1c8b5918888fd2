"""The lines of a user's file, with their numbers."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from orchestrator.errors import InputError

Line = tuple[int, str]


class BadLine(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(number, problem)
        self.number, self.problem = number, problem


def numbered_lines(path: Path, longest: int) -> Iterator[Line]:
    """Blank lines are left out."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise BadLine(number, f"a line may have at most {longest:,} characters")
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; unpack it, or save it as UTF-8") from None
