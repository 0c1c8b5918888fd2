"""Reads the rows of each format of trace: CSV, Mooncake's JSON lines, which `record` writes too, and Dynamo's."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.files.choices import TimeUnit
from orchestrator.files.numbers import MAX_TOKENS, token_counts
from orchestrator.files.tables import BadLine, Line, find_table, plain_name, wrong_width
from orchestrator.files.timestamps import SECONDS_IN, column_seconds, unit_of
from orchestrator.traffic.request import Request

_LATEST = 1e19
_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
# Azure's and BurstGPT's names. Mooncake's are left out: its times are milliseconds, and these are seconds.
_TIME = re.compile(f"timestamp({'|'.join(TimeUnit)})?")
_COLUMNS = (_TIME, re.compile("(context|request)tokens"), re.compile("(generated|response)tokens"))


class JsonRow(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    timestamp: Annotated[float, Meta(ge=-_LATEST, le=_LATEST)]
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...] = ()
    block_size: _Tokens = 0  # the tokens of each hash id, if the row states them
    model: str = ""


class _Prefix(Struct):
    trace_block_size: _Tokens = 0
    input_sequence_hashes: tuple[int, ...] = ()


class _DynamosRequest(Struct):
    request_received_ms: Annotated[float, Meta(ge=0, le=_LATEST)]
    input_tokens: _Tokens = 0
    output_tokens: _Tokens = 0
    model: str = ""
    replay: _Prefix | None = None


class _DynamosEvent(Struct):
    event_type: str = "request_end"
    request: dict[str, Any] | None = None


_decode_clean_row = msgspec.json.Decoder(JsonRow).decode


def json_rows(lines: Iterable[Line], unit: TimeUnit | None) -> list[JsonRow]:
    """With times in seconds."""
    rows = [row for line in lines if (row := _row(*line))]
    each_s = SECONDS_IN[unit or unit_of([row.timestamp for row in rows] or [0], TimeUnit.MILLISECONDS)]
    for row in rows:
        row.timestamp *= each_s
    return rows


def _row(number: int, text: str) -> JsonRow | None:
    with suppress(msgspec.DecodeError, RecursionError):  # ten times as quick as what follows
        return _decode_clean_row(text)
    try:
        row = {plain_name(key): value for key, value in msgspec.json.decode(text, type=dict[str, Any]).items()}
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLine(number, f"each line must be one JSON object ({error})") from None
    if "inputlength" in row or not row.keys() & {"event", "eventtype"}:
        return _mooncakes(number, row)
    try:
        return _dynamos(row.get("event") or {"event_type": row.get("eventtype"), "request": row.get("request")})
    except msgspec.ValidationError as error:
        raise BadLine(number, f"this is no line of Dynamo's request trace: {error}") from None


def _dynamos(fields: Any) -> JsonRow | None:
    if (event := msgspec.convert(fields, _DynamosEvent)).event_type != "request_end":  # such as a tool's call
        return None
    stated = {key: value for key, value in (event.request or {}).items() if value is not None}
    request = msgspec.convert(stated, _DynamosRequest)
    prefix, lengths = request.replay or _Prefix(), (request.input_tokens, request.output_tokens)
    return JsonRow(
        request.request_received_ms, *lengths, prefix.input_sequence_hashes, prefix.trace_block_size, request.model
    )


def _mooncakes(number: int, row: dict[str, Any]) -> JsonRow:
    def field(key: str, kind: Any, meaning: str, minimum: float, maximum: float) -> Any:
        if (given := row.get(plain_name(key))) is None:
            raise BadLine(number, f"{key} is missing; a row needs timestamp, input_length and output_length")
        with suppress(msgspec.ValidationError):
            if minimum <= (value := msgspec.convert(given, kind, strict=False)) <= maximum:
                return value
        raise BadLine(number, f"{key} is {given!r:.40}; it must be {meaning}")

    tokens = (int, f"a whole number from 0 to {MAX_TOKENS:,}", 0, MAX_TOKENS)
    try:
        hash_ids = msgspec.convert(row.get("hashids") or (), tuple[int, ...], strict=False)
    except msgspec.ValidationError:
        raise BadLine(number, "hash_ids must be a list of whole numbers") from None
    return JsonRow(
        field("timestamp", float, "a number of milliseconds", -_LATEST, _LATEST),
        field("input_length", *tokens),
        field("output_length", *tokens),
        hash_ids,
        field("block_size", *tokens) if row.get("blocksize") else 0,
        str(row.get("model") or ""),
    )


def csv_rows(lines: Iterator[Line], unit: TimeUnit | None) -> list[Request]:
    if not (table := find_table(lines, lambda header: all(_columns_in(header)))):
        raise BadLine(
            1,
            "this is no trace that trimtab knows. It reads Mooncake JSONL, Dynamo's request trace, Azure CSV "
            "(TIMESTAMP, ContextTokens, GeneratedTokens) and BurstGPT CSV (Timestamp, Request tokens, Response tokens)",
        )
    header, columns = table.header, list(itertools.chain(*_columns_in(table.header)))
    if len(columns) > len(_COLUMNS):
        raise BadLine(table.header_line, "the header names the time or a length twice; keep one column of each")
    times, lengths = [], []
    for number, cells in table.rows:
        if len(cells) <= max(columns):
            raise wrong_width(number, cells, header)
        times.append((number, cells[columns[0]]))
        lengths += [(header[column], (number, cells[column])) for column in columns[1:]]
    named = plain_name(header[columns[0]]).removeprefix("timestamp")
    mark = "," if table.separator == ";" else "."
    tokens = token_counts(lengths, mark)
    seconds = column_seconds(times, mark, unit or (TimeUnit(named) if named else None))
    return list(map(Request, seconds, tokens[::2], tokens[1::2]))


def _columns_in(header: list[str]) -> list[list[int]]:
    return [[index for index, cell in enumerate(header) if name.fullmatch(plain_name(cell))] for name in _COLUMNS]
