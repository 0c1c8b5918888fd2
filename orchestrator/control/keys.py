"""API keys, from a file of `client: key` lines or a mounted Secret. No message ever quotes one.

Whatever is read as a key opens the API, so a title, a header or a placeholder must never pass for one.
"""

import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.spec.gateway import CLIENT_NAME
from orchestrator.traffic.text_lines import BadLine, numbered_lines

_LINE = re.compile(rf"""["']?({CLIENT_NAME})["']?(?: *([:=,;\t])\s*| +)(.*?)(?:(?<![^\s"'])\s*#.*)?""")
_KEY = re.compile(r"""["']?([!#-&(-~]{8,})["']?""")
_BLANK = re.compile(r"""|""|''|~|null""", re.IGNORECASE)
_WORDS = re.compile(
    r"(?:[-_. ]?(?:api|access|auth|authorization|bearer|client|secrets?|keys?|tokens?|credentials?|passwords?|value|"
    r"production|staging|development|your|here|insert|change|replace|me|todo|placeholder|redacted|revoked|disabled|"
    r"deleted|removed|undefined))+",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r".*\$[{(].*[})].*|\$[A-Z_][A-Z0-9_]*|.*\{\{.*\}\}.*|<.*>|%\w+%|\[.*\]|\{.*\}|ENC\[.*|.*[xX*.]{8,}"
)
_PROSE = re.compile(r"[^\W\d_]+|\d{1,4}([-./])\d\d?\1\d{1,4}")  # a word, or a date
_KEY_COLUMN = re.compile("key|token|secret|credential|password", re.IGNORECASE)
_CLIENT_COLUMNS = ("client", "name", "user", "team")
_SKIPPED = ("#", "---", "sep=")
_MAX_HEADING = 4  # lines
_MAX_LINE = 1000
_MAX_KEYS = 10_000


class _Entry(NamedTuple):
    place: str
    client: str | None
    separator: str  # empty for spaces
    rest: str
    text: str


def read_keys(path: Path) -> dict[str, str]:
    """A client whose key is blank has none."""
    keys: dict[str, str] = {}
    clients: set[str] = set()
    known: set[str] = set()
    entries = _entries(path)
    for entry in entries if path.is_dir() else _below_the_heading(entries):
        key = _key_of(entry)
        assert entry.client
        if entry.client in clients or key in known:
            raise InputError(f"{entry.place}: this client or key is there twice")
        clients.add(entry.client)
        if key:
            keys[entry.client] = key
            known.add(key)
        if len(keys) > _MAX_KEYS:
            raise InputError(f"{entry.place}: there may be at most {_MAX_KEYS:,} keys")
    return keys


def not_replaced(keys: Mapping[str, str], path: Path) -> dict[str, str]:
    """Of the keys in use, when the file is broken. Whoever wrote over a key meant to end it."""
    texts: dict[str | None, str] = {}
    with suppress(InputError):
        for entry in _entries(path):
            texts[entry.client] = texts.get(entry.client, "") + entry.text
    return {client: key for client, key in keys.items() if key in texts.get(client, key)}


def _key_of(entry: _Entry) -> str | None:
    if entry.client and _BLANK.fullmatch(entry.rest):
        return None
    if _PLACEHOLDER.fullmatch(bare := entry.rest.strip("\"'")) or _WORDS.fullmatch(bare):
        raise InputError(f"{entry.place}: this is a placeholder, and no key; nothing is filled in")
    if entry.separator in (",", ";", "\t") and entry.separator in entry.rest:
        raise InputError(f"{entry.place}: this has more than two columns; begin with a header like client,key")
    if not (entry.client and (match := _KEY.fullmatch(entry.rest))):
        raise InputError(f"{entry.place}: write `client: key`, in plain ASCII, with a key of 8 or more characters")
    return match[1]


def _below_the_heading(entries: list[_Entry]) -> list[_Entry]:
    """Leaves out a title and a header. A line that may be either a title or a key is refused."""
    separator = entries[-1].separator if entries else ""
    for index, entry in enumerate(entries):
        rest = entry.rest.strip("\"'")
        is_header = (
            _WORDS.fullmatch(rest)
            and re.search("client|name|user|team|id|key", entry.text, re.IGNORECASE)
            and index < _MAX_HEADING
        )
        is_prose = all(_PROSE.fullmatch(word) or len(word) < 8 for word in re.split(r"[\s,:;()\"']+", entry.text))
        is_title = is_prose and separator and (not entry.separator or not entry.client)
        if not (is_header or is_title):
            has_keylike = any(not _PROSE.fullmatch(other.rest) for other in entries[index + 1 :])
            if is_prose and has_keylike and entry.text[0].isupper() and _KEY.fullmatch(entry.rest):
                raise InputError(
                    f"{entry.place}: begin this line with # if it is a title, or else move it further down"
                )
            return entries[index:]
    return []


def _entries(path: Path) -> list[_Entry]:
    try:
        if path.is_dir():
            files = [file for file in sorted(path.iterdir()) if not file.name.startswith(".")]
            lines = [(str(f), f"{f.name}: " + "".join(text for _, text in numbered_lines(f, _MAX_LINE))) for f in files]
        else:
            lines = [(f"{path}:{number}", text) for number, text in numbered_lines(path, _MAX_LINE)]
    except BadLine as bad:
        raise InputError(f"{path}:{bad.number}: {bad.problem}") from None
    lines = [(place, text) for place, text in lines if text.strip(",;\t\n ") and not text.lstrip().startswith(_SKIPPED)]
    return _table(lines) or [_entry(place, text.strip()) for place, text in lines]


def _table(lines: list[tuple[str, str]]) -> list[_Entry]:
    """The rows below a header that names the two columns, in whichever order. Empty if there is no such header."""
    for (index, (_, text)), separator in product(enumerate(lines[:_MAX_HEADING]), ",;\t"):
        header = _cells(text, separator)
        keys = [at for at, name in enumerate(header) if _WORDS.fullmatch(name) and _KEY_COLUMN.search(name)]
        clients = [
            at for word in _CLIENT_COLUMNS for at, name in enumerate(header) if word in name.lower() and at not in keys
        ]
        if len(keys) == 1 and clients:
            rows = [(place, _cells(text, separator)) for place, text in lines[index + 1 :]]
            if place := next((place for place, row in rows if any(row[len(header) :])), None):
                raise InputError(f"{place}: this has more columns than the header")
            padded = ((place, row + [""] * len(header)) for place, row in rows)
            return [_entry(place, f"{row[clients[0]]}: {row[keys[0]]}") for place, row in padded]
    return []


def _cells(text: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([text.replace("\n", "")], delimiter=separator))]


def _entry(place: str, text: str) -> _Entry:
    if not (match := _LINE.fullmatch(text)):
        return _Entry(place, None, "", "", text)
    separator = match[2] or ""
    rest = match[3].rstrip(f" {separator}" if separator in (",", ";") else " ")  # a spreadsheet's empty cells
    return _Entry(place, match[1], separator, rest, text)
