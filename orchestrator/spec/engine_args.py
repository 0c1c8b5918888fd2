"""Reads a spec's extra vLLM arguments: what changes the fit, what both pools need, and what only trimtab may set."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from orchestrator.spec.choices import SpeculationMethod
from orchestrator.spec.model import Model, Pool

KEEP_ALL_KV, SPECULATION = "--disable-hybrid-kv-cache-manager", "--speculative-config"
_SHORT = {"-sc": SPECULATION, "-ac": "--attention-config", "-q": "--quantization"}
_DRAFT_FLAGS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
# Methods that leave the KV as it is. With any other, prefill must compute the draft's KV too.
_WITHOUT_DRAFT_KV = ("ngram", "ngram_gpu", "[ngram]", "suffix", "draft_model", "medusa", "mlp_speculator")
_OF_THE_DRAFTS_KV = ("method", "model", "revision", "code_revision", "parallel_drafting", "kv_cache_dtype")
_OF_NO_SPEED = (
    *("--seed", "--trust-remote-code", "--revision", "--tokenizer", "--generation-config", "--download-dir"),
    *("--load-format", "--disable-log-stats", "--enable-log-requests", "--override-generation-config"),
)
_ONE_HASH = "every process must hash prefixes alike, so trimtab pins it"
_WIRING = "trimtab wires it for each worker"
_PER_GPU = "a worker's GPUs are laid out by its pool's `gpus`, `nodes`, `dataParallel` and `pipelineParallel`"
_OWNED = {
    "--block-size": "the router, engines and LMCache share one block size; set engine.blockSize",
    "--max-model-len": "set engine.maxModelLen",
    "--dtype": "set engine.dtype",
    "--kv-cache-dtype": "set engine.kvCacheDtype",
    "--kv-cache-memory-bytes": "set engine.kvCacheSize",
    "--enable-lora": "set adapters",
    "--model": "set source",
    "--served-model-name": "the name is the model's key under `models`",
    "--config": "it would hide settings from these checks; list its arguments instead",
    "--no-enable-prefix-caching": "KV routing and the cache tiers need prefix caching",
    "--scheduler-cls": "the autoscaler reads step timings from Dynamo's scheduler",
    **dict.fromkeys(["--prefix-caching-hash-algo", "PYTHONHASHSEED"], _ONE_HASH),
    **dict.fromkeys(
        ["--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp"], _PER_GPU
    ),
    **dict.fromkeys(["--data-parallel-size-local", "-dpl", "--nnodes", "CUDA_VISIBLE_DEVICES"], _PER_GPU),
    **dict.fromkeys(["--node-rank", "--master-addr", "--master-port", "--headless"], _PER_GPU),
    **dict.fromkeys(
        ["--decode-context-parallel-size", "-dcp", "--prefill-context-parallel-size", "-pcp"],
        "the engine's blocks would be larger than those of the router and the cache tiers",
    ),
    **dict.fromkeys(
        [
            *("--kv-transfer-config", "--kv-events-config", "--disaggregation-mode", "--endpoint", "--namespace"),
            *("--discovery-backend", "DYN_DISCOVERY_BACKEND", "DYN_FILE_KV", "DYN_NAMESPACE", "DYN_SYSTEM_PORT"),
            *("DYN_FORWARDPASS_METRIC_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
        ],
        _WIRING,
    ),
}
_KV_LAYOUT = dict.fromkeys(
    [
        *("--attention-backend", "--attention-config", "--quantization", "--revision", "--hf-overrides"),
        *("--hf-config-path", "--disable-sliding-window", "--calculate-kv-scales", "--kv-cache-dtype-skip-layers"),
        *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--mamba-block-size"),
        *("VLLM_KV_CACHE_LAYOUT", "VLLM_ATTENTION_BACKEND", "VLLM_MLA_DISABLE", "VLLM_SSM_CONV_STATE_LAYOUT"),
    ],
    "pools with different KV layouts give wrong answers without an error; set it under `engine`, for all pools",
)


class Argument(NamedTuple):
    flag: str
    key: str  # of `--flag.key=value`
    value: str  # empty for a flag without one
    words: list[str]

    def names(self, flag: str) -> bool:
        """vLLM takes any unambiguous beginning of a flag."""
        return self.flag == flag or (self.flag[:2] == "--" and self.flag != "--" and flag.startswith(self.flag))


def arguments_in(args: Sequence[str]) -> Iterator[Argument]:
    for word, following in zip(args, [*args[1:], "-"], strict=False):
        if word.startswith("-"):
            name, has_value, value = word.partition("=")
            flag, _, key = name.partition(".")
            words = [word] if has_value or following.startswith("-") else [word, following]
            flag = flag.replace("_", "-")
            yield Argument(_SHORT.get(flag, flag), key, value if has_value else "".join(words[1:]), words)


def value_of(args: Sequence[str], flag: str) -> str | None:
    """The last one counts, as in vLLM."""
    return next((one.value for one in reversed([*arguments_in(args)]) if one.names(flag)), None)


def args_of(model: Model, pool: Pool) -> list[str]:
    """For a prefill, decode or aggregated pool. It takes over what NIXL needs alike and only the other pool states."""
    args = [*_speculation_flag(model, pool), *model.engine.args, *pool.args]
    for setting in SHARED_SETTINGS:
        for other in filter(None, (model.pools.prefill, model.pools.decode)):
            stated = setting.arguments(other.args)
            if not setting.arguments(args) and setting.meaning(stated):
                args += [word for argument in stated for word in argument.words]
    return args


def _speculation_flag(model: Model, pool: Pool) -> list[str]:
    """Prefill drafts nothing, but it computes the KV of a draft that has any."""
    if not (asked := model.speculation):
        return []
    config: dict[str, object] = {"method": asked.method, "num_speculative_tokens": asked.tokens}
    if asked.method is SpeculationMethod.NGRAM:
        if pool is model.pools.prefill and not model.role_change:
            return []
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    return [f"{SPECULATION}={json.dumps(config | {'model': asked.draft} if asked.draft else config)}"]


class Drafting(NamedTuple):
    method: str
    tokens: int
    draft: str | None


def drafting_of(model: Model) -> Drafting | None:
    """How the model's decoding workers speculate, whether `speculation` says so or their `args` do."""
    pool = next(pool for role, pool in model.pools.by_role().items() if role.decodes)
    if not (config := _speculation_config(_speculation_arguments(args_of(model, pool)))):
        return None
    tokens = str(config.get("num_speculative_tokens"))
    method, draft = str(config.get("method") or "draft_model").lower(), config.get("model")
    return Drafting(method, max(int(tokens), 1) if tokens.isdecimal() else 1, str(draft) if draft else None)


