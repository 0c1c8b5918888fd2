"""The lines of a user's file, with their numbers."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from orchestrator.errors import InputError

Line = tuple[int, str]
_MAX_BLANK_LINES = 1_000_000


class BadLine(Exception):
    def __init__(self, number: int | None, problem: str) -> None:
        """Without a number, the fault lies in no one line."""
        super().__init__(number, problem)
        self.number, self.problem = number, problem

    def in_file(self, path: Path) -> InputError:
        return InputError(f"{path}{f':{self.number}' if self.number else ''}: {self.problem}")


def opener_of(path: Path) -> Callable[..., IO[Any]]:
    return cast(Callable[..., IO[Any]], gzip.open if path.suffix.lower() == ".gz" else open)


def numbered_lines(path: Path, longest: int) -> Iterator[Line]:
    """Blank lines are left out."""
    try:
        with opener_of(path)(path, "rt", encoding="utf-8-sig") as file:
            last = 0
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise BadLine(number, f"a line may have at most {longest:,} characters")
                if not line.isspace():
                    yield (last := number), line
                elif number - last > _MAX_BLANK_LINES:
                    raise BadLine(number, f"at most {_MAX_BLANK_LINES:,} lines in a row may be blank")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this is no whole gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; unpack it, or save it as UTF-8") from None


def plain_name(name: str) -> str:
    """A column's or a key's, whatever its letter case and spacing."""
    return "".join(filter(str.isalnum, name.lower()))
