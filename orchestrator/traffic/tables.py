"""CSV as people save it: with any usual separator, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from orchestrator.traffic.text_lines import BadLine, Line

HEADER_WITHIN_LINES = 30
_MAX_LINES_PER_ROW = 100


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
