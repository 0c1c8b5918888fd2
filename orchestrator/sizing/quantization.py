"""How many bits each weight takes, by the `quantization_config` that each quantizing tool writes in its own way."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.sizing.architecture import Use, Weight
from orchestrator.sizing.config import Config

Selector = Callable[[Weight], bool]
Rule = tuple[Selector, float | None]

_MXFP4_BITS = 4.25
# By the name of a format or method. Scales are included; the first match counts.
_BITS = {"mxfp4": _MXFP4_BITS, "fp4": 4.5, "mxfp8": 8.25, "w4|int4|awq|gptq|wna16": 4.16, "fp8|int8|w8": 8.0}
_EXPERTS_ONLY = ("experts_int8", "nvfp4_per_token", "int8_per_channel_weight_only")
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "exclude_modules", "exclude")
_ROOTS = ("", "model.", "model.language_model.", "language_model.model.")
# From other families' names for a module to the one that a `Weight` has.
_SYNONYMS = {
    r"^((model|language_model|backbone|transformer|thinker)\.)+": "",
    r"\b(block_sparse_moe|feed_forward|ffn)\b|\bmixer(?=\.(experts|shared|up_|down_))": "mlp",
    r"\battn\b|\bmixer(?=\.[qkvo]_proj)": "self_attn",
    r"\b(mixer|mamba)\b": "linear_attn",
    r"\bin_proj_qkvz?\b": "in_proj",
    r"\bshared_(expert|mlp)\b": "shared_experts",
    r"\bexperts\.\d+\b.*": "experts",
}


def quantized(weights: Sequence[Weight], config: Config) -> list[Weight] | None:
    """The weights with their bits, or None if the method is not known."""
    if not (scheme := config.get("quantization_config")):
        return list(weights)
    if not (rules := list(_rules(config, Config(scheme)))):
        return None
    rules.insert(0, (_named(_skipped(scheme)), None))
    return [replace(one, bits=next((bits for selects, bits in rules if selects(one)), None)) for one in weights]


def has_fp8_kv(config: Config) -> bool:
    """A checkpoint can ask for it, and vLLM's `auto` obeys."""
    scheme = config.get("quantization_config") or {}
    kv = scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo")
    return bool(kv.get("num_bits") == 8) if isinstance(kv, dict) else str(kv).lower() == "fp8"


def _skipped(scheme: Mapping[str, Any]) -> Iterator[str]:
    # Beside `quantized_layers`, an ignored module keeps the precision of the checkpoint that it came from.
    for key in _SKIP_LISTS if scheme.get("quantized_layers") else (*_SKIP_LISTS, "ignore"):
        yield from scheme.get(key) or ()
    yield from (f"re:{rule[2:]}" for rule in scheme.get("dynamic") or () if rule.startswith("-:"))


def _rules(config: Config, scheme: Config) -> Iterator[Rule]:
    method = str(scheme.get("quant_method")).lower()
    by_format = defaultdict(list)
    for name, layer in (scheme.get("quantized_layers") or {}).items():
        by_format[layer["quant_algo"]].append(name)
    yield from ((_named(names), _bits_of(name)) for name, names in by_format.items())
    if config.get("expert_dtype") == "fp4":
        yield _are_experts, _MXFP4_BITS
    if (groups := scheme.get("config_groups")) and not by_format:
        # A group that names its modules goes before one for all of a class.
        for group in sorted(groups.values(), key=lambda group: "Linear" in group.get("targets", ["Linear"])):
            targets = group.get("targets") or ["Linear"]
            yield _are_linear if "Linear" in targets else _named(targets), _group_bits(group.get("weights"))
    elif method == "bitsandbytes" or scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        yield (
            _are_linear,
            8 if scheme.get("load_in_8bit") else 4.127 if scheme.get("bnb_4bit_use_double_quant") else 4.5,
        )
    elif bits := scheme.number("bits", "w_bit", default=0):
        group_size = scheme.get("group_size") or scheme.get("q_group_size") or 128
        yield _are_linear, bits + ((16 + bits) / group_size if group_size > 0 else 0)  # a scale and a zero point
    elif named := _bits_of(f"{method} {scheme.get('quant_algo')} {_quark_format(scheme)}"):
        only_experts = method in _EXPERTS_ONLY or (method.endswith("mxfp4") and config.experts)
        yield _are_experts if only_experts else _are_linear, named


def _quark_format(scheme: Mapping[str, Any]) -> Any:
    return ((scheme.get("global_quant_config") or {}).get("weight") or {}).get("dtype")


def _bits_of(name: str) -> float | None:
    return next((bits for pattern, bits in _BITS.items() if re.search(pattern, name.lower())), None)


def _group_bits(weights: Mapping[str, Any] | None) -> float | None:
    if not weights:
        return None
    scale_bits, group_size = 8 if weights.get("type") == "float" else 16, weights.get("group_size") or 0
    return float(weights["num_bits"] + (scale_bits / group_size if group_size > 0 else 0))


def _are_linear(weight: Weight) -> bool:
    return weight.use is not Use.OTHER


def _are_experts(weight: Weight) -> bool:
    return weight.use is Use.EXPERTS


def _named(modules: Iterable[str]) -> Selector:
    """A module is named by a part of its path, with `*` for anything, or by `re:` and an expression."""
    paths, expressions = set(), []
    for module in modules:
        if module.startswith("re:"):
            expressions.append(re.compile(module[3:]))
            continue
        for pattern, usual in _SYNONYMS.items():
            module = re.sub(pattern, usual, module)
        paths.add(re.escape(module).replace(r"\*", ".*"))
    any_path = re.compile(rf"\.(?:{'|'.join(paths)})\.")
    return lambda weight: bool(
        any_path.search(f".{weight.name}.")
        or any(expression.match(root + weight.name) for expression in expressions for root in _ROOTS)
    )
