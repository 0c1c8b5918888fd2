"""The spec's keys that take one of a few words. Quick to import, for the command line."""

from enum import StrEnum
from typing import Self


class Choice(StrEnum):
    """One of a few words, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        word = str(value).strip().lower().replace("_", "-")
        return next((member for member in cls if member.lower() == word), None)


class EngineKind(Choice):
    MOCK = "mock"
    CPU = "cpu"
    GPU = "gpu"


class RouterMode(Choice):
    KV = "kv"
    ROUND_ROBIN = "round-robin"


class RouterQueue(Choice):
    SHORTEST_FIRST = "shortest-first"
    IN_ORDER = "in-order"
    NONE = "none"


class Compression(Choice):
    NONE = "none"
    FP8 = "fp8"


class DiskVolume(Choice):
    EMPTY_DIR = "emptyDir"
    HOST_PATH = "hostPath"
    CLAIM = "claim"
