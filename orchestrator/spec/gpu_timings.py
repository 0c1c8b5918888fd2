"""`simulated.gpu`: a timing profile and a KV size from NVIDIA's measurements, in `aiconfigurator-core`."""

import hashlib
import json
import logging
import os
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache
from platformdirs import user_cache_path

from orchestrator.errors import InputError
from orchestrator.spec.model import Model
from orchestrator.spec.profile import save_profile
from orchestrator.spec.shape import ModelShape
from orchestrator.spec.sizing import kv_bytes_per_token

_PACKAGE = "aiconfigurator_core"
_BACKEND = "vllm"
_STEP_TOKENS, _STEP_REQUESTS = 8192, 256  # the simulator's batch limits
_LONGEST_PROMPT = 32_768


def with_gpu_timings(name: str, model: Model) -> Model:
    """The model with what `simulated.gpu` implies. Keys that the spec sets are kept."""
    simulated = model.simulated
    if not simulated.gpu:
        return model
    place = f"models.{name}.simulated.gpu"
    if not find_spec(_PACKAGE):
        raise InputError(f"{place}: this needs trimtab's `timings` extra. In the checkout: pip install '.[timings]'")
    system = _system(place, simulated.gpu)
    source, config = _configuration(place, model)
    pools = model.pools.by_role()
    reader = next(pool for role, pool in pools.items() if role.prefills)
    writer = next(pool for role, pool in pools.items() if role.decodes)
    logging.getLogger(_PACKAGE).setLevel(logging.ERROR)
    try:
        shape = ModelShape.from_config(json.loads(config.read_bytes()))
        blocks = simulated.kv_blocks or _kv_blocks(source, system, model, writer.gpus)
        if blocks < 2:
            raise ValueError("its weights leave no room for KV; raise `gpus`")
        profile = _profile(source, config, system, model, (reader.gpus, writer.gpus), blocks * model.engine.block_size)
    except Exception as error:  # it has no common base for its errors
        raise InputError(f"{place}: no timings for {model.source} on {system}: {str(error)[:300]}") from None
    per_token = simulated.kv_bytes_per_token or kv_bytes_per_token(model, reader, shape)
    found = {"gpu": None, "profile": profile, "kv_blocks": blocks, "kv_bytes_per_token": per_token}
    return model.model_copy(update={"simulated": simulated.model_copy(update=found)})


def _system(place: str, gpu: str) -> str:
    data = Path(str(files(_PACKAGE))) / "systems" / "data"
    known = sorted(folder.name for folder in data.iterdir() if (folder / "gemm" / _BACKEND).is_dir())
    plain = gpu.strip().lower().replace("-", "_").replace(" ", "_")
    if not (system := next((name for name in (plain, f"{plain}_sxm") if name in known), None)):
        names = ", ".join(name.removesuffix("_sxm") for name in known)
        raise InputError(f"{place}: there are no timings for {gpu!r:.40}; the GPUs are {names}")
    return system


def _configuration(place: str, model: Model) -> tuple[str, Path]:
    """What to call the model so that the package does not ask the hub, and its config.json."""
    if model.folder:
        return model.source, model.folder / "config.json"
    bundled = Path(str(files(_PACKAGE))) / "model_configs" / f"{model.source.replace('/', '--')}_config.json"
    if bundled.is_file():
        return model.source, bundled
    if isinstance(cached := try_to_load_from_cache(model.source, "config.json"), str):
        return str(Path(cached).parent), Path(cached)
    raise InputError(
        f"{place}: the config.json of {model.source} is needed; run `hf download {model.source} config.json`"
    )


def _settings(model: Model, gpus: int) -> dict[str, Any]:
    fp8 = {} if model.engine.kv_cache_dtype == "auto" else {"kvcache_quant_mode": "fp8"}
    return {"tp_size": gpus, "moe_tp_size": gpus, "moe_ep_size": 1, **fp8}


def _kv_blocks(source: str, system: str, model: Model, gpus: int) -> int:
    from aiconfigurator_core.sdk.memory import estimate_num_gpu_blocks

    limits = {"max_num_tokens": _STEP_TOKENS, "max_batch_size": _STEP_REQUESTS}
    memory = {"memory_fraction_kind": "of_total", "memory_fraction_value": 0.9}
    options = {"scheduler_block_size": model.engine.block_size, **limits, **memory, **_settings(model, gpus)}
    return int(estimate_num_gpu_blocks(source, system, _BACKEND, "current", **options))


def _profile(source: str, config: Path, system: str, model: Model, gpus: tuple[int, int], kv_tokens: int) -> Path:
    from aiconfigurator_core.sdk.engine import EngineHandle

    recipe = (config.read_text(), system, gpus, kv_tokens, model.engine.kv_cache_dtype, version(_PACKAGE))
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
    path = user_cache_path("trimtab", ensure_exists=True) / f"profile-{digest}.npz"
    if not path.exists():
        reader, writer = (EngineHandle.compile(source, system, _BACKEND, **_settings(model, count)) for count in gpus)
        # The simulator takes each axis to be evenly spaced.
        prompts, contexts = np.linspace(1, _LONGEST_PROMPT, 129), np.linspace(64, _LONGEST_PROMPT, 129)
        held = np.linspace(0, kv_tokens, 48)

        def step_ms(tokens: float, context: float) -> float:
            requests = min(max(round(tokens / context), 1), _STEP_REQUESTS)
            return float(writer.predict_decode_latency(requests, max(round(tokens / requests), 1)))

        prefill_ms = np.array([reader.predict_prefill_latency(1, round(tokens)) for tokens in prompts])
        steps_ms = np.array([[step_ms(tokens, context) for context in contexts] for tokens in held])
        draft = path.with_name(f"{os.getpid()}-{path.name}")
        save_profile(draft, prompts, prefill_ms, held, contexts, steps_ms)
        draft.replace(path)
    return path
