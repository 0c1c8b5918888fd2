"""Items with their Semantic IDs, as a folder. A code once given is never changed."""

import csv
import fcntl
import io
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from orchestrator.distill.items import Item
from orchestrator.errors import InputError, TrimtabError

WEIGHTS, _CATALOGUE, _IDS = "quantizer.safetensors", "catalogue.json", "ids.csv"
LEVELS = 3
CODE = re.compile(r"<a_\d{1,9}>(?:<[b-d]_\d{1,9}>){0,3}")
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]+$)")


class Fit(Struct):
    id_column: str
    text_columns: list[str]
    codebook_size: int
    encoder: str | None = None  # none if the embeddings were given
    encoder_commit: str | None = None


class _Stored(Struct):
    fit: Fit
    items: list[Item]
    format: Literal[1] = 1


@dataclass
class Catalogue:
    folder: Path
    fit: Fit
    items: list[Item]

    @classmethod
    def load(cls, folder: Path) -> "Catalogue":
        try:
            stored = msgspec.json.decode((folder / _CATALOGUE).read_bytes(), type=_Stored)
        except (OSError, msgspec.DecodeError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"{folder} is no folder of `semantic-ids fit`: {_CATALOGUE}: {cause}") from None
        return cls(folder, stored.fit, stored.items)

    def add(self, items: Sequence[Item], levels: Iterable[Sequence[int]]) -> None:
        """An item that the quantizer cannot tell from an earlier one gets one more token, which counts."""
        taken = Counter(item.code.partition("<d_")[0] for item in self.items)
        for item, indexes in zip(items, levels, strict=True):
            stem = "".join(_token(level, index) for level, index in enumerate(indexes))
            item.code = stem + (_token(LEVELS, taken[stem]) if taken[stem] else "")
            taken[stem] += 1
        self.items += items

    def save(self) -> None:
        for name, content in (
            (_CATALOGUE, msgspec.json.encode(_Stored(self.fit, self.items))),
            (_IDS, as_csv(self.items).encode()),
        ):
            (draft := self.folder / f".{name}").write_bytes(content)
            draft.replace(self.folder / name)

    def tokens(self) -> dict[str, list[str]]:
        """All that an item has, or a new one is likely to get, with the labels of the items that have each."""
        labels = defaultdict[str, list[str]](list)
        for item in self.items:
            for token in re.findall("<.*?>", item.code):
                labels[token].append(item.label)
        every = (_token(level, index) for level in range(LEVELS + 1) for index in range(self.fit.codebook_size))
        return {token: labels[token] for token in [*every, *labels]}


def has_catalogue(folder: Path) -> bool:
    return (folder / _CATALOGUE).exists()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Two runs at once would give one code twice."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        raise TrimtabError(f"Another run is writing {folder}") from None
    except OSError as error:
        raise TrimtabError(f"Cannot write {error.filename or folder}: {error.strerror}") from None


def as_csv(items: Iterable[Item]) -> str:
    """An id that a spreadsheet would run gets an apostrophe before it."""
    rows = csv.writer(text := io.StringIO(), lineterminator="\n")
    rows.writerow(["id", "code"])
    rows.writerows(("'" * bool(_FORMULA.match(item.id)) + item.id, item.code) for item in items)
    return text.getvalue()


def _token(level: int, index: int) -> str:
    return f"<{string.ascii_lowercase[level]}_{index}>"
