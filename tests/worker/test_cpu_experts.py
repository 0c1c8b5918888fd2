"""Expert parallelism on the CPU, with vLLM's real kernel and communicator but without an engine."""

import pytest

from tests.support.engine import run_in_engine

pytestmark = [pytest.mark.cpu_engine, pytest.mark.cpu_only]

TWO_RANKS = """
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import trimtab_worker.cpu_patches
from vllm._custom_ops import cpu_prepack_moe_weight
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

torch.manual_seed(0)
SIZES, STORE = [5, 2], torch.distributed.HashStore()
tokens, shares = torch.randn(7, 64), torch.rand(7, 2)
chosen = torch.rand(7, 4).topk(2).indices.int()
up, down = torch.randn(4, 128, 64) / 8, torch.randn(4, 64, 64) / 8

def through(experts, expert_map, tokens, shares, chosen):
    kernel, output = SimpleNamespace(_use_zentorch=False, w1_bias=None, w2_bias=None, isa="vec"), torch.zeros(7, 64)
    unused = dict.fromkeys(["a1q_scale", "a2_scale", "workspace13", "workspace2", "expert_tokens_meta"])
    CPUUnquantizedExperts.apply(
        kernel, output=output, hidden_states=tokens, topk_weights=shares, topk_ids=chosen, expert_map=expert_map,
        w1=cpu_prepack_moe_weight(up[experts], "vec"), w2=cpu_prepack_moe_weight(down[experts], "vec"),
        activation=SimpleNamespace(value="silu"), global_num_experts=4, apply_router_weight_on_input=False, **unused,
    )
    return output

def joined(rank):
    group = object.__new__(CpuCommunicator)
    gloo = torch.distributed.ProcessGroupGloo(STORE, rank, 2)
    group.rank_in_group, group.device_group = rank, None
    group.dist_module = SimpleNamespace(all_reduce=lambda tensor, group: gloo.allreduce([tensor]).wait())
    return group

def dispatched(group):
    own = [whole.split(SIZES)[group.rank_in_group] for whole in (tokens, shares, chosen)]
    return group.all_gatherv(own, 0, SIZES)

with ThreadPoolExecutor(2) as ranks:
    groups = list(ranks.map(joined, range(2)))
    first, second = ranks.map(dispatched, groups)
    parts = [
        through([0, 1], torch.tensor([0, 1, -1, -1]), *first), through([2, 3], torch.tensor([-1, -1, 0, 1]), *second)
    ]
    combined = torch.cat(list(ranks.map(lambda group, part: group.reduce_scatterv(part, 0, SIZES), groups, parts)))
alone = through([0, 1, 2, 3], None, tokens, shares, chosen)
print(json.dumps({"size": float(alone.abs().mean()), "difference": float((combined - alone).abs().max())}))
"""


def test_two_ranks_with_half_of_the_experts_and_unequal_batches_compute_what_one_does(
    cpu_python, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    found = run_in_engine(cpu_python, tmp_path, "-c", TWO_RANKS)
    assert found["size"] > 0.1 and found["difference"] < 1e-5
