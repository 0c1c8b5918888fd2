"""Gives a simulated model its step times and KV size: from its profile, or from NVIDIA's measurements of its GPU."""

import hashlib
import logging
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from platformdirs import user_cache_path

from orchestrator.errors import InputError
from orchestrator.shared.source_names import is_on_hub, split_commit
from orchestrator.sizing.footprint import gpu_of, names_a_gpu
from orchestrator.sizing.profile import Profile, read_profile
from orchestrator.sizing.shape import ModelShape, bundled_config, config_at, local_config
from orchestrator.sizing.speculation import accept_rates
from orchestrator.spec.engine_args import drafting_of, value_of
from orchestrator.spec.gpus import GPUS
from orchestrator.spec.model import Model
from orchestrator.spec.pool import Pool, TimedPool

_PACKAGE = "aiconfigurator_core"
_BACKEND = "vllm"
_STEP_TOKENS, _STEP_REQUESTS = 8192, 256  # the simulator's batch limits
_MAX_PROMPT = 32_768
Settings = dict[str, Any]  # how the package is told of one pool's workers
_DRAFT_LAYERS = 2  # of the model's, that one drafted token takes as long as: the draft's own layer, and its head


class _Drafts(NamedTuple):
    tokens: int
    step_share: float  # that drafting them adds to a step


def with_gpu_timings(name: str, model: Model) -> Model:
    """The model with what its pools' `gpu`, or `simulated.gpu`, implies. Keys that the spec sets are kept."""
    simulated, pools = model.simulated, model.pools.by_role()
    if not names_a_gpu(model):
        return model
    keys = {role: f"pools.{role}.gpu" if pool.gpu else "simulated.gpu" for role, pool in pools.items()}
    place = f"models.{name}.{min(keys.values())}"
    if not find_spec(_PACKAGE):
        raise InputError(f"{place}: this needs trimtab's `timings` extra. In the checkout: pip install '.[timings]'")
    systems = {role: _system(f"models.{name}.{keys[role]}", model, pool) for role, pool in pools.items()}
    source, config = _configuration(place, model)
    prefill = next(role for role in pools if role.prefills)
    decode = next(role for role in pools if role.decodes)
    logging.getLogger(_PACKAGE).setLevel(logging.ERROR)
    try:
        shape = ModelShape.from_config(config_at(config))
        settings = {role: _settings(model, pool, shape) | systems[role] for role, pool in pools.items()}
        blocks = {role: _kv_blocks(source, model, pool, settings[role]) for role, pool in pools.items()}
        profile = _profile(
            source,
            config,
            settings[prefill],
            settings[decode],
            blocks[decode] * model.engine.block_size,
            _drafts(model, shape),
        )
    except Exception as error:  # it has no common base for its errors
        gpus = " and ".join(dict.fromkeys(gpu_of(model, pool).name for pool in pools.values()))
        fix = "Raise `gpus` if memory is short, or give your own timings as simulated.profile"
        raise InputError(f"{place}: no timings for {model.source} on {gpus}: {str(error)[:300]}. {fix}") from None
    timed = {role.value: TimedPool.of(pool, pool.gpu or simulated.gpu, blocks[role]) for role, pool in pools.items()}
    found = simulated.model_copy(update={"gpu": None, "profile": profile})
    return model.model_copy(update={"simulated": found, "pools": model.pools.model_copy(update=timed)})


def _system(place: str, model: Model, pool: Pool) -> Settings:
    gpu = gpu_of(model, pool)
    if not gpu.system:
        known = ", ".join(name for name, other in GPUS.items() if other.system)
        raise InputError(f"{place}: there are no timings for {gpu.name}; name one of {known}, or set simulated.profile")
    return {"system": gpu.system}


def _configuration(place: str, model: Model) -> tuple[str, Path]:
    """What to call the model so that the package does not ask the hub, and its config.json."""
    hub_id, commit = split_commit(model.source)
    if bundled := bundled_config(model):
        return offline_name(hub_id, bundled), bundled
    if local := local_config(model):
        return str(local.parent), local
    if not is_on_hub(model.source):
        raise InputError(f"{place}: copy the config.json of {model.source} to a folder, and name that as the source")
    command = f"hf download {hub_id} config.json" + (f" --revision {commit}" if commit else "")
    raise InputError(f"{place}: the config.json of {model.source} is needed; run `{command}`")


def offline_name(hub_id: str, bundled: Path) -> str:
    """The package asks the hub even for some of the models that it bundles, unless it is given a folder."""
    from aiconfigurator_core.sdk.common import DefaultHFModels

    if hub_id in DefaultHFModels:
        return hub_id
    folder = user_cache_path("trimtab") / f"configs-{version(_PACKAGE)}" / hub_id
    folder.mkdir(parents=True, exist_ok=True)
    for path in bundled.parent.glob(bundled.name.replace("config.json", "*")):
        shutil.copyfile(path, folder / path.name.removeprefix(bundled.name.removesuffix("config.json")))
    return str(folder)


