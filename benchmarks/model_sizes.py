"""trimtab's weights and KV against aiconfigurator-core's own, for every model that it bundles."""

import logging
import math
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import NamedTuple

from aiconfigurator_core.sdk.config_builders import build_model_config
from aiconfigurator_core.sdk.models import get_model

from orchestrator.sizing.footprint import Footprint
from orchestrator.sizing.shape import ModelShape, config_at
from orchestrator.sizing.timings import offline_name
from orchestrator.spec.model import Model, Pool

REQUEST_TOKENS, CLOSE = 32_768, 0.05
CONFIGS = {
    path.name.removesuffix("_config.json").replace("--", "/"): path
    for path in sorted(Path(str(files("aiconfigurator_core")), "model_configs").glob("*_config.json"))
    if "hf_quant" not in path.name
}


class Sizes(NamedTuple):
    weight_bytes: float
    request_bytes: float


def ours(name, gpus=1):
    """Per GPU. Both sides are told to keep KV in fp8, since they differ in what they take for the default."""
    keys = {"source": name, "targets": {"ttft": "1s", "itl": "1s"}, "engine": {"kvCacheDtype": "fp8"}}
    footprint = Footprint(Model.model_validate(keys), Pool(gpus=gpus), ModelShape.from_config(config_at(CONFIGS[name])))
    return Sizes(footprint.weight_bytes_per_gpu, footprint.request_bytes(REQUEST_TOKENS) / gpus)


def theirs(name, gpus=1):
    layout = {"tp_size": gpus, "pp_size": 1, "attention_dp_size": 1, "moe_tp_size": gpus, "moe_ep_size": 1}
    model = get_model(offline_name(name, CONFIGS[name]), build_model_config(**layout, kvcache_quant_mode="fp8"), "vllm")
    weights = sum(operation.get_weights() for operation in model.context_ops)
    return Sizes(weights, model.get_kvcache_bytes_per_sequence(REQUEST_TOKENS))


def main():
    logging.disable(logging.WARNING)
    ratios = []
    print(f"{'':54} {'weights, GB':>17} {'ratio':>6} {'one request, MB':>17} {'ratio':>6}")
    for name in CONFIGS:
        own, other = ours(name), theirs(name)
        ratios.append(ratio := Sizes(*(a / b if b else math.nan for a, b in zip(own, other, strict=True))))
        weights = f"{own.weight_bytes / 1e9:8.1f} {other.weight_bytes / 1e9:8.1f} {ratio.weight_bytes:6.2f}"
        kv = f"{own.request_bytes / 1e6:8.0f} {other.request_bytes / 1e6:8.0f} {ratio.request_bytes:6.2f}"
        print(f"{name:54} {weights} {kv}")
    for title, column in zip(("weights", "KV"), zip(*ratios, strict=True), strict=True):
        errors = [abs(ratio - 1) for ratio in column if not math.isnan(ratio)]
        close = sum(error <= CLOSE for error in errors)
        print(
            f"{title}: {close} of {len(errors)} within {CLOSE:.0%}, median {median(errors):.1%}, most {max(errors):.0%}"
        )


if __name__ == "__main__":
    main()
