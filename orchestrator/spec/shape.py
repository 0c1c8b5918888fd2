"""What a model's `config.json` says about its memory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from orchestrator.spec.model import Model

_HUB_TIMEOUT_S = 3


@dataclass(frozen=True)
class ModelShape:
    layers: int
    attention_heads: int
    kv_heads: int
    kv_values_per_head: int  # per layer and token, keys and values together
    parameters: int  # an estimate
    context_tokens: int | None

    @classmethod
    def from_config(cls, outer: dict[str, Any]) -> "ModelShape":
        config = outer | outer.get("text_config", {})
        layers, hidden = int(config["num_hidden_layers"]), int(config["hidden_size"])
        heads = int(config["num_attention_heads"])
        head_size = int(config.get("head_dim") or hidden // heads)
        kv_heads, kv_values = int(config.get("num_key_value_heads") or heads), 2 * head_size
        if latent := config.get("kv_lora_rank"):  # latent attention keeps one compressed vector
            kv_heads, kv_values = 1, latent + config.get("qk_rope_head_dim", 0)
        experts = config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts") or 1
        width = config.get("moe_intermediate_size") or config.get("intermediate_size") or 4 * hidden
        per_layer = hidden * (2 * heads * head_size + kv_heads * kv_values + 3 * width * experts)
        return cls(
            layers=layers,
            attention_heads=heads,
            kv_heads=kv_heads,
            kv_values_per_head=kv_values,
            parameters=layers * per_layer + 2 * hidden * config.get("vocab_size", 0),
            context_tokens=config.get("max_position_embeddings"),
        )


def find_shape(model: Model) -> ModelShape | None:
    """The model's shape, or None if its configuration is out of reach or of a kind that we cannot size."""
    try:
        return ModelShape.from_config(json.loads(_read_config(model)))
    except (OSError, httpx.HTTPError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
        return None


def _read_config(model: Model) -> bytes:
    if model.folder:
        return (model.folder / "config.json").read_bytes()
    cached = try_to_load_from_cache(model.source, "config.json")
    if isinstance(cached, str):
        return Path(cached).read_bytes()
    # One short attempt: the hub client's own download retries for half a minute when offline.
    url = hf_hub_url(model.source, "config.json")
    response = get_session().get(url, headers=build_hf_headers(), timeout=_HUB_TIMEOUT_S, follow_redirects=True)
    return response.raise_for_status().content