def states_speculation(args: Sequence[str]) -> bool:
    return bool(_speculation_arguments(args))


def not_simulated(model: Model, *, has_gpu_timings: bool) -> list[str]:
    """The flags in its `args` that may change a worker's speed, and that a replay knows nothing of."""
    args = [*model.engine.args, *(word for pool in model.pools.by_role().values() for word in pool.args)]

    def is_accounted_for(argument: Argument) -> bool:
        if argument.names("--quantization"):
            return has_gpu_timings and argument.value.startswith("fp8")
        return argument.flag in _DRAFT_FLAGS or any(map(argument.names, (SPECULATION, *_OF_NO_SPEED)))

    return list(dict.fromkeys(one.flag for one in arguments_in(args) if not is_accounted_for(one)))


def keeps_all_kv(model: Model, pool: Pool) -> bool:
    return _turns_hybrid_off(_hybrid_arguments(args_of(model, pool)))


def number_of(model: Model, pool: Pool, flag: str, default: float) -> float:
    value = value_of([*model.engine.args, *pool.args], flag) or ""
    return float(value) if re.fullmatch(r"\d{0,9}\.?\d{1,9}", value) else default


def _hybrid_arguments(args: Sequence[str]) -> list[Argument]:
    return [one for one in arguments_in(args) if one.names(KEEP_ALL_KV) or one.names(f"--no-{KEEP_ALL_KV[2:]}")]


def _turns_hybrid_off(arguments: Sequence[Argument]) -> bool:
    return bool(arguments) and not arguments[-1].flag.startswith("--no-")


def _speculation_arguments(args: Sequence[str]) -> list[Argument]:
    return [one for one in arguments_in(args) if one.names(SPECULATION) or one.flag in _DRAFT_FLAGS]


def _speculation_config(arguments: Sequence[Argument]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for argument in arguments:
        if key := _DRAFT_FLAGS.get(argument.flag, argument.key):
            config[key.replace("-", "_")] = argument.value
        else:
            with suppress(ValueError, TypeError):  # vLLM will say what is wrong with it
                config = dict(json.loads(argument.value))
    return config


def _draft_kv(arguments: Sequence[Argument]) -> dict[str, Any]:
    config = _speculation_config(arguments)
    has_kv = config.get("method", config.get("model")) not in _WITHOUT_DRAFT_KV
    return {key: str(config[key]).lower() for key in _OF_THE_DRAFTS_KV if has_kv and config.get(key)}


class SharedSetting(NamedTuple):
    flag: str
    arguments: Callable[[Sequence[str]], list[Argument]]
    meaning: Callable[[Sequence[Argument]], object]  # what of them must be alike; false for vLLM's default

    def of(self, model: Model, pool: Pool) -> object:
        return self.meaning(self.arguments(args_of(model, pool)))


SHARED_SETTINGS = (
    SharedSetting(KEEP_ALL_KV, _hybrid_arguments, _turns_hybrid_off),
    SharedSetting(SPECULATION, _speculation_arguments, _draft_kv),
)


def forbidden(args: Sequence[str], env: Iterable[str], *, per_pool: bool) -> Iterator[tuple[str, str]]:
    """Each offence, as the section that holds it (`args` or `env`) and a message."""
    reserved = _OWNED | _KV_LAYOUT if per_pool else _OWNED
    for argument in arguments_in(args):
        if " " in argument.flag:
            yield "args", f"write {argument.words[0]!r:.60} as two items, or join them with ="
        elif name := next(filter(argument.names, reserved), None):
            yield "args", f"{name} cannot be set here: {reserved[name]}"
    for name in env:
        if name in reserved:
            yield "env", f"{name} cannot be set here: {reserved[name]}"
