"""Sizes, durations and shares, as Kubernetes and people write them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

MIB = 2**20
GIB = 2**30

_NUMBER = r"\d+(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(i?))?b?")
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_MAX_QUANTITY = 40


def _spelling(value: object) -> str:
    text = str(value).strip().lower()
    return text if len(text) <= _MAX_QUANTITY else ""


def parse_size(value: object) -> int:
    match = _SIZE.fullmatch(_spelling(value))
    if not match:
        raise ValueError(f"{value!r:.60} is not a size; write it like 96Gi, 8 GiB or 1.5TB")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return round(float(number) * int((1024 if binary else 1000) ** power))


def parse_duration(value: object) -> float:
    text = _spelling(value)
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{value!r:.60} is not a duration; give it a unit, like 50ms, 2s or 1m30s")
    return round(sum(float(number) * _SECONDS[unit] for number, unit in parts), 9)


def _parse_share(value: object) -> object:
    match = re.fullmatch(rf"({_NUMBER})\s*%", _spelling(value))
    return float(match[1]) / 100 if match else value


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} TiB"


Bytes = Annotated[int, Field(gt=0), BeforeValidator(parse_size), WithJsonSchema({"type": ["string", "integer"]})]
Seconds = Annotated[
    float,
    BeforeValidator(parse_duration),
    PlainSerializer(lambda seconds: f"{seconds}s"),
    WithJsonSchema({"type": "string"}),
]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
Share = Annotated[
    float, Field(gt=0, lt=1), BeforeValidator(_parse_share), WithJsonSchema({"type": ["number", "string"]})
]
Weight = Annotated[
    float, Field(ge=0, le=1), BeforeValidator(_parse_share), WithJsonSchema({"type": ["number", "string"]})
]
