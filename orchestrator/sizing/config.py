"""Reads a `config.json`, in which each family of models has its own names for the same things, into its layers."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")
_MAX_LAYERS = 1000
_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# Every so-manieth layer sees the whole context, in families whose configuration need not say so.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "llama4": 4}


class Config(dict[str, Any]):
    @classmethod
    def of_language_model(cls, outer: Mapping[str, Any]) -> "Config":
        config = cls(outer)
        for section in _LANGUAGE_MODEL:
            config.update({key: value for key, value in (config.get(section) or {}).items() if value is not None})
        return config

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of these keys that is set."""
        value = next((self[name] for name in names if self.get(name)), default)
        if value is None or int(value) < 0:
            raise ValueError(f"no usable {names[0]}")
        return int(value)

    def is_family(self, *beginnings: str) -> bool:
        return str(self.get("model_type")).startswith(beginnings)

    @property
    def hidden(self) -> int:
        return self.number("hidden_size", "n_embd", "n_embed", "d_model")

    @property
    def heads(self) -> int:
        return self.number("num_attention_heads", "n_head", "n_heads")

    @property
    def kv_heads(self) -> int:
        if self.get("multi_query") and not self.get("new_decoder_architecture"):
            return 1
        return self.number("num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=self.heads)

    @property
    def head_size(self) -> int:
        return self.number("head_dim", "attention_head_dim", "kv_channels", default=self.hidden // self.heads)

    @property
    def experts(self) -> int:
        """Routed ones. 0 in a dense model."""
        count = self.number("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", default=0)
        return count if count > 1 else 0

    @property
    def context_tokens(self) -> int | None:
        return self.number("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", default=0) or None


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
