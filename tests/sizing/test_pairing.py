"""Pools that NIXL could not pair are made to match, or are refused."""

import json

import pytest

from orchestrator.errors import InputError
from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from orchestrator.sizing.footprint import Footprint
from orchestrator.sizing.pairing import HANDSHAKE
from orchestrator.spec.load import load_spec
from tests.support.engine import run_in_engine
from tests.support.launch import PORTS, flags, site_for
from tests.support.specs import CONFIG_8B, offline_model, write_spec

LATENT = CONFIG_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
WINDOWED = CONFIG_8B | {"sliding_window": 1024, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
WINDOWED["layer_types"].append("sliding_attention")
FP8, KEEP_ALL = {"engine": {"kvCacheDtype": "fp8"}}, "--disable-hybrid-kv-cache-manager"


def speculation(method, **more):
    return ["--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3} | more)]


def on(prefill, decode):
    return {"pools": {"prefill": {"gpu": prefill}, "decode": {"gpu": decode}}}


def with_args(prefill, decode):
    return {"pools": {"prefill": {"args": prefill}, "decode": {"args": decode}}}


def commands(folder, config=CONFIG_8B, **keys):
    site = site_for(folder, config, **keys)
    return [worker_command(site, role, PORTS) for role in (Role.PREFILL, Role.DECODE)]


@pytest.mark.parametrize(
    ("keys", "backend"),
    [
        (on("b200", "h200"), "FLASH_ATTN"),
        (on("h100", "gb300"), "FLASH_ATTN"),
        (on("l40s", "h100") | FP8, "FLASHINFER"),
        (on("b200", "h200") | {"engine": {"args": ["--attention-backend=TRITON_ATTN"]}}, "TRITON_ATTN"),
        (on("h100", "h200"), None),
        (on("b200", "b300") | FP8, None),
    ],
)
def test_gpus_of_two_generations_get_one_attention_backend(tmp_path, keys, backend):
    assert [flags(command).get("attention-backend") for command in commands(tmp_path, **keys)] == [backend] * 2


@pytest.mark.parametrize(
    "args",
    [
        [KEEP_ALL],
        speculation("eagle3", model="org/draft"),
        ["-sc", '{"method": "deepseek_mtp"}'],
        ["--speculative_config.method=mtp", "--speculative_config.num_speculative_tokens", "2"],
        ["--spec-method", "eagle", "--spec-model=org/draft"],
    ],
)
def test_a_pool_takes_over_what_only_the_other_states(tmp_path, args):
    for keys in (with_args([], args), with_args(args, [])):
        assert [list(command.arguments[-len(args) :]) for command in commands(tmp_path, **keys)] == [args, args]


def test_what_leaves_the_kv_as_it_is_may_differ(tmp_path):
    assert "speculative-config" not in flags(commands(tmp_path, **with_args([], speculation("ngram")))[0])
    shorter = speculation("mtp", num_speculative_tokens=1)
    assert list(commands(tmp_path, **with_args(shorter, speculation("mtp")))[0].arguments[-2:]) == shorter


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (LATENT, on("h200", "b200"), "decode.gpu.*one attention backend.*kind of attention"),
        (CONFIG_8B | {"model_type": "gpt_oss"}, on("a100", "h100"), "kind of attention"),
        (CONFIG_8B, on("b200", "h200") | FP8, "FP8 KV"),
        (CONFIG_8B | {"head_dim": 256}, on("b200", "h200"), "heads of 256"),
        (
            CONFIG_8B,
            with_args(speculation("eagle3", model="a"), speculation("eagle3", model="b")),
            "speculative-config",
        ),
        (CONFIG_8B, with_args(speculation("ngram"), speculation("mtp")), "speculative-config"),
        (CONFIG_8B, with_args([KEEP_ALL], [f"--no-{KEEP_ALL[2:]}"]), KEEP_ALL),
        (CONFIG_8B, with_args(["-ac.backend=FLASHINFER"], []), "--attention-config cannot be set here"),
        (CONFIG_8B, with_args([], ["--decode-context-parallel-size", "2"]), "blocks would be larger"),
        (CONFIG_8B, {"engine": {"args": ["-dcp=2"]}}, "blocks would be larger"),
        (CONFIG_8B, {"engine": {"args": ["--prefill_context_parallel=2"]}}, "blocks would be larger"),
    ],
)
def test_pools_that_cannot_be_made_to_match_are_refused(tmp_path, config, keys, message):
    with pytest.raises(InputError, match=message):
        commands(tmp_path, config, **keys)


