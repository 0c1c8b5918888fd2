"""API keys, from a file of `client: key` lines or a mounted Secret. No message ever quotes one.

Whatever is read as a key opens the API, so a title, a header or a placeholder must never pass for one.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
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
        raise InputError(f"{entry.place}: this has more than two columns; keep the client and the key")
    if not (entry.client and (match := _KEY.fullmatch(entry.rest))):
        raise InputError(f"{entry.place}: write `client: key`, with a key of 8 or more plain characters")
    return match[1]


def _below_the_heading(entries: list[_Entry]) -> list[_Entry]:
    """Leaves out a title and a header. A line that may be either a title or a key is refused."""
    separator = entries[-1].separator if entries else ""
    for index, entry in enumerate(entries):
        rest = entry.rest.strip("\"'")
        is_header = (
            _WORDS.fullmatch(rest)
            and re.search("client|name|user|team|id|key", entry.text, re.IGNORECASE)
            and index < 3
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
    stripped = ((place, text.strip()) for place, text in lines)
    return [_entry(place, text) for place, text in stripped if text.strip(",;\t") and not text.startswith(("#", "---"))]


def _entry(place: str, text: str) -> _Entry:
    if not (match := _LINE.fullmatch(text)):
        return _Entry(place, None, "", "", text)
    separator = match[2] or ""
    rest = match[3].rstrip(f" {separator}" if separator in (",", ";") else " ")  # a spreadsheet's empty cells
    return _Entry(place, match[1], separator, rest, text)
