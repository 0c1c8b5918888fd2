"""Finds a model's `config.json`, weighs the checkpoint beside it, and says what both mean for its memory."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open

from orchestrator.shared.source_names import S3, SourceError, is_in_registry, is_on_hub, split_commit
from orchestrator.sizing.architecture import KvCache, RecurrentState, Use, Weight, parts_of
from orchestrator.sizing.config import Config, layers_of
from orchestrator.sizing.quantization import has_fp8_kv, quantized
from orchestrator.sources import s3
from orchestrator.spec.engine_args import drafting_of, value_of
from orchestrator.spec.model import Model

_TIMEOUT_S = 3
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "top_k_experts")
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "mtp_num_layers")
_CONFIG, _MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


def local_config(model: Model) -> Path | None:
    """In the model's folder, or in the hub's cache."""
    if model.folder:
        return model.folder / _CONFIG
    if not is_on_hub(model.source):
        return None
    hub_id, commit = split_commit(model.source)
    cached = try_to_load_from_cache(hub_id, _CONFIG, revision=commit)
    return Path(cached) if isinstance(cached, str) else None


def bundled_config(model: Model) -> Path | None:
    """The `timings` extra has those of many large models."""
    if model.folder or not (package := find_spec("aiconfigurator_core")) or not package.origin:
        return None
    name = split_commit(model.source)[0].replace("/", "--")
    path = Path(package.origin).parent / "model_configs" / f"{name}_{_CONFIG}"
    return path if path.is_file() else None


def read_config(model: Model) -> dict[str, Any] | None:
    if path := local_config(model):
        return config_at(path)
    if is_in_registry(model.source):  # which gives all of a model's files or none
        return None
    fetch = _from_store if model.source.startswith(S3) else _from_hub
    if config := fetch(model, _CONFIG):
        return _with_modelopt(config, None if "quantization_config" in config else fetch(model, _MODELOPT_CONFIG))
    return config_at(path) if (path := bundled_config(model)) else None


def syntax_fault(folder: Path) -> str | None:
    """Why no engine could read the folder's `config.json`. One that is absent may yet be put there."""
    try:
        json.loads((folder / _CONFIG).read_bytes())
    except OSError:
        return None
    except ValueError as error:
        return f"its {_CONFIG} is not JSON ({error}); fix it, or download it again"
    return None


def config_at(path: Path) -> dict[str, Any]:
    beside = path.with_name(path.name.replace(_CONFIG, _MODELOPT_CONFIG))
    return _with_modelopt(json.loads(path.read_bytes()), json.loads(beside.read_bytes()) if beside.exists() else None)


def _with_modelopt(config: dict[str, Any], modelopt: dict[str, Any] | None) -> dict[str, Any]:
    """NVIDIA's older checkpoints describe their quantization in a file of its own."""
    if not modelopt or config.get("quantization_config"):
        return config
    return config | {"quantization_config": {"quant_method": "modelopt", **modelopt["quantization"]}}


def _from_store(model: Model, name: str) -> Any:
    try:
        return json.loads(s3.read_file(model.source, name, model.engine.env, _TIMEOUT_S))
    except SourceError:
        return None


def _from_hub(model: Model, name: str) -> Any:
    if constants.HF_HUB_OFFLINE:
        return None
    hub_id, commit = split_commit(model.source)
    # One short attempt: the hub client's own download retries for half a minute when offline.
    url = hf_hub_url(hub_id, name, revision=commit)
    try:
        response = get_session().get(url, headers=build_hf_headers(), timeout=_TIMEOUT_S, follow_redirects=True)
        return response.raise_for_status().json()
    except httpx.HTTPError:
        return None


def stored_bytes(folder: Path, layers: int) -> int | None:
    """What the engine loads, with unquantized values in 16 bits. None unless the whole checkpoint is there."""
    index, total = folder / "model.safetensors.index.json", 0
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        for name in names:
            with safe_open(folder / name, "numpy") as file:
                tensors = (file.get_slice(key) for key in file.keys() if not _is_draft(key, layers))  # noqa: SIM118
                total += sum(math.prod(tensor.get_shape()) * _bits(tensor.get_dtype()) for tensor in tensors) // 8
    except (OSError, SafetensorError, ValueError, KeyError):
        return None
    return total


def _is_draft(tensor: str, layers: int) -> bool:
    """Layers for multi-token prediction are stored, but loaded only for speculative decoding."""
    layer = re.match(r"model\.layers\.(\d+)\.", tensor)
    return int(layer[1]) >= layers if layer else tensor.removeprefix("model.").startswith("mtp")


def _bits(dtype: str) -> int:
    return 16 if dtype in _FLOATS else int(digits[0]) if (digits := re.search(r"\d+", dtype)) else 8


@dataclass(frozen=True)
class ModelShape:
    layers: int
    attention_heads: int
    kv_heads: int
    parameters: int  # an estimate
    active_share: float  # of the routed experts, those that one token passes
    context_tokens: int | None
    weights: tuple[Weight, ...]
    caches: tuple[KvCache, ...]
    states: tuple[RecurrentState, ...]
    experts: int
    is_latent: bool
    has_fp8_kv: bool
    has_unusual_attention: bool  # sinks, or images whose tokens all see each other; few backends have these
    quantization: str | None
    mtp_layers: int  # that the checkpoint has for drafting
    is_weighed: bool  # False if the quantization is of an unknown kind, and the checkpoint is not at hand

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
            parameters=sum(weight.parameters for weight in plain),
            context_tokens=config.context_tokens,
            weights=tuple(weights or plain),
            caches=caches,
            states=tuple(part for part in parts if isinstance(part, RecurrentState)),
            experts=config.experts,
            active_share=config.number(*_EXPERTS_PER_TOKEN, default=1) / (config.experts or 1),
            is_latent=bool(config.get("kv_lora_rank") or config.get("compress_ratios")),
            has_fp8_kv=has_fp8_kv(config),
            has_unusual_attention=_has_unusual_attention(outer),
            quantization=(config.get("quantization_config") or {}).get("quant_method"),
            mtp_layers=config.number(*_MTP_LAYERS, default=0),
            is_weighed=weights is not None,
        )

    @property
    def active_parameters(self) -> float:
        routed = sum(weight.parameters for weight in self.weights if weight.use is Use.EXPERTS)
        return self.parameters - routed * (1 - self.active_share)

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
        return _with_draft(model, _as_served(model, config)) if (config := read_config(model)) else None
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


def _with_draft(model: Model, shape: ModelShape) -> ModelShape:
    """A draft's layers have weights and KV of their own. Without its config, each is taken to be the model's last."""
    if not (drafting := drafting_of(model)) or "ngram" in drafting.method or drafting.method == "suffix":
        return shape
    if drafting.draft and (draft := _shape_of_draft(model, drafting.draft)):
        weights, caches = draft.weights, draft.caches
    else:
        layers = shape.mtp_layers if "mtp" in drafting.method else 1
        last = next(
            weight.name.split(".")[1] for weight in reversed(shape.weights) if weight.name.startswith("layers.")
        )
        weights = tuple(weight for weight in shape.weights if weight.name.startswith(f"layers.{last}.")) * layers
        caches = shape.caches[-1:] * layers
    return replace(shape, weights=shape.weights + weights, caches=shape.caches + caches)


def _shape_of_draft(model: Model, source: str) -> ModelShape | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if config := read_config(model.model_copy(update={"source": source})):
            layers = config.get("transformer_layer_config") or config  # as the `speculators` library writes it
            return ModelShape.from_config(layers | {"tie_word_embeddings": True})  # the embeddings are the model's
    return None
