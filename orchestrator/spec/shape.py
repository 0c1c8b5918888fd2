"""What a model's files say about its memory."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.spec.checkpoint.architecture import parts_of
from orchestrator.spec.checkpoint.config import Config
from orchestrator.spec.checkpoint.files import local_config, read_config, stored_bytes
from orchestrator.spec.checkpoint.layers import layers_of
from orchestrator.spec.checkpoint.parts import KvCache, RecurrentState, Weight
from orchestrator.spec.checkpoint.quantization import has_fp8_kv, quantized
from orchestrator.spec.engine_args import value_of
from orchestrator.spec.model import Model


@dataclass(frozen=True)
class ModelShape:
    layers: int
    attention_heads: int
    kv_heads: int
    kv_values_per_head: int  # per layer and token, keys and values together
    parameters: int  # an estimate
    context_tokens: int | None
    # Left out, these describe a dense model in the engine's `dtype`, whose layers are all alike.
    weights: tuple[Weight, ...] = ()
    caches: tuple[KvCache, ...] = ()
    states: tuple[RecurrentState, ...] = ()
    experts: int = 0
    is_latent: bool = False
    has_fp8_kv: bool = False
    has_unusual_attention: bool = False  # sinks, or images whose tokens all see each other; few backends have these
    quantization: str | None = None
    is_weighed: bool = True  # False if the quantization is of an unknown kind, and the checkpoint is not at hand

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", self.weights or (Weight("model", self.parameters),))
        alike = (KvCache(self.kv_heads, self.kv_values_per_head),) * self.layers
        object.__setattr__(self, "caches", self.caches or alike)

    @classmethod
    def from_config(cls, outer: dict[str, Any]) -> "ModelShape":
        config = Config.of_language_model(outer)
        parts = list(parts_of(config))
        plain = [part for part in parts if isinstance(part, Weight) and part.parameters]
        caches = tuple(part for part in parts if isinstance(part, KvCache))
        weights = quantized(plain, config)
        return cls(
            layers=len(layers_of(config)),
            attention_heads=config.heads,
            kv_heads=caches[0].heads,
            kv_values_per_head=round(caches[0].values_per_head),
            parameters=sum(weight.parameters for weight in plain),
            context_tokens=config.context_tokens,
            weights=tuple(weights or plain),
            caches=caches,
            states=tuple(part for part in parts if isinstance(part, RecurrentState)),
            experts=config.experts,
            is_latent=bool(config.get("kv_lora_rank") or config.get("compress_ratios")),
            has_fp8_kv=has_fp8_kv(config),
            has_unusual_attention=_has_unusual_attention(outer),
            quantization=(config.get("quantization_config") or {}).get("quant_method"),
            is_weighed=weights is not None,
        )

    def weight_bytes(self, value_bytes: int = 2) -> int:
        return round(sum(weight.parameters * (weight.bits or 8 * value_bytes) for weight in self.weights) / 8)


def _has_unusual_attention(config: dict[str, Any]) -> bool:
    kind, text = str(config.get("model_type")), config | (config.get("text_config") or {})
    has_sinks = kind == "gpt_oss" or any("sink" in key and value for key, value in text.items())
    is_prefix_lm = "vision_config" in config and re.search("gemma|molmo|bagel|moondream", kind)
    return bool(has_sinks or is_prefix_lm or config.get("is_mm_prefix_lm"))


def find_shape(model: Model) -> ModelShape | None:
    """The model's shape, or None if its configuration is out of reach or of a kind that we cannot size."""
    try:
        return _as_served(model, config) if (config := read_config(model)) else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, re.error):
        return None


def _as_served(model: Model, config: dict[str, Any]) -> ModelShape:
    stored = shape = ModelShape.from_config(config)
    changes = json.loads(value_of(model.engine.args, "--hf-overrides") or "{}")
    if (method := value_of(model.engine.args, "--quantization")) and not stored.quantization:
        changes["quantization_config"] = {"quant_method": method}
    if changes:
        nested = {key: config[key] | value for key, value in changes.items() if isinstance(config.get(key), dict)}
        shape = ModelShape.from_config(config | changes | nested)
    if not (path := local_config(model)) or not (measured := stored_bytes(path.parent, stored.layers)):
        return shape
    # The checkpoint has the true size; the configuration still tells how it is spread over GPUs.
    error = measured / stored.weight_bytes()
    weights = tuple(replace(weight, parameters=round(weight.parameters * error)) for weight in shape.weights)
    return replace(shape, weights=weights, is_weighed=shape.is_weighed or not stored.is_weighed)
