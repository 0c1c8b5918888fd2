"""Reads a job's input file twice and never holds it: once to check all of it, and once to send it."""

import hashlib
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.errors import InputError
from orchestrator.files.tables import BadLine, numbered_lines

DEEPEST_NESTING = 64
MAX_ROWS = 50_000_000
_MAX_LINE = 100_000_000
CHAT = "/v1/chat/completions"
_PATHS = (CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses")


def check_nesting(text: str, value: Any) -> None:
    """`value` was read from `text`. Raises RecursionError, as the decoders do at a far greater depth."""
    level = [value] if text.count("{") + text.count("[") > DEEPEST_NESTING else []
    for _ in range(DEEPEST_NESTING):
        if not level:
            return
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise RecursionError


class Row(msgspec.Struct):
    custom_id: str | int
    body: dict[str, Any]
    method: str = "POST"
    url: str = CHAT

    @property
    def target(self) -> "Target":
        return self.url, str(self.body.get("model"))[:200]

    @property
    def checksum(self) -> int:
        return zlib.crc32(msgspec.json.encode(self))


Target = tuple[str, str]  # a route and a model


@dataclass(frozen=True)
class Survey:
    rows: int
    digest: str  # of the rows, so that other line ends or blank lines are no change
    checksums: Sequence[int]  # of each row
    targets: set[Target]


_decode = msgspec.json.Decoder(dict[str, Any]).decode


def fingerprint(custom_id: str | int) -> int:
    """Smaller than most ids, of which millions are kept."""
    return int.from_bytes(hashlib.blake2b(str(custom_id).encode(), digest_size=11).digest())


def _row(number: int, text: str) -> Row:
    try:
        row = msgspec.convert({key.strip().lower(): value for key, value in _decode(text).items()}, Row)
        check_nesting(text, row.body)
    except RecursionError:
        raise BadLine(number, f"a row may be nested at most {DEEPEST_NESTING} deep") from None
    except msgspec.DecodeError as error:
        raise BadLine(number, f"each line must be one JSON object with custom_id and body ({error})") from None
    row.method, row.url = row.method.strip().upper(), "/v1/" + row.url.lower().strip(" /").removeprefix("v1/")
    if row.method != "POST" or row.url not in _PATHS:
        raise BadLine(number, f"method must be POST, and url one of {', '.join(_PATHS)}")
    return row


def read_rows(path: Path, digest: "hashlib._Hash") -> Iterator[tuple[int, Row]]:
    try:
        for number, text in numbered_lines(path, _MAX_LINE):
            row = _row(number, text)
            digest.update(text.strip().encode() + b"\n")
            yield number, row
    except BadLine as bad:
        raise bad.in_file(path) from None


def survey(path: Path, *, chat_only: bool) -> Survey:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the input must be a regular file, since it is read twice")
    digest, seen, checksums, targets = hashlib.sha256(), set[int](), array("I"), set[Target]()
    for number, row in read_rows(path, digest):
        if (mark := fingerprint(row.custom_id)) in seen:
            raise InputError(f"{path}:{number}: the custom_id {row.custom_id!r:.80} is on an earlier line too")
        if chat_only and row.url != CHAT:
            raise InputError(f"{path}:{number}: --schema needs the url {CHAT}")
        if len(seen) == MAX_ROWS:
            raise InputError(f"{path}:{number}: a job may have at most {MAX_ROWS:,} rows; split it")
        seen.add(mark)
        checksums.append(row.checksum)
        targets.add(row.target)
    if not seen:
        raise InputError(f"{path}: it has no rows")
    return Survey(len(seen), digest.hexdigest(), checksums, targets)
