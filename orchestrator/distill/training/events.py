"""What a task tells the command that started it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MARK = "trimtab-event "


class Refusal(Exception):
    """The input is at fault."""


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def tell(**event: object) -> None:
    if is_first_process():
        print(f"\n{MARK}{json.dumps(event)}", flush=True)


def read_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as lines:
        yield from map(json.loads, lines)
