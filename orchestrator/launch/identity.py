"""Which of a spec's keys make a new revision of a model's workers, and which give stored KV its meaning.

Both are lists, so that a new key changes neither by accident. A test makes sure that every key is in one list or has
been left out on purpose.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic.alias_generators import to_camel

from orchestrator.pools import Role
from orchestrator.shared.source_names import is_in_registry
from orchestrator.sizing.pairing import common_backend
from orchestrator.spec.choices import EngineKind, LocalPrefill
from orchestrator.spec.engine_args import args_of
from orchestrator.spec.kubernetes import MAIN, Kubernetes, Native
from orchestrator.spec.model import Engine, Model, Spec

# Raise it when workers that this code launches must not pair with those that it launched before.
_GENERATION = 1
REVISION_KEYS = (
    *("source", "variant_of", "adapters", "chat_template", "tool_call_parser", "reasoning_parser", "router.mode"),
    *("engine.kind", "engine.block_size", "engine.max_model_len", "engine.dtype", "engine.kv_cache_dtype"),
    *("engine.kv_cache_size", "engine.args", "engine.env"),
    *("speculation.method", "speculation.tokens", "speculation.draft"),
    *("vision.max_images", "vision.max_embeddings", "vision.split_images", "vision.projectors"),
    *("cache.cpu", "cache.disk.size", "cache.disk.path", "cache.disk.compression"),
    *("cache.shared.url", "cache.shared.path", "cache.shared.password_secret", "cache.shared.claim"),
)
MOCK_REVISION_KEYS = tuple(
    f"simulated.{key}"
    for key in (
        "gpu",
        "profile",
        "kv_blocks",
        "kv_bytes_per_token",
        "transfer_gb_per_s",
        "startup",
        "tokenizer",
        "accept_rates",
    )
)
POOL_REVISION_KEYS = ("gpu", "gpus", "data_parallel", "expert_parallel", "args", "env")
POD_REVISION_KEYS = ("volumes", "volume_mounts", "node_selector", "affinity", "runtime_class_name")
_OF_A_PATCH = ("volumes", "initContainers", "nodeSelector", "affinity", "runtimeClassName")
_OF_ITS_MAIN_CONTAINER = ("image", "command", "args", "env", "envFrom", "volumeMounts")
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


@dataclass(frozen=True)
class RevisionIdentity:
    """Workers may pair with each other, and stand in for each other, only if theirs are equal."""

    values: Values

    @property
    def label(self) -> str:
        return digest_of(self.values, 6)


def revision_identity(spec: Spec, name: str, placement: Values) -> RevisionIdentity:
    """`placement` is what the backend adds: whatever else gives a worker other code, other files or other GPUs."""
    model = spec.models[name]
    values = values_of(model, REVISION_KEYS + (MOCK_REVISION_KEYS if model.engine.kind is EngineKind.MOCK else ()))
    for role, pool in model.pools.by_role().items():
        values |= values_of(pool, POOL_REVISION_KEYS, f"pools.{role}.")
        values |= {
            f"pools.{role}.{key}": size for key in ("nodes", "pipeline_parallel") if (size := getattr(pool, key)) > 1
        }
    if model.role_change:
        values["role_change"] = True
    if model.shared_cache:  # workers spread their keys over the shards
        values["cache.shared.shards"] = model.shared_cache.own_shards
    # With it, decode workers send KV events too.
    values["router.local_prefill"] = model.router.local_prefill is not LocalPrefill.NEVER
    values |= {"tracing": spec.tracing and spec.tracing.endpoint, "generation": _GENERATION}
    return RevisionIdentity(values | placement)


def identity_in_pods(spec: Spec, name: str) -> RevisionIdentity:
    """Any other change to a pod replaces the pods of its own pool alone, within the revision."""
    model, settings = spec.models[name], spec.kubernetes
    placement = _of_patch(settings.pod.patch, "kubernetes.pod.patch.")
    placement["image"] = model.engine.image or settings.worker_image
    placement["global.imageRegistry"] = spec.helm_global.get("imageRegistry")
    if any(map(is_in_registry, model.sources())):
        placement["kubernetes.registry_secret"] = settings.registry_secret
    for role, pool in model.pools.by_role().items():
        placement |= values_of(pool.pod, POD_REVISION_KEYS, f"pools.{role}.pod.")
        placement |= _of_patch(pool.pod.patch, f"pools.{role}.pod.patch.")
    return revision_identity(spec, name, placement)


def _of_patch(patch: Native, prefix: str) -> Values:
    body = patch.get("spec", {})
    main: Native = next((one for one in body.get("containers") or () if one.get("name") == MAIN), {})
    parts = [(body, _OF_A_PATCH), (main, _OF_ITS_MAIN_CONTAINER)]
    return {prefix + key: part[key] for part, keys in parts for key in keys if key in part}


def changed_keys(before: Values, after: Values) -> str:
    """As the spec writes them. Empty if none has changed."""
    keys = (key for key in before | after if before.get(key) != after.get(key))
    return ", ".join(".".join(to_camel(part) for part in key.split(".")) for key in keys)


def kv_values(model: Model, role: Role) -> Values:
    """Of the spec. A worker adds its weights and its packages."""
    pool = model.pools.by_role()[role]
    variables = {
        name: text for name, text in (model.engine.env | pool.env).items() if not _HARMLESS_VARIABLE.fullmatch(name)
    }
    extra = {"args": _without_harmless_flags(args_of(model, pool)), "env": variables}
    return values_of(model, _KV_KEYS) | values_of(pool, _POOL_KV_KEYS, f"pools.{role}.") | extra


def shared_kv_values(model: Model, role: Role) -> Values:
    """A worker adds a hash of all its weights, its packages and its GPUs, so where they came from does not count."""
    of_the_place = ("source", "engine.image", "cache.disk.compression")
    values = {key: value for key, value in kv_values(model, role).items() if key not in of_the_place}
    return values | {"attention backend": common_backend(model) if model.engine.kind is EngineKind.GPU else None}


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
    settings = {"drain_s": model.engine.drain_timeout, "step_s": model.engine.step_timeout, "retention_s": retention}
    if model.cache and model.shared_cache:
        settings |= {"shared_bytes": model.shared_cache.size, "shared_retention_s": model.cache.shared_retention}
    return settings


def without_live_settings(model: Model) -> Model:
    usual = Engine()
    engine = model.engine.model_copy(update={"drain_timeout": usual.drain_timeout, "step_timeout": usual.step_timeout})
    cache = model.cache
    if cache and cache.disk:
        cache = cache.model_copy(update={"disk": cache.disk.model_copy(update={"retention": None})})
    if cache and cache.shared:
        resting = {"retention": None, "size": 1, "shards": cache.shared.own_shards or None}
        cache = cache.model_copy(update={"shared": cache.shared.model_copy(update=resting)})
    return model.model_copy(update={"engine": engine, "cache": cache})


def at_rest(spec: Spec, names: list[str]) -> Spec:
    """With only these models, and with the usual value for each setting that restarts nothing."""
    usual = {"startup_timeout": Kubernetes().startup_timeout, "image_pull_secrets": []}
    models = {name: without_live_settings(spec.models[name]) for name in names}
    return spec.model_copy(update={"models": models, "kubernetes": spec.kubernetes.model_copy(update=usual)})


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
