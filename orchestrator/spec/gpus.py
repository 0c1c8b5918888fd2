"""The GPU types that a spec can name. They are listed here because `check` must work without the `timings` extra."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from orchestrator.spec.section import Text
from orchestrator.spec.units import GIB, MIB, parse_size

MAX_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    system: str | None = None  # its name in `aiconfigurator-core`, if that has timings of vLLM on it
    per_node: int = MAX_GPUS_PER_NODE


GPUS = {
    gpu.name: gpu
    for gpu in [
        Gpu("l4", 23_034 * MIB),
        Gpu("a30", 24 * GIB),
        Gpu("b60", 24 * GIB, "b60"),
        Gpu("l40s", 46_068 * MIB, "l40s"),
        Gpu("a100", 80 * GIB, "a100_sxm"),
        Gpu("a100_pcie", 80 * GIB),
        Gpu("h100", 80 * GIB, "h100_sxm"),
        Gpu("h100_pcie", 80 * GIB),
        Gpu("rtx_pro_6000_server", 97_887 * MIB, "rtx_pro_6000_server"),
        Gpu("h200", 141 * GIB, "h200_sxm"),
        Gpu("b200", 180 * GIB, "b200_sxm"),
        Gpu("gb200", 189_471 * MIB, "gb200", per_node=4),
        Gpu("b300", 275_040 * MIB, "b300_sxm"),
        Gpu("gb300", 284_208 * MIB, "gb300", per_node=4),
    ]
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
