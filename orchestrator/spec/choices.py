"""The spec's keys that take one of a few words. Quick to import, for the command line."""

from enum import StrEnum
from typing import Self

TOOL_CALL_PARSERS = (
    *("deepseek-v4", "deepseek_v3", "deepseek_v3_1", "deepseek_v3_2", "deepseek_v4", "deepseek_v41", "deepseekv4"),
    *("default", "gemma-4", "gemma4", "glm45", "glm47", "harmony", "hermes", "inkling", "jamba", "kimi-k3", "kimi_k2"),
    *("kimi_k25", "kimi_k3", "llama3_json", "minimax-m3", "minimax-m3-nom", "minimax_m2", "minimax_m3"),
    *("minimax_m3_nom", "mistral", "muse", "muse_glimmer", "nemotron_deci", "nemotron_nano", "phi4", "pythonic"),
    *("qwen25", "qwen3", "qwen3_coder"),
)
REASONING_PARSERS = (
    *("basic", "deepseek-v4", "deepseek_r1", "deepseek_v3", "deepseek_v3_1", "deepseek_v3_2", "deepseek_v4"),
    *("deepseek_v41", "deepseekv4", "gemma-4", "gemma4", "glm45", "glm47", "gpt_oss", "granite", "inkling", "kimi"),
    *("kimi-k3", "kimi_k2", "kimi_k25", "kimi_k3", "minimax-m3", "minimax_append_think", "minimax_m2", "minimax_m3"),
    *("mistral", "muse", "muse_glimmer", "nemotron3", "nemotron_deci", "nemotron_nano", "nemotron_v3", "qwen3"),
    *("qwen3_coder", "step3"),
)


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


class LocalPrefill(Choice):
    NEVER = "never"
    SHORT = "short"
    BUSY = "busy"
    BOTH = "both"


class RouterQueue(Choice):
    SHORTEST_FIRST = "shortest-first"
    IN_ORDER = "in-order"
    NONE = "none"


class SpeculationMethod(Choice):
    NGRAM = "ngram"
    MTP = "mtp"
    EAGLE3 = "eagle3"


class Priority(Choice):
    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


class Compression(Choice):
    NONE = "none"
    FP8 = "fp8"


class DiskVolume(Choice):
    EMPTY_DIR = "emptyDir"
    HOST_PATH = "hostPath"
    CLAIM = "claim"
