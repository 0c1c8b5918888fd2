"""The rows of a trace in CSV, with times in seconds as the file has them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from orchestrator.traffic.choices import TimeUnit
from orchestrator.traffic.numbers import token_counts
from orchestrator.traffic.request import Request
from orchestrator.traffic.text_lines import BadLine, Line, plain_name
from orchestrator.traffic.timestamps import column_seconds

HEADER_WITHIN_LINES = 30
_MAX_LINES_PER_ROW = 100
# Azure's and BurstGPT's names. Mooncake's are left out: its times are milliseconds, and these are seconds.
_TIME = re.compile(f"timestamp({'|'.join(TimeUnit)})?")
_COLUMNS = (_TIME, re.compile("(context|request)tokens"), re.compile("(generated|response)tokens"))


def csv_rows(lines: Iterator[Line], unit: TimeUnit | None) -> list[Request]:
    separator, header, columns = _find_header(lines)
    times, lengths = [], []
    for number, cells in _records(lines, separator):
        if not any(cells) or cells == header:  # joined files repeat the header
            continue
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise BadLine(number, f"this row has {len(cells)} cells, and the header {len(header)}")
        times.append((number, cells[columns[0]]))
        lengths += [(header[column], (number, cells[column])) for column in columns[1:]]
    named = plain_name(header[columns[0]]).removeprefix("timestamp")
    mark = "," if separator == ";" else "."
    tokens = token_counts(lengths, mark)
    seconds = column_seconds(times, mark, unit or (TimeUnit(named) if named else None))
    return list(map(Request, seconds, tokens[::2], tokens[1::2]))


def _find_header(lines: Iterator[Line]) -> tuple[str, list[str], list[int]]:
    for number, text in itertools.islice(lines, HEADER_WITHIN_LINES):
        for separator in ",;\t|":
            header = _header_cells(number, text, separator)
            found = [
                [index for index, cell in enumerate(header) if name.fullmatch(plain_name(cell))] for name in _COLUMNS
            ]
            if all(found):
                if any(len(indexes) > 1 for indexes in found):
                    raise BadLine(number, "the header names the time or a length twice; keep one column of each")
                return separator, header, [indexes[0] for indexes in found]
    raise BadLine(
        1,
        "this is no trace that trimtab knows. It reads Mooncake JSONL, Dynamo's request trace, Azure CSV "
        "(TIMESTAMP, ContextTokens, GeneratedTokens) and BurstGPT CSV (Timestamp, Request tokens, Response tokens)",
    )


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
