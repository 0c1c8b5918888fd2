"""A file of items, as CSV or JSON lines, and their embeddings."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from orchestrator.errors import InputError
from orchestrator.files.tables import BadLine, Line, find_table, numbered_lines, plain_name, wrong_width
from orchestrator.sizing.profile import Values

MAX_ITEMS = 5_000_000
_MAX_LINE = 1_000_000


class Item(Struct, gc=False):
    id: str
    texts: list[str]  # the first is its title
    code: str = ""

    @property
    def label(self) -> str:
        return ", ".join(filter(None, self.texts)) or self.id


def read_items(path: Path, id_column: str, text_columns: Sequence[str], *, needs_text: bool) -> list[Item]:
    items: dict[str, Item] = {}
    try:
        for number, (name, *texts) in _rows(numbered_lines(path, _MAX_LINE), [id_column, *text_columns]):
            name = re.sub(r"^(\d+)\.0$", r"\1", name)  # as a table of floats saves it
            if not name or (needs_text and not any(texts)):
                raise BadLine(number, f"this item has no {', '.join(text_columns) if name else id_column}")
            if name in items:
                raise BadLine(number, f"the id {name!r:.80} is on an earlier line too")
            if len(items) == MAX_ITEMS:
                raise BadLine(number, f"a file may have at most {MAX_ITEMS:,} items")
            items[name] = Item(name, [" ".join(text.split()) for text in texts])
    except BadLine as bad:
        raise bad.in_file(path) from None
    if not items:
        raise InputError(f"{path}: it has no items")
    return list(items.values())


def read_embeddings(path: Path, count: int) -> Values:
    try:
        values = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call]
    except OSError as error:
        raise InputError(f"--embeddings: {path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"--embeddings: {path} is no whole .npy file of numbers") from None
    if values.ndim != 2 or len(values) != count or not values.size or values.dtype.kind not in "fiu":
        raise InputError(
            f"--embeddings: {path} has the shape {values.shape}; it needs a row for each of {count:,} items"
        )
    if not (finite := (abs(values) < 1e15).all(axis=1)).all():
        raise InputError(
            f"--embeddings: row {finite.argmin() + 1} of {path} has a value that is no number, or too large"
        )
    return np.asarray(values, np.float32)


def _rows(lines: Iterator[Line], columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    head, wanted = list(itertools.islice(lines, 1)), list(map(plain_name, columns))
    if head and head[0][1].lstrip().startswith("{"):
        yield from _json_rows(itertools.chain(head, lines), columns)
    elif table := find_table(itertools.chain(head, lines), lambda cells: set(wanted) <= set(map(plain_name, cells))):
        names = list(map(plain_name, table.header))
        if twice := [column for column in columns if names.count(plain_name(column)) > 1]:
            raise BadLine(table.header_line, f"two columns are called {twice[0]}; keep one")
        places = list(map(names.index, wanted))
        for number, cells in table.rows:
            if len(cells) <= max(places):
                raise wrong_width(number, cells, table.header)
            yield number, [cells[place] for place in places]
    elif head:
        raise BadLine(
            None, f"no header has the columns {', '.join(columns)}; the first line is {head[0][1].strip()!r:.200}"
        )


def _json_rows(lines: Iterable[Line], columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    for number, text in lines:
        try:
            row = {plain_name(key): value for key, value in msgspec.json.decode(text, type=dict[str, Any]).items()}
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadLine(number, f"each line must be one JSON object ({error})") from None
        if missing := [column for column in columns if plain_name(column) not in row]:
            raise BadLine(number, f"{missing[0]} is missing")
        yield number, [_as_text(row[plain_name(column)]) for column in columns]


def _as_text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value).strip()
