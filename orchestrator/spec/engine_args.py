"""Reads those of a spec's extra vLLM arguments that change what fits."""

import re
from collections.abc import Sequence

from orchestrator.spec.model import Model, Pool


def value_of(args: Sequence[str], *flags: str) -> str | None:
    """The last one counts, as in vLLM. Empty for a flag without a value."""
    found = None
    for arg, following in zip(args, [*args[1:], "-"], strict=False):
        flag, has_value, value = arg.partition("=")
        if flag.replace("_", "-") in flags:
            found = value if has_value else "" if following.startswith("-") else following
    return found


def has_flag(model: Model, pool: Pool, flag: str) -> bool:
    return value_of([*model.engine.args, *pool.args], flag) is not None


def number_of(model: Model, pool: Pool, flag: str, default: float) -> float:
    value = value_of([*model.engine.args, *pool.args], flag) or ""
    return float(value) if re.fullmatch(r"\d{0,9}\.?\d{1,9}", value) else default
