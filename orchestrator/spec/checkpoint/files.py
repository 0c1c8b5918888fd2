"""Finds a model's `config.json`, and weighs the checkpoint beside it."""

import json
import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open

from orchestrator.spec.model import Model
from orchestrator.worker import registry, s3
from orchestrator.worker.download import is_on_hub, split_commit

_TIMEOUT_S = 3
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
    if registry.is_in_registry(model.source):  # which gives all of a model's files or none
        return None
    fetch = _from_store if model.source.startswith(s3.SCHEME) else _from_hub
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
        return f"its {_CONFIG} is not JSON ({error}); mend it, or download it again"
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
    except s3.StoreError:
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
