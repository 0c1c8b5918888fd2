"""The rows of a trace in CSV, with times in seconds as the file has them."""

import itertools
import re
from collections.abc import Iterator

from orchestrator.traffic.choices import TimeUnit
from orchestrator.traffic.numbers import token_counts
from orchestrator.traffic.request import Request
from orchestrator.traffic.tables import find_table, wrong_width
from orchestrator.traffic.text_lines import BadLine, Line, plain_name
from orchestrator.traffic.timestamps import column_seconds

# Azure's and BurstGPT's names. Mooncake's are left out: its times are milliseconds, and these are seconds.
_TIME = re.compile(f"timestamp({'|'.join(TimeUnit)})?")
_COLUMNS = (_TIME, re.compile("(context|request)tokens"), re.compile("(generated|response)tokens"))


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
