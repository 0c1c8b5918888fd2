"""The GPU types that a spec can name. They are listed here because `check` must work without the `timings` extra."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from orchestrator.spec.section import Text
from orchestrator.spec.units import GIB, MIB, parse_size

MAX_GPUS_PER_NODE = 8
AMPERE_OR_ADA, HOPPER, BLACKWELL, BLACKWELL_RTX, INTEL = "Ampere or Ada", "Hopper", "Blackwell", "RTX", "Intel"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    system: str | None = None  # its name in `aiconfigurator-core`, if that has timings of vLLM on it
    per_node: int = MAX_GPUS_PER_NODE
    generation: str | None = None  # vLLM picks its attention backend by this


GPUS = {
    gpu.name: gpu
    for gpu in [
        Gpu("l4", 23_034 * MIB, generation=AMPERE_OR_ADA),
        Gpu("a30", 24 * GIB, generation=AMPERE_OR_ADA),
        Gpu("b60", 24 * GIB, "b60", generation=INTEL),
        Gpu("l40s", 46_068 * MIB, "l40s", generation=AMPERE_OR_ADA),
        Gpu("a100", 80 * GIB, "a100_sxm", generation=AMPERE_OR_ADA),
        Gpu("a100_pcie", 80 * GIB, generation=AMPERE_OR_ADA),
        Gpu("h100", 80 * GIB, "h100_sxm", generation=HOPPER),
        Gpu("h100_pcie", 80 * GIB, generation=HOPPER),
        Gpu("rtx_pro_6000_server", 97_887 * MIB, "rtx_pro_6000_server", generation=BLACKWELL_RTX),
        Gpu("h200", 141 * GIB, "h200_sxm", generation=HOPPER),
        Gpu("b200", 180 * GIB, "b200_sxm", generation=BLACKWELL),
        Gpu("gb200", 189_471 * MIB, "gb200", per_node=4, generation=BLACKWELL),
        Gpu("b300", 275_040 * MIB, "b300_sxm", generation=BLACKWELL),
        Gpu("gb300", 284_208 * MIB, "gb300", per_node=4, generation=BLACKWELL),
    ]
}
# Dense 16-bit teraflops from the data sheets, rounded. They only serve to warn of a slow cache.
TERAFLOPS = {"l4": 120, "a30": 165, "b60": 100, "l40s": 360, "rtx_pro_6000_server": 500, "h100_pcie": 760}
TERAFLOPS |= {"a100": 310, "a100_pcie": 310, "h100": 990, "h200": 990}
TERAFLOPS |= {"b200": 2250, "b300": 2250, "gb200": 2500, "gb300": 2500}
# What the nodes of each type are labelled with: by NVIDIA's feature discovery, on GKE, and by Karpenter on AWS.
NODE_LABELS = {
    "nvidia.com/gpu.product": {
        "l4": ["NVIDIA-L4"],
        "a30": ["NVIDIA-A30"],
        "l40s": ["NVIDIA-L40S"],
        "a100": ["NVIDIA-A100-SXM4-80GB"],
        "a100_pcie": ["NVIDIA-A100-80GB-PCIe"],
        "h100": ["NVIDIA-H100-80GB-HBM3"],
        "h100_pcie": ["NVIDIA-H100-PCIe"],
        "rtx_pro_6000_server": ["NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition"],
        "h200": ["NVIDIA-H200"],
        "b200": ["NVIDIA-B200"],
        "gb200": ["NVIDIA-GB200"],
        "b300": ["NVIDIA-B300-SXM6-AC"],
        "gb300": ["NVIDIA-GB300"],
    },
    "cloud.google.com/gke-accelerator": {
        "l4": ["nvidia-l4"],
        "a100": ["nvidia-a100-80gb"],
        "h100": ["nvidia-h100-80gb", "nvidia-h100-mega-80gb"],
        "rtx_pro_6000_server": ["nvidia-rtx-pro-6000"],
        "h200": ["nvidia-h200-141gb"],
        "b200": ["nvidia-b200"],
        "gb200": ["nvidia-gb200"],
    },
    "karpenter.k8s.aws/instance-gpu-name": {name: [name] for name in ("l4", "l40s", "h100", "h200", "b200")},
}
ASSUMED_GPU = Gpu("80 GB", 80 * GIB, "h100_sxm")


def find_gpu(name: str) -> Gpu:
    """By its type, or by its memory for a type that is not listed."""
    plain = name.strip().lower().replace("-", "_").replace(" ", "_").removesuffix("_sxm")
    if plain in GPUS:
        return GPUS[plain]
    with suppress(ValueError):
        if (size := parse_size(name)) >= GIB:
            return Gpu(name, size)
    raise ValueError(f"{name!r:.40} is not a known GPU; name one of {', '.join(GPUS)}, or give its memory, like 40Gi")


GpuName = Annotated[Text, AfterValidator(lambda name: find_gpu(name).name)]
