"""The rows of each trace format, with times as the file has them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from orchestrator.traffic.request import Request
from orchestrator.traffic.text_lines import BadLine, Line
from orchestrator.traffic.timestamps import column_seconds

_MAX_TOKENS = 100_000_000
_LATEST_MS = 1e16
HEADER_WITHIN_LINES = 30
_MAX_LINES_PER_ROW = 100
# Azure's and BurstGPT's names. Mooncake's are left out: its times are milliseconds, and these are seconds.
_COLUMNS = (("timestamp",), ("contexttokens", "requesttokens"), ("generatedtokens", "responsetokens"))
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f]\d{3})+")


def mooncake_rows(lines: Iterable[Line]) -> list[Request]:
    return [_mooncake_row(*line) for line in lines]


class _CleanRow(msgspec.Struct, forbid_unknown_fields=True):
    timestamp: Annotated[float, msgspec.Meta(ge=-_LATEST_MS, le=_LATEST_MS)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=_MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=_MAX_TOKENS)]
    hash_ids: tuple[int, ...] = ()


_decode_clean_row = msgspec.json.Decoder(_CleanRow).decode


def _mooncake_row(number: int, text: str) -> Request:
    with suppress(msgspec.DecodeError):  # ten times as quick as what follows
        clean = _decode_clean_row(text)
        return Request(clean.timestamp / 1000, clean.input_length, clean.output_length, clean.hash_ids)
    try:
        row = {_plain(key): value for key, value in msgspec.json.decode(text, type=dict[str, Any]).items()}
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLine(number, f"each line must be one JSON object ({error})") from None

    def field(key: str, kind: Any, meaning: str, minimum: float, maximum: float) -> Any:
        if (given := row.get(_plain(key))) is None:
            raise BadLine(number, f"{key} is missing; a row needs timestamp, input_length and output_length")
        try:
            if minimum <= (value := msgspec.convert(given, kind, strict=False)) <= maximum:
                return value
        except msgspec.ValidationError:
            pass
        raise BadLine(number, f"{key} is {given!r:.40}; it must be {meaning}")

    tokens = (int, f"a whole number from 0 to {_MAX_TOKENS:,}", 0, _MAX_TOKENS)
    try:
        block_ids = msgspec.convert(row.get("hashids") or (), tuple[int, ...], strict=False)
    except msgspec.ValidationError:
        raise BadLine(number, "hash_ids must be a list of whole numbers") from None
    due_ms = field("timestamp", float, "a number of milliseconds", -_LATEST_MS, _LATEST_MS)
    return Request(due_ms / 1000, field("input_length", *tokens), field("output_length", *tokens), block_ids)


def csv_rows(lines: Iterator[Line]) -> list[Request]:
    separator, header, columns = _find_header(lines)
    times, lengths = [], []
    for number, cells in _records(lines, separator):
        if not any(cells) or cells == header:  # joined files repeat the header
            continue
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise BadLine(number, f"this row has {len(cells)} cells, and the header {len(header)}")
        times.append((number, cells[columns[0]]))
        lengths.append([_tokens(number, header[column], cells[column]) for column in columns[1:]])
    seconds = column_seconds(times, decimal_comma=separator != ",")
    return [Request(due_s, prompt, answer) for due_s, (prompt, answer) in zip(seconds, lengths, strict=True)]


def _find_header(lines: Iterator[Line]) -> tuple[str, list[str], list[int]]:
    for number, text in itertools.islice(lines, HEADER_WITHIN_LINES):
        for separator in ",;\t|":
            header = _header_cells(number, text, separator)
            found = [[index for index, cell in enumerate(header) if _plain(cell) in names] for names in _COLUMNS]
            if all(found):
                if any(len(indexes) > 1 for indexes in found):
                    raise BadLine(number, "the header names the time or a length twice; keep one column of each")
                return separator, header, [indexes[0] for indexes in found]
    raise BadLine(
        1,
        "this is no trace that trimtab knows. It reads Mooncake JSONL, Azure CSV (TIMESTAMP, ContextTokens, "
        "GeneratedTokens) and BurstGPT CSV (Timestamp, Request tokens, Response tokens)",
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


def _tokens(number: int, column: str, cell: str) -> int:
    with suppress(ValueError):
        tokens = float(re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", "."))
        if 0 <= tokens <= _MAX_TOKENS and tokens.is_integer():
            return int(tokens)
    raise BadLine(number, f"{column} is {cell!r:.40}; it must be a whole number from 0 to {_MAX_TOKENS:,}")


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
