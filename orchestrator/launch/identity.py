"""Which of a spec's keys make a new revision of a model's workers, and which give stored KV its meaning.

Both are lists, so that a new key changes neither by accident. A test makes sure that every key is in one list or has
been left out on purpose.
"""

import hashlib
import json
import re
from typing import Any

from orchestrator.pools import Role
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.engine_args import args_of
from orchestrator.spec.model import Engine, Model, Spec

# Raise it when workers that this code launches must not pair with those that it launched before.
_GENERATION = 1
REVISION_KEYS = (
    *("source", "variant_of", "adapters", "chat_template", "tool_call_parser", "reasoning_parser", "router.mode"),
    *("engine.kind", "engine.block_size", "engine.max_model_len", "engine.dtype", "engine.kv_cache_dtype"),
    *("engine.kv_cache_size", "engine.args", "engine.env"),
    *("vision.max_images", "vision.max_embeddings", "vision.split_images", "vision.projectors"),
    *("cache.cpu", "cache.disk.size", "cache.disk.path", "cache.disk.compression"),
)
MOCK_REVISION_KEYS = tuple(
    f"simulated.{key}"
    for key in ("gpu", "profile", "kv_blocks", "kv_bytes_per_token", "transfer_gb_per_s", "startup", "tokenizer")
)
POOL_REVISION_KEYS = ("gpu", "gpus", "data_parallel", "expert_parallel", "args", "env")
_KV_KEYS = (
    *("source", "engine.kind", "engine.block_size", "engine.dtype", "engine.kv_cache_dtype"),
    *("engine.image", "vision.split_images", "cache.disk.compression"),
)
_POOL_KV_KEYS = ("gpus", "data_parallel", "expert_parallel")
# What is not known to be harmless counts, since a needless miss costs less than a wrong hit.
_HARMLESS_VARIABLE = re.compile(
    r"(AWS|DYN|HF|MLFLOW|NCCL|OTEL|UCX|WANDB)_.*|.*_(PROXY|TOKEN|LOG_LEVEL|LOGGING_LEVEL)", re.IGNORECASE
)
_HARMLESS_FLAG = re.compile(
    r"--(max-num-seqs|max-num-batched-tokens|gpu-memory-utilization|disable-log-stats|enable-log-requests)(=.*)?"
)
Values = dict[str, Any]  # by key


def revision_values(spec: Spec, name: str) -> Values:
    model = spec.models[name]
    values = values_of(model, REVISION_KEYS + (MOCK_REVISION_KEYS if model.engine.kind is EngineKind.MOCK else ()))
    for role, pool in model.pools.by_role().items():
        values |= values_of(pool, POOL_REVISION_KEYS, f"pools.{role}.")
    reads_on_decode = model.router.local_prefill is not LocalPrefill.NEVER  # whose workers then send KV events
    tracing = spec.tracing and spec.tracing.endpoint
    return values | {"router.local_prefill": reads_on_decode, "tracing": tracing, "generation": _GENERATION}


def kv_values(model: Model, role: Role) -> Values:
    """Of the spec. A worker adds its weights and its packages."""
    pool = model.pools.by_role()[role]
    variables = {
        name: text for name, text in (model.engine.env | pool.env).items() if not _HARMLESS_VARIABLE.fullmatch(name)
    }
    extra = {"args": _without_harmless_flags(args_of(model, pool)), "env": variables}
    return values_of(model, _KV_KEYS) | values_of(pool, _POOL_KV_KEYS, f"pools.{role}.") | extra


def _without_harmless_flags(words: list[str]) -> list[str]:
    kept, is_harmless = [], False
    for word in words:
        if word.startswith("-"):
            is_harmless = bool(_HARMLESS_FLAG.fullmatch(word))
        if not is_harmless:
            kept.append(word)
    return kept


def live_settings(model: Model) -> dict[str, float | None]:
    """What a running process takes up without a restart, as the worker's `Settings` has it."""
    retention = model.cache.disk.retention if model.cache and model.cache.disk else None
    return {"drain_s": model.engine.drain_timeout, "step_s": model.engine.step_timeout, "retention_s": retention}


def without_live_settings(model: Model) -> Model:
    usual = Engine()
    engine = model.engine.model_copy(update={"drain_timeout": usual.drain_timeout, "step_timeout": usual.step_timeout})
    cache = model.cache
    if cache and cache.disk:
        cache = cache.model_copy(update={"disk": cache.disk.model_copy(update={"retention": None})})
    return model.model_copy(update={"engine": engine, "cache": cache})


def values_of(section: object, keys: tuple[str, ...], prefix: str = "") -> Values:
    """Those that are not set are left out, so that a key can join a list and change nothing for those who lack it."""
    found = {}
    for key in keys:
        value = section
        for part in key.split("."):
            value = value and getattr(value, part)
        if value not in (None, [], {}):
            found[prefix + key] = value
    return found


def digest_of(values: object, length: int) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:length]
