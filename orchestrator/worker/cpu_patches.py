"""Fixes private parts of NIXL and vLLM on the CPU. vLLM imports this module early, as a worker extension."""

from collections.abc import Callable
from typing import Any

from nixl import _api
from vllm.distributed.device_communicators import cpu_communicator
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu

_PROGRESS_DELAY_US = 10_000
_make_agent = _api.nixlBind.nixlAgent


def _make_quiet_agent(name: str, config: Any) -> Any:
    """With nixl's delay of zero, which has no setting, an idle agent spins a core that the model needs."""
    config.pthrDelay = _PROGRESS_DELAY_US
    return _make_agent(name, config)


def _sparing_the_base_model(expand: Callable[..., None]) -> Callable[..., None]:
    """A token with no adapter has slot -1, which the CPU's kernels take for the last adapter's."""

    def masked(inputs: Any, weights: Any, outputs: Any, slots: Any, *arguments: Any, **options: Any) -> None:
        expand(inputs * (slots >= 0).unsqueeze(1), weights, outputs, slots, *arguments, **options)

    return masked


_api.nixlBind.nixlAgent = _make_quiet_agent
# Only a worker that spans nodes has several CPU ranks in a group. vLLM would have them talk through one /dev/shm.
cpu_communicator.CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
lora_ops.bgmv_expand = punica_cpu.bgmv_expand = _sparing_the_base_model(lora_ops.bgmv_expand)
lora_ops.bgmv_expand_slice = punica_cpu.bgmv_expand_slice = _sparing_the_base_model(lora_ops.bgmv_expand_slice)


class CpuPatches:
    """Adds nothing to vLLM's worker: the import does the work."""
