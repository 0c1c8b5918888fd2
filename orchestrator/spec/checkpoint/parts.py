"""The things in a model that take memory."""

from dataclasses import dataclass
from enum import Enum, auto


class Use(Enum):
    LINEAR = auto()
    EXPERTS = auto()  # routed; spread over all of a worker's GPUs, with or without expert parallelism
    OTHER = auto()  # quantized only where a checkpoint names it


@dataclass(frozen=True)
class Weight:
    name: str  # as in a checkpoint of the Llama kind, without the leading `model.`
    parameters: int
    use: Use = Use.LINEAR
    max_shards: int | None = None  # beyond this tensor parallelism, GPUs hold copies
    width: int | None = None  # of the side that is cut into equal shards, unless that is by heads
    bits: float | None = None  # per parameter, scales included; None for the engine's `dtype`


@dataclass(frozen=True)
class KvCache:
    """What one layer keeps for each token."""

    heads: int
    values_per_head: float  # keys and values together
    window_tokens: int | None = None
    value_bytes: int | None = None  # None for the engine's `kvCacheDtype`
    fp8_extra_bytes: int = 0  # per head, for scales and for values that stay in 16 bits


@dataclass(frozen=True)
class RecurrentState:
    """What one Mamba or linear-attention layer keeps for each request, however long."""

    heads: int
    conv_values: int
    state_values: int
    is_float32: bool = False


Part = Weight | KvCache | RecurrentState
