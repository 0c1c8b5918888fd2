"""Reads a spec's extra vLLM arguments: those that change what fits, and those that both pools must share."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from orchestrator.spec.model import Model, Pool

KEEP_ALL_KV, SPECULATION = "--disable-hybrid-kv-cache-manager", "--speculative-config"
_SHORT = {"-sc": SPECULATION, "-ac": "--attention-config", "-q": "--quantization"}
_DRAFT_FLAGS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
# Methods that leave the KV as it is. With any other, prefill must compute the draft's KV too.
_WITHOUT_DRAFT_KV = ("ngram", "ngram_gpu", "[ngram]", "suffix", "draft_model", "medusa", "mlp_speculator")
_OF_THE_DRAFTS_KV = ("method", "model", "revision", "code_revision", "parallel_drafting", "kv_cache_dtype")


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
    args = [*model.engine.args, *pool.args]
    for setting in SHARED_SETTINGS:
        for other in filter(None, (model.pools.prefill, model.pools.decode)):
            stated = setting.arguments(other.args)
            if not setting.arguments(args) and setting.meaning(stated):
                args += [word for argument in stated for word in argument.words]
    return args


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


def _draft_kv(arguments: Sequence[Argument]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for argument in arguments:
        if key := _DRAFT_FLAGS.get(argument.flag, argument.key):
            config[key.replace("-", "_")] = argument.value
        else:
            with suppress(ValueError, TypeError):  # vLLM will say what is wrong with it
                config = dict(json.loads(argument.value))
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
