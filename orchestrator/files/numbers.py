"""Numbers as people and spreadsheets write them: one cell seldom says what its comma means, but its column does."""

import re
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.files.tables import BadLine, Line

MAX_TOKENS = 100_000_000
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*")
_SPACES = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3})")
_THREE_PLACES = re.compile(r"\d([,.])(\d{3})$")


def number_of(cell: str, decimal_mark: str) -> float:
    """Raises ValueError. The other mark may only group thousands."""
    whole, mark, fraction = cell.partition(decimal_mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub(r"[^\d+-]", "", whole)
    elif "." in whole or "_" in cell:
        raise ValueError(cell)
    return float(f"{whole}.{fraction}" if mark else whole)


def proven_decimal_mark(cells: Sequence[str]) -> str | None:
    """From the first cell that can be read in only one way."""
    for cell in cells:
        if marks := re.findall(r"[.,]", cell):
            if len(marks) > 1 and len(set(marks)) == 1:
                return "," if marks[0] == "." else "."
            if not _GROUPED.fullmatch(_SPACES.sub("", cell)):
                return str(marks[-1])
    return None


def token_counts(cells: Sequence[tuple[str, Line]], usual_mark: str) -> list[int]:
    """Each cell comes with its column's name. `usual_mark` is the decimal mark of files with that separator."""
    texts = [cell for _, (_, cell) in cells if not cell.isdecimal()]
    mark = proven_decimal_mark(texts) or _likely_decimal_mark(texts, len(texts) == len(cells), usual_mark)
    return [_tokens(column, *cell, mark) for column, cell in cells]


def _likely_decimal_mark(texts: Sequence[str], is_every_cell: bool, usual: str) -> str:
    """For cells like `374.000` and `4,808`. Counts are whole, so only zeros can be decimals."""
    if not (endings := [found.groups() for text in texts if (found := _THREE_PLACES.search(text))]):
        return usual
    mark, are_zeros = endings[0][0], all(digits == "000" for _, digits in endings)
    is_decimal = (are_zeros or mark == usual) if is_every_cell else (are_zeros and mark == usual)
    return mark if is_decimal else ".,".replace(mark, "")


def _tokens(column: str, number: int, cell: str, mark: str) -> int:
    with suppress(ValueError):
        tokens = float(cell) if cell.isdecimal() else number_of(cell, mark)
        if 0 <= tokens <= MAX_TOKENS and tokens.is_integer():
            return int(tokens)
    raise BadLine(number, f"{column} is {cell!r:.40}; it must be a whole number from 0 to {MAX_TOKENS:,}")
