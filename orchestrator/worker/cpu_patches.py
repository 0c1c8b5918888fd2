"""Fixes private parts of NIXL and vLLM on the CPU. vLLM imports this module early, as a worker extension."""

from collections.abc import Callable
from typing import Any

import torch
from nixl import _api
from vllm.distributed.device_communicators import cpu_communicator
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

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


def _gather_rows(group: Any, tensors: list[Any], dim: int, sizes: list[int]) -> list[Any]:
    """Every rank's tokens. Gloo gathers only equal parts, so each rank adds its own rows to zeros."""
    gathered = []
    for tensor in tensors:
        whole = tensor.new_zeros((sum(sizes), *tensor.shape[1:]))
        whole.split(sizes, dim)[group.rank_in_group].copy_(tensor)
        gathered.append(group.all_reduce(whole))
    return gathered


def _sum_own_rows(group: Any, tensor: Any, dim: int, sizes: list[int]) -> Any:
    return group.all_reduce(tensor.contiguous()).split(sizes, dim)[group.rank_in_group]


def _with_only_local_experts(apply: Callable[..., None]) -> Callable[..., None]:
    """The CPU's kernel takes every expert for its own. One that is on another rank must add nothing here."""

    def mapped(self: Any, *, topk_ids: Any, topk_weights: Any, expert_map: Any, **options: Any) -> None:
        if expert_map is not None:
            local_ids = expert_map[topk_ids.long()]
            topk_weights = torch.where(local_ids >= 0, topk_weights, 0)
            topk_ids = local_ids.clamp(min=0).to(topk_ids.dtype)
        apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **options)

    return mapped


_api.nixlBind.nixlAgent = _make_quiet_agent
# Only a worker that spans nodes has several CPU ranks in a group. vLLM would have them talk through one /dev/shm.
cpu_communicator.CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
# Ranks that share experts exchange unequal numbers of tokens, which vLLM can do only on GPUs.
cpu_communicator.CpuCommunicator.all_gatherv = _gather_rows
cpu_communicator.CpuCommunicator.reduce_scatterv = _sum_own_rows
for _kernel in vars(cpu_moe).values():  # one for each kind of quantization
    if isinstance(_kernel, type) and _kernel.__module__ == cpu_moe.__name__ and "apply" in vars(_kernel):
        _kernel.apply = _with_only_local_experts(vars(_kernel)["apply"])  # type: ignore[attr-defined]
lora_ops.bgmv_expand = punica_cpu.bgmv_expand = _sparing_the_base_model(lora_ops.bgmv_expand)
lora_ops.bgmv_expand_slice = punica_cpu.bgmv_expand_slice = _sparing_the_base_model(lora_ops.bgmv_expand_slice)


class CpuPatches:
    """Adds nothing to vLLM's worker: the import does the work."""
