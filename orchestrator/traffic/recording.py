"""Writes a controller's records of requests as a trace of the load that was offered, refused requests included."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.errors import TrimtabError
from orchestrator.files.tables import opener_of
from orchestrator.traffic.trace_formats import JsonRow

Fields = Mapping[str, Any]
_ID_DIGITS = 13  # hexadecimal: 52 bits, which any reader of JSON keeps exactly
_NO_LOAD = (400, 401, 403, 404, 408, 413, 415, 422)  # no deployment of any size would have answered these
_USUAL_ANSWER_TOKENS = 256


class Lengths:
    """Estimates the lengths of a request that got no token, from the answered ones that are most like it."""

    def __init__(self, records: Iterable[Fields]) -> None:
        self._sums = defaultdict[Hashable, Counter[str]](Counter)
        for record in records:
            if record["status"] == 200 and _has_lengths(record):
                counts = {name: record[name] for name in ("prompt_tokens", "prompt_estimate", "output_tokens")}
                for kind in _kinds_of(record):
                    self._sums[kind].update(counts, requests=1)

    def of(self, record: Fields) -> tuple[int, int]:
        like = next((self._sums[kind] for kind in _kinds_of(record) if kind in self._sums), None)
        correction = like["prompt_tokens"] / max(like["prompt_estimate"], 1) if like else 1
        is_counted = record["prompt_tokens"] and not record["is_estimated"]
        prompt = record["prompt_tokens"] if is_counted else record["prompt_estimate"] * correction
        output = like["output_tokens"] / like["requests"] if like else record["max_tokens"] or _USUAL_ANSWER_TOKENS
        return max(round(prompt), 1), max(round(min(output, record["max_tokens"] or output)), 1)


def write_trace(path: Path, records: Iterable[Fields], lengths: Lengths) -> list[str]:
    """Returns notes on it. There is no file if there was no load, nor if writing fails."""
    draft, counts = path.with_name(f".{path.name}"), Counter[str]()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with opener_of(path)(draft, "wb") as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in _rows(records, lengths, counts))
        if counts["written"]:
            draft.replace(path)
    except OSError as error:
        raise TrimtabError(f"Cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    notes = {
        "estimated": "requests were refused or got no token, so their lengths are estimated from like ones",
        "without_prefix": "requests, such as refused ones, have no hashes, and seem to share nothing",
        "no_load": "requests were malformed or not allowed, and are left out",
    }
    return [f"{counts[kind]:,} {note}" for kind, note in notes.items() if counts[kind]]


def _rows(records: Iterable[Fields], lengths: Lengths, counts: Counter[str]) -> Iterator[JsonRow]:
    for record in records:
        if record["status"] in _NO_LOAD or record["route"].endswith("/count_tokens"):
            counts["no_load"] += record["status"] != 200
            continue
        ids = tuple(int(text[:_ID_DIGITS], 16) for text in record["prefix_hashes"])
        is_known = _has_lengths(record)
        prompt, output = (record["prompt_tokens"], record["output_tokens"]) if is_known else lengths.of(record)
        if ids and len(ids) != -(-prompt // record["block_tokens"]):
            # An estimate must fit the hashes, and of several prompts only the first has any.
            prompt, ids = (
                (prompt, ()) if is_known else (len(ids) * record["block_tokens"] - record["block_tokens"] // 2, ids)
            )
        counts.update(written=1, estimated=not is_known, without_prefix=not ids)
        yield JsonRow(round(record["time_s"] * 1000), prompt, output, ids, record["block_tokens"])


def _has_lengths(record: Fields) -> bool:
    return bool(record["prompt_tokens"] and record["output_tokens"] and not record["is_estimated"])


def _kinds_of(record: Fields) -> tuple[Hashable, ...]:
    """From the most alike to the least."""
    return (
        (record["client"], record["max_tokens"]),
        (record["client"], record["max_tokens"].bit_length(), "about"),
        record["client"],
        None,
    )
