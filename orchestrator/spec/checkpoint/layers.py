"""What each layer of a model is made of."""

from enum import Enum, auto
from typing import NamedTuple

from orchestrator.spec.checkpoint.config import Config

_MAX_LAYERS = 1000
_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# Every so-manieth layer sees the whole context, in families whose configuration need not say so.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "llama4": 4}


class Mixer(Enum):
    FULL = auto()
    SLIDING = auto()
    RECURRENT = auto()


class Layer(NamedTuple):
    number: int
    mixers: tuple[Mixer, ...]
    has_mlp: bool
    has_experts: bool


def layers_of(config: Config) -> list[Layer]:
    if config.is_family("nemotron_h") or config.get("hybrid_override_pattern"):  # a layer is one block, not two
        blocks = config.get("layers_block_type") or [_BLOCKS[sign] for sign in config["hybrid_override_pattern"]]
        return [
            Layer(index, () if block in ("mlp", "moe") else _named(block), block == "mlp", block == "moe")
            for index, block in enumerate(blocks)
        ]
    count = config.number("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if count > _MAX_LAYERS:
        raise ValueError(f"{count} layers")
    sparse = [_has_experts(config, index) for index in range(count)]
    beside_experts = bool(config.get("enable_moe_block"))
    return [
        Layer(index, _mixers(config, index), beside_experts or not sparse[index], sparse[index])
        for index in range(count)
    ]


def window_tokens(config: Config) -> int | None:
    if not config.get("use_sliding_window", True):
        return None
    return config.number("sliding_window", "attention_chunk_size", default=0) or None


def _named(kind: str) -> tuple[Mixer, ...]:
    if kind == "hybrid":
        return Mixer.FULL, Mixer.RECURRENT
    if any(word in kind for word in ("mamba", "linear", "conv", "recurrent")):
        return (Mixer.RECURRENT,)
    return (Mixer.SLIDING,) if "sliding" in kind or "chunked" in kind else (Mixer.FULL,)


def _mixers(config: Config, index: int) -> tuple[Mixer, ...]:
    if config.is_family("falcon_h1"):
        return _named("hybrid")
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return _named(kinds[index])
    if _is_recurrent(config, index):
        return (Mixer.RECURRENT,)
    return (Mixer.SLIDING,) if window_tokens(config) and _slides(config, index) else (Mixer.FULL,)


def _is_recurrent(config: Config, index: int) -> bool:
    if linear := config.get("linear_attn_config"):
        return index + 1 in linear["kda_layers"]
    if attending := config.get("attn_layer_indices") or config.get("full_attn_idxs"):
        return index not in attending
    if kinds := config.get("attn_type_list"):
        return not kinds[index]
    if period := config.number("attn_layer_period", default=0):
        return index % period != config.number("attn_layer_offset", default=0)
    return bool((index + 1) % config.number("full_attention_interval", default=1))


def _slides(config: Config, index: int) -> bool:
    if pattern := config.get("hybrid_layer_pattern"):
        return bool(pattern[index])
    usual = next((every for family, every in _FULL_EVERY.items() if config.is_family(family)), 0)
    if every := config.get("sliding_window_pattern") or usual:
        return every[index % len(every)] == "L" if isinstance(every, str) else bool((index + 1) % every)
    return index >= config.number("max_window_layers", default=0)


def _has_experts(config: Config, index: int) -> bool:
    if not config.experts or index in (config.get("mlp_only_layers") or ()):
        return False
    if isinstance(kinds := config.get("mlp_layer_types") or config.get("moe_layer_freq"), list):
        return kinds[index] not in (0, "dense")
    period = config.number("moe_layer_freq", "expert_layer_period", default=1)
    return (
        index >= config.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
        and index % period == config.number("expert_layer_offset", default=0)
        and (index + 1) % config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
    )
