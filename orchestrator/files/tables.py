"""Reads a user's file as numbered lines, and as CSV with any usual separator and perhaps a title above the header."""

import csv
import gzip
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from orchestrator.errors import InputError

Line = tuple[int, str]
_MAX_BLANK_LINES = 1_000_000
HEADER_WITHIN_LINES = 30
_MAX_LINES_PER_ROW = 100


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


class Table(NamedTuple):
    separator: str
    header_line: int
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]  # each with its line


def find_table(lines: Iterator[Line], is_header: Callable[[list[str]], bool]) -> Table | None:
    for number, text in itertools.islice(lines, HEADER_WITHIN_LINES):
        for separator in ",;\t|":
            if is_header(header := _header_cells(number, text, separator)):
                return Table(separator, number, header, _rows(lines, separator, header))
    return None


def _rows(lines: Iterable[Line], separator: str, header: list[str]) -> Iterator[tuple[int, list[str]]]:
    for number, cells in _records(lines, separator):
        if any(cells[len(header) :]):
            raise wrong_width(number, cells, header)
        if any(cells) and cells != header:  # joined files repeat the header
            yield number, cells


def wrong_width(number: int, cells: list[str], header: list[str]) -> BadLine:
    return BadLine(number, f"this row has {len(cells)} cells, and the header {len(header)}")


def _header_cells(number: int, text: str, separator: str) -> list[str]:
    try:
        return next(_records([(number, text)], separator))[1]
    except BadLine:  # a title, or another separator
        return []


def _records(lines: Iterable[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins: a quoted cell can span several."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, text in lines:
            numbers.append(number)
            if len(numbers) > _MAX_LINES_PER_ROW:
                raise BadLine(numbers[0], "a quotation mark is not closed")
            yield text
        if numbers:
            raise BadLine(numbers[0], "a quotation mark is not closed")

    try:
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True):
            yield numbers[0], [cell.strip() for cell in cells]
            numbers.clear()
    except csv.Error as error:
        raise BadLine(numbers[0], str(error)) from None
