"""Lists a model's parts. Norms, biases and routers are left out, as they weigh next to nothing."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from orchestrator.spec.checkpoint.config import Config
from orchestrator.spec.checkpoint.layers import layers_of
from orchestrator.spec.checkpoint.mixers import mixer_parts
from orchestrator.spec.checkpoint.parts import Part, Use, Weight

_VOCABULARY_PADDING = 64  # vLLM's
_TIED_BY_DEFAULT = ("gemma", "cohere", "gpt2", "gpt_bigcode", "bloom", "opt", "starcoder2", "lfm2")
_UNGATED = {"nemotron", "nemotron_h", "gpt2", "gptj", "gpt_neox", "gpt_bigcode", "starcoder2", "opt", "bloom", "mpt"}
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
