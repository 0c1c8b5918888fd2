"""Writes a controller's records of requests as a trace."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from orchestrator.errors import TrimtabError
from orchestrator.traffic.text_lines import opener_of
from orchestrator.traffic.trace_jsonl import JsonRow

_ID_DIGITS = 13  # hexadecimal: 52 bits, which any reader of JSON keeps exactly


class Recording:
    def __init__(self, file: IO[bytes]) -> None:
        self.counts = Counter[str]()
        self.longest_s = 0.0  # of the requests, from arrival to end
        self._file = file

    def add(self, records: Iterable[Mapping[str, Any]]) -> None:
        for record in records:
            self.longest_s = max(self.longest_s, record["total_s"])
            if not (record["prompt_tokens"] and record["output_tokens"]):
                self.counts["unanswered"] += 1
                continue
            ids = tuple(int(text[:_ID_DIGITS], 16) for text in record["prefix_hashes"])
            lengths = record["prompt_tokens"], record["output_tokens"]
            row = JsonRow(round(record["time_s"] * 1000), *lengths, ids, record["block_tokens"])
            self._file.write(msgspec.json.encode(row) + b"\n")
            self.counts.update(written=1, without_prefix=not ids)
        self._file.flush()


@contextmanager
def recording(path: Path) -> Iterator[Recording]:
    """Rows are written as their requests end, so that a kill loses none, and at last put in order of arrival."""
    draft, opened = path.with_name(f".{path.name}"), opener_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with opened(path, "xb") as file:
            yield Recording(file)
        with opened(path, "rb") as file, opened(draft, "wb") as in_order:
            in_order.writelines(sorted(file))  # each begins with its time, in as many digits
        draft.replace(path)
    except OSError as error:
        raise TrimtabError(f"Cannot write {path}: {error.strerror}") from None
