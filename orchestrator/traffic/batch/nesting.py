"""One limit on the depth of a job's JSON. What Python can just read, it could fail to write or validate later."""

from typing import Any

DEEPEST_NESTING = 64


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