UPSTREAM = """
import json, sys, torch
from unittest.mock import patch
from vllm.config import CacheConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

model = ModelConfig(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True)
config = VllmConfig(model_config=model, cache_config=CacheConfig(block_size=256))
config.cache_config.kv_cache_layout = "LBHNC"
with patch("vllm.config.utils.hash_factors") as hashed:
    metadata.compute_nixl_compatibility_hash(config, "any")

layer = dict(block_size=256, num_kv_heads=8, head_size=128, dtype=torch.bfloat16)
kinds = {"full_attention": FullAttentionSpec(**layer)}
kinds["sliding_attention"] = SlidingWindowSpec(sliding_window=1024, **layer)
config.scheduler_config.async_scheduling, config.scheduler_config.disable_hybrid_kv_cache_manager = True, False
needs = []
for config.scheduler_config.max_num_batched_tokens in (2048, 8192, 16384):
    specs = {f"layers.{index}": kinds[kind] for index, kind in enumerate(json.loads(sys.argv[2]))}
    groups = kv_cache_utils.get_kv_cache_groups(config, specs)
    needs.append(kv_cache_utils._max_memory_usage_bytes_from_groups(config, groups))
print(json.dumps({"handshake": sorted(hashed.call_args.args[0]), "needs": needs}))
"""


@pytest.fixture(scope="module")
def upstream(tmp_path_factory, cpu_python):
    folder = tmp_path_factory.mktemp("upstream")
    model = offline_model(folder, CONFIG_8B | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]})
    return run_in_engine(cpu_python, folder, "-c", UPSTREAM, model, json.dumps(WINDOWED["layer_types"]))


@pytest.mark.cpu_engine
def test_all_that_vllm_hashes_for_the_handshake_is_accounted_for(upstream):
    assert sorted(HANDSHAKE) == upstream["handshake"]


@pytest.mark.cpu_engine
def test_the_kv_that_a_windowed_model_needs_to_start_is_vllms_own_figure(upstream, tmp_path):
    def needed(gpu):
        checked = load_spec(write_spec(tmp_path, source=offline_model(tmp_path, WINDOWED), **on(gpu, gpu)))
        model = checked.spec.models["m"]
        return Footprint(model, model.pools.decode, checked.shapes["m"]).bytes_to_start(40_960)

    assert [needed(gpu) for gpu in ("l40s", "h100", "b200")] == upstream["needs"]
    assert needed("a100") == needed("l40s")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (on("h100", "h200"), r"decode.gpu: .*h100 on prefill and h200 here"),
        ({"pools": {"prefill": {"gpus": 2}}}, r"gpus: .*2 on prefill and 1 here"),
        ({"pools": {"prefill": {"gpus": 2}, "decode": {"gpus": 2, "dataParallel": 2}}}, "decode.dataParallel"),
        ({"pools": {"decode": {"env": {"A": "secret"}}}}, "decode.env: .*cannot change this; "),
        (with_args(["--max-num-seqs=8"], []), "args: .*cannot change"),
        ({"pools": {"decode": {"pod": {"nodeSelector": {"a": "b"}}}}}, "decode.pod: "),
        ({"pools": {"aggregated": {}}}, "roleChange: .*one role"),
        ({"adapters": {"a": "/a"}}, "roleChange: .*adapters"),
    ],
)
def test_role_change_is_refused_for_what_a_running_worker_cannot_change(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        commands(tmp_path, roleChange=True, **keys)


def test_workers_that_can_change_their_role_are_launched_alike(tmp_path):
    keys = {"simulated": {"gpu": "h100"}, "pools": {"prefill": {"gpu": "H100", "max": 3}}, "cache": {"cpu": "8Gi"}}
    prefill, decode = commands(tmp_path, roleChange=True, toolCallParser="hermes", **keys)
    assert prefill == decode and flags(decode)["dyn-tool-call-parser"] == "hermes"