def _settings(model: Model, pool: Pool, shape: ModelShape) -> Settings:
    ranks = pool.data_parallel if shape.experts else 1  # a dense model's ranks share nothing
    devices = pool.tensor_parallel * ranks
    settings: Settings = {"backend": _BACKEND, "tp_size": pool.tensor_parallel, "attention_dp_size": ranks}
    settings["moe_tp_size"], settings["moe_ep_size"] = (1, devices) if pool.expert_parallel else (devices, 1)
    if pool.pipeline_parallel > 1:
        settings["pp_size"] = pool.pipeline_parallel
    if model.engine.kv_cache_dtype != "auto":
        settings["kvcache_quant_mode"] = "fp8"
    if not shape.quantization and (value_of(model.engine.args, "--quantization") or "").startswith("fp8"):
        settings |= {"gemm_quant_mode": "fp8", "moe_quant_mode": "fp8"}
    return settings


def _kv_blocks(source: str, model: Model, pool: Pool, settings: Settings) -> int:
    """Per rank."""
    from aiconfigurator_core.sdk.memory import estimate_num_gpu_blocks

    if stated := model.simulated.kv_blocks:
        return stated // pool.data_parallel
    limits = {"max_num_tokens": _STEP_TOKENS, "max_batch_size": _STEP_REQUESTS}
    memory = {"memory_fraction_kind": "of_total", "memory_fraction_value": 0.9}
    options: Settings = settings | limits | memory | {"scheduler_block_size": model.engine.block_size}
    if (blocks := int(estimate_num_gpu_blocks(source, backend_version="current", **options))) < 2:
        raise ValueError("its weights leave no room for KV")
    return blocks


def _drafts(model: Model, shape: ModelShape) -> _Drafts:
    tokens, drafting = len(accept_rates(model)), drafting_of(model)
    has_layers = drafting and "ngram" not in drafting.method
    return _Drafts(tokens, tokens * _DRAFT_LAYERS / shape.layers if has_layers else 0)


def _profile(
    source: str, config: Path, prefill_settings: Settings, decode_settings: Settings, kv_tokens: int, drafts: _Drafts
) -> Path:
    from aiconfigurator_core.sdk.engine import EngineHandle

    inputs = (
        config_at(config),
        prefill_settings,
        decode_settings,
        kv_tokens,
        version(_PACKAGE),
        *(drafts if drafts.tokens else ()),
    )
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    path = user_cache_path("trimtab", ensure_exists=True) / f"profile-{digest}.npz"
    if not path.exists():
        prefill = EngineHandle.compile(source, **prefill_settings)
        decode = prefill if decode_settings == prefill_settings else EngineHandle.compile(source, **decode_settings)
        prompts, contexts = np.linspace(1, _MAX_PROMPT, 129), np.linspace(64, _MAX_PROMPT, 129)
        held = np.linspace(0, kv_tokens, 48)

        def step_ms(tokens: float, context: float) -> float:
            requests = min(max(round(tokens / context), 1), _STEP_REQUESTS)
            rows = requests * (1 + drafts.tokens)  # a step reads the same KV, and computes each drafted token too
            return float(decode.predict_decode_latency(rows, max(round(tokens / rows), 1))) * (1 + drafts.step_share)

        prefill_ms = np.array([prefill.predict_prefill_latency(1, round(tokens)) for tokens in prompts])
        steps_ms = np.array([[step_ms(tokens, context) for context in contexts] for tokens in held])
        Profile(prompts, prefill_ms, held, contexts, steps_ms).save(path)
    return path


def with_timings(name: str, model: Model) -> Model:
    simulated = model.simulated
    if not simulated.profile:
        return with_gpu_timings(name, model)
    profile = read_profile(simulated.profile, f"models.{name}.simulated.profile")
    if simulated.startup is None:
        simulated = simulated.model_copy(update={"startup": profile.startup_s})
    if profile.accept_rates and not simulated.accept_rates and drafting_of(model):
        simulated = simulated.model_copy(update={"accept_rates": list(profile.accept_rates)})
    timed = {}
    if profile.kv_tokens and not simulated.kv_blocks:
        for role, pool in model.pools.by_role().items():
            timed[role.value] = TimedPool.of(pool, pool.gpu, profile.kv_tokens[role.decodes] // model.engine.block_size)
    return model.model_copy(update={"simulated": simulated, "pools": model.pools.model_copy(update=timed)})
