"""Lists the parts of a model that take memory: weights, KV caches and recurrent states.

Norms, biases and routers are left out, as they weigh next to nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain

from orchestrator.sizing.config import Config, Mixer, layers_of, window_tokens

_SCALE_BYTES = 4
_VOCABULARY_PADDING = 64  # vLLM's
_TIED_BY_DEFAULT = ("gemma", "cohere", "gpt2", "gpt_bigcode", "bloom", "opt", "starcoder2", "lfm2")
_UNGATED = {"nemotron", "nemotron_h", "gpt2", "gptj", "gpt_neox", "gpt_bigcode", "starcoder2", "opt", "bloom", "mpt"}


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


def mixer_parts(config: Config, index: int, mixer: Mixer) -> Iterator[Part]:
    if mixer is Mixer.RECURRENT:
        yield from _recurrent(config)
    elif config.get("compress_ratios"):
        yield from _compressed_attention(config, config["compress_ratios"][index])
    elif config.get("kv_lora_rank"):
        yield from _latent_attention(config, index)
    else:
        yield from _attention(config, index, is_sliding=mixer is Mixer.SLIDING)


def _attention(config: Config, index: int, *, is_sliding: bool) -> Iterator[Part]:
    kv_heads, own = config.kv_heads, "swa" if is_sliding else "global"
    if blocks := config.get("block_configs"):
        if not (per_group := blocks[index]["attention"]["n_heads_in_group"]):
            return
        kv_heads = config.heads // per_group
    kv_heads = config.number(f"{own}_num_key_value_heads", f"num_{own}_key_value_heads", default=kv_heads)
    key_size = config.number(f"{own}_head_dim", default=config.head_size)
    value_size = config.number(f"{own}_v_head_dim", "v_head_dim", default=key_size)
    is_gated = config.get("attn_output_gate", config.is_family("qwen3_next", "qwen3_5"))
    yield Weight("self_attn.q_proj", config.hidden * config.heads * key_size * (2 if is_gated else 1))
    yield Weight("self_attn.k_proj", config.hidden * kv_heads * key_size, max_shards=kv_heads)
    yield Weight("self_attn.v_proj", config.hidden * kv_heads * value_size, max_shards=kv_heads)
    yield Weight("self_attn.o_proj", config.hidden * config.heads * value_size)
    borrowers = config.number("num_kv_shared_layers", default=0)  # the last layers read an earlier one's KV
    if not borrowers or index < config.number("num_hidden_layers") - borrowers:
        yield KvCache(kv_heads, key_size + value_size, window_tokens(config) if is_sliding else None)


def _latent_attention(config: Config, index: int) -> Iterator[Part]:
    """MLA keeps one compressed vector for all heads, so each GPU of a rank holds a copy of it."""
    latent, rope = config.number("kv_lora_rank"), config.number("qk_rope_head_dim", default=0)
    key_size = config.number("qk_nope_head_dim", default=config.head_size)
    value_size = config.number("v_head_dim", default=key_size)
    query_rank = config.number("q_lora_rank", default=0)
    yield Weight("self_attn.q_a_proj", config.hidden * query_rank, max_shards=1)
    yield Weight("self_attn.q_b_proj", (query_rank or config.hidden) * config.heads * (key_size + rope))
    yield Weight("self_attn.kv_a_proj_with_mqa", config.hidden * (latent + rope), max_shards=1)
    yield Weight("self_attn.kv_b_proj", latent * config.heads * (key_size + value_size))
    yield Weight("self_attn.o_proj", config.hidden * config.heads * value_size)
    is_sparse, indexers = config.get("index_head_dim"), config.get("indexer_types")
    yield KvCache(1, latent + rope, fp8_extra_bytes=rope + latent // 128 * _SCALE_BYTES if is_sparse else 0)
    if is_sparse and (not indexers or indexers[index] != "shared"):
        yield from _indexer(config, 1)


def _compressed_attention(config: Config, ratio: int) -> Iterator[Part]:
    """DeepSeek V4 keeps a short window whole, and one vector for each `ratio` tokens."""
    width, query_rank = config.heads * config.head_size, config.number("q_lora_rank")
    yield Weight("self_attn.wq_a", config.hidden * (query_rank + config.head_size), max_shards=1)
    yield Weight("self_attn.wq_b", query_rank * width)
    yield Weight("self_attn.wo", config.number("o_lora_rank") * (width + config.number("o_groups") * config.hidden))
    yield KvCache(1, config.head_size, window_tokens(config))
    if ratio:
        yield KvCache(1, config.head_size / ratio)
    if ratio == 4:  # the more compressed layers attend to everything
        yield from _indexer(config, ratio)


def _indexer(config: Config, ratio: int) -> Iterator[Part]:
    """Sparse attention picks its tokens by keys of its own, in fp8."""
    size = config.number("index_head_dim")
    queries = config.number("q_lora_rank") * config.number("index_n_heads") * size
    yield Weight("self_attn.indexer.wq_b", queries + config.hidden * size, max_shards=1)
    yield KvCache(1, (size + _SCALE_BYTES) / ratio, value_bytes=1)


def _recurrent(config: Config) -> Iterator[Part]:
    """`inner` values pass through the layer, `mixed` ones through its convolution, and each has `state` in memory."""
    is_float32 = "float32" in (config.get("mamba_ssm_dtype"), config.get("mamba_ssm_cache_dtype"))
    if delta := config.get("linear_attn_config"):  # Kimi's delta attention
        heads, state, kernel = delta["num_heads"], delta["head_dim"], delta["short_conv_kernel_size"]
        inner, mixed, is_float32 = heads * state, 3 * heads * state, True
    elif heads := config.number("linear_num_key_heads", default=0):  # gated DeltaNet
        state, kernel = config.number("linear_key_head_dim"), config.number("linear_conv_kernel_dim")
        inner = config.number("linear_num_value_heads") * config.number("linear_value_head_dim")
        mixed = inner + 2 * heads * state
    elif state := config.number("ssm_state_size", "mamba_d_state", "state_size", default=0):
        heads = config.number("mamba_num_heads", "mamba_n_heads", default=0)
        expanded = config.number("mamba_expand", "expand", default=2) * config.hidden
        inner = heads * config.number("mamba_head_dim", "mamba_d_head", default=0) or expanded
        mixed = inner + 2 * config.number("n_groups", "mamba_n_groups", default=0) * state
        kernel = config.number("conv_kernel", "mamba_d_conv", default=4)
    elif kernel := config.number("conv_L_cache", default=0):  # a gated convolution alone
        inner, mixed = config.hidden, 2 * config.hidden
    else:  # plain linear attention
        heads, state, kernel = config.heads, config.head_size, 1
        inner, mixed = heads * state, 3 * heads * state
    yield Weight("linear_attn.in_proj", config.hidden * (inner + mixed))
    yield Weight("linear_attn.out_proj", config.hidden * inner)
    yield RecurrentState(heads or inner, mixed * (kernel - 1), inner * state, is_float32)


_UNGATED |= {"falcon", "phi", "apertus", "arcee"}


def parts_of(config: Config) -> Iterator[Part]:
    layers = layers_of(config)
    yield from _embeddings(config, len(layers))
    yield from _vision_tower(Config(config.get("vision_config") or {}))
    for layer in layers:
        for part in chain(
            *(mixer_parts(config, layer.number, mixer) for mixer in layer.mixers),
            _mlp(config, "mlp", _dense_width(config, layer.number)) if layer.has_mlp else (),
            _experts(config) if layer.has_experts else (),
        ):
            yield replace(part, name=f"layers.{layer.number}.{part.name}") if isinstance(part, Weight) else part


def _embeddings(config: Config, layers: int) -> Iterator[Weight]:
    vocabulary = config.number("vocab_size", "padded_vocab_size", default=0)
    table, padded = config.hidden * vocabulary, math.ceil(vocabulary / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    per_layer = math.prod(config.number(f"{size}_size_per_layer_input", default=0) for size in ("vocab", "hidden"))
    yield Weight("embed_tokens", table + layers * per_layer, Use.OTHER, width=padded)
    if not config.get("tie_word_embeddings", config.is_family(*_TIED_BY_DEFAULT)):
        yield Weight("lm_head", table, Use.OTHER)


def _vision_tower(tower: Config) -> Iterator[Weight]:
    hidden = tower.number("embed_dim", "vt_hidden_size", "hidden_size", default=0)
    width = tower.number("intermediate_size", "vt_intermediate_size", default=4 * hidden)
    depth = tower.number("depth", "num_hidden_layers", "vt_num_hidden_layers", default=0)
    yield Weight("visual", depth * hidden * (4 * hidden + 2 * width), Use.OTHER)


def _dense_width(config: Config, index: int) -> int:
    if blocks := config.get("block_configs"):
        return math.ceil(int(2 * (blocks[index]["ffn"]["ffn_mult"] or 0) * config.hidden / 3) / 256) * 256
    if isinstance(widths := config.get("intermediate_size"), list):
        return int(widths[index])
    names = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "ffn_hidden_size", "ffn_dim")
    return config.number(*names, "n_inner", default=4 * config.hidden)


def _projections(config: Config) -> list[str]:
    return ["up_proj", "down_proj", *([] if config.get("model_type") in _UNGATED else ["gate_proj"])]


def _mlp(config: Config, name: str, width: int) -> Iterator[Weight]:
    return (Weight(f"{name}.{projection}", config.hidden * width, width=width) for projection in _projections(config))


def _experts(config: Config) -> Iterator[Weight]:
    width = config.number("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    latent = config.number("moe_latent_size", "routed_expert_hidden_size", default=0)
    block = "moe" if config.get("enable_moe_block") else "mlp"
    parameters = config.experts * (latent or config.hidden) * width
    for projection in _projections(config):
        yield Weight(f"{block}.experts.0.{projection}", parameters, Use.EXPERTS, width=width)
    yield Weight("mlp.latent_proj", 2 * config.hidden * latent, max_shards=1)
    shared = config.number("n_shared_experts", "num_shared_experts", default=int(config.is_family("llama4")))
    stated = ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
    yield from _mlp(config, "mlp.shared_experts", config.number(*stated, "share_expert_dim", default=shared * width))
