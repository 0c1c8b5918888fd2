"""Whether a model fits its pools' GPUs, and how much KV they then hold."""

from importlib.resources import files

import pytest
import yaml
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from orchestrator.errors import InputError
from orchestrator.pools import Role
from orchestrator.sizing.memory import tier_sizes
from orchestrator.spec.choices import REASONING_PARSERS, TOOL_CALL_PARSERS, EngineKind
from orchestrator.spec.gpus import GPUS, find_gpu
from orchestrator.spec.load import load_spec
from orchestrator.spec.units import GIB
from tests.support.specs import CONFIG_8B, offline_model, write_spec

CONFIG_32B = CONFIG_8B | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
CONFIG_32B |= {"num_attention_heads": 64}
CONFIG_73B = CONFIG_32B | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568}
CONFIG_73B |= {"max_position_embeddings": 8192}
SPARSE = CONFIG_8B | {"num_experts": 128, "moe_intermediate_size": 1536}  # 174 GB of experts, and 5.5 GB beside them
SIX_HEADS = CONFIG_8B | {"num_attention_heads": 24, "num_key_value_heads": 6}
LATENT = CONFIG_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
SLIDING = CONFIG_8B | {"sliding_window": 768, "layer_types": ["sliding_attention", "full_attention"] * 18}
RECURRENT = CONFIG_8B | {"full_attention_interval": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 32}
RECURRENT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
LAYER_BYTES = 4096  # of KV for each token, in CONFIG_8B


def load(folder, config, kind=None, **keys):
    return load_spec(write_spec(folder, source=offline_model(folder, config), **keys), kind)


def both(**keys):
    return {"pools": {"prefill": keys, "decode": keys}}


def split(prefill, decode):
    return {"pools": {"prefill": {"gpus": prefill}, "decode": {"gpus": decode}}}


def tiers(folder, config, **keys):
    checked = load(folder, config, **keys)
    return tier_sizes(checked.spec.models["m"], Role.PREFILL, checked.shapes["m"])


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (
            CONFIG_73B,
            {},
            "145 GB of weights do not fit on 1 GPU of 80 GB; 2 GPUs would do.*assum.*name the.*`gpu`",
        ),
        (CONFIG_73B, both(gpu="l40s", gpus=2), "do not fit on 2 l40s GPUs; 4 GPUs would do$"),
        (CONFIG_73B, both(gpu="40Gi"), "do not fit on 1 GPU of 40Gi; 4 GPUs would do$"),
        (CONFIG_73B, both(gpus=8, dataParallel=8), "in 8 ranks; 2 GPUs would do without `dataParallel`"),
        (CONFIG_73B, both(gpus=2, args=["--gpu-memory-utilization", "0.5"]), "4 GPUs would do"),
        (CONFIG_73B, both(gpus=2) | {"engine": {"dtype": "float32"}}, "291 GB of weights"),
        (CONFIG_73B, both(gpus=2) | {"engine": {"kvCacheSize": "30Gi"}}, "less than the 30 GiB of engine.kvCacheSize"),
        (SPARSE | {"num_experts": 512}, both(gpus=8), "gpus: 16 and nodes: 2, or else 8 rtx_pro_6000_server GPUs"),
        (SPARSE | {"num_experts": 4096}, both(gpus=8), "no layout has enough; use pipelineParallel"),
        (CONFIG_8B, both(gpu="l4"), "too little for one request of 40,960 tokens; set engine.maxModelLen to 24576 or"),
        (CONFIG_8B, {"engine": {"kvCacheSize": "1Gi"}}, "less than one request of 40,960"),
        (CONFIG_8B, both(gpus=16), "prefill.gpus.*a node has at most 8 GPUs; set nodes: 2"),
        (CONFIG_8B, both(gpus=8, gpu="gb200"), "at most 4"),
        (CONFIG_8B, both(gpu="voodoo"), "prefill.gpu.*l40s.*or give its memory"),
        (CONFIG_8B, both(gpus=4, dataParallel=3), r"dataParallel.*must divide `gpus` \(4\)"),
        (CONFIG_8B, both(expertParallel=True), "expertParallel.*no experts"),
        (SPARSE | {"num_experts": 4}, both(gpus=8, expertParallel=True), "one of the model's 4 experts"),
        (SIX_HEADS, both(gpus=4), "gpus.*6 KV.*: 1, 2$"),
        (SIX_HEADS, both(gpus=3), "gpus.*embed_tokens, which is 151,936 wide, into 3 equal parts"),
        (SPARSE | {"moe_intermediate_size": 100}, both(gpus=8, dataParallel=8), "experts.*100 wide, into 8"),
        (CONFIG_8B | {"num_attention_heads": 24, "num_key_value_heads": 3}, both(gpus=8), "gpus.*3 KV heads"),
        (RECURRENT, both(gpus=8), "4 heads of the model's recurrent layers"),
        (SIX_HEADS | {"vocab_size": 49_152}, split(2, 3), "NIXL.*a multiple"),
        (CONFIG_8B | {"num_key_value_heads": 2}, split(4, 2), "NIXL.*only 2 KV heads"),
        (SLIDING, {"cache": {"cpu": "200Gi"}}, "cache.*sliding-window"),
        (CONFIG_8B | {"model_type": "gemma2", "sliding_window": 4096}, {"cache": {"cpu": "200Gi"}}, "sliding-window"),
        (RECURRENT, {"cache": {"cpu": "200Gi"}}, "cache.*recurrent"),
        (RECURRENT | {"num_key_value_heads": 1}, split(1, 4), "blockSize.*differently in each pool; set 2304"),
        (CONFIG_8B, {"toolCallParser": "nonsense"}, "toolCallParser.*hermes"),
    ],
)
def test_what_cannot_start_is_refused_with_what_would_do(tmp_path, config, keys, message):
    with pytest.raises(InputError, match=f"(?m){message}"):
        load(tmp_path, config, **keys)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (CONFIG_73B, both(gpu="b200")),
        (CONFIG_73B, {"simulated": {"gpu": "B200"}}),
        (CONFIG_73B, both(gpu="H200-SXM", gpus=2) | {"simulated": {"gpu": "l4"}}),
        (CONFIG_73B | {"quantization_config": {"quant_method": "awq", "bits": 4}}, {}),
        (CONFIG_73B, {"engine": {"args": ["--cpu-offload-gb=80"]}}),
        (CONFIG_73B, {"engine": {"kind": "mock"}}),
        (SPARSE, both(gpus=4, dataParallel=4, expertParallel=True)),
        (CONFIG_8B, both(gpus=6, dataParallel=3)),
        (CONFIG_8B | {"num_key_value_heads": 2}, split(2, 8)),
        (LATENT, split(8, 1)),
        (SLIDING, {"cache": {"cpu": "200Gi"}, "engine": {"args": ["--disable-hybrid-kv-cache-manager"]}}),
        (CONFIG_8B | {"sliding_window": 4096, "use_sliding_window": False}, {"cache": {"cpu": "200Gi"}}),
        (RECURRENT, {"engine": {"blockSize": 512}}),
        (CONFIG_8B, {"toolCallParser": "hermes"}),
    ],
)
def test_what_can_start_passes_without_a_remark(tmp_path, config, keys):
    assert load(tmp_path, config, **keys).remarks == []


@pytest.mark.parametrize("kind", [EngineKind.GPU, EngineKind.MOCK])
@pytest.mark.parametrize(("small", "large"), [("prefill", "decode"), ("decode", "prefill")])
def test_each_pool_must_fit_by_itself(tmp_path, kind, small, large):
    with pytest.raises(InputError, match=f"{small}.gpus.*66 GB of weights do not fit on 1 l40s GPU; 2 GPUs") as refusal:
        load(tmp_path, CONFIG_32B, kind, pools={small: {}, large: {"gpus": 4}}, simulated={"gpu": "l40s"})
    assert large not in str(refusal.value)


def test_the_context_that_is_suggested_is_the_longest_that_fits_and_is_called_tight(tmp_path):
    assert "barely fit" in load(tmp_path, CONFIG_8B, engine={"maxModelLen": 24_576}, **both(gpu="l4")).remarks[0]
    with pytest.raises(InputError, match="too little"):
        load(tmp_path, CONFIG_8B, engine={"maxModelLen": 24_576 + 1024}, **both(gpu="l4"))


def test_fp8_weights_leave_their_room_to_kv(tmp_path):
    (plain,) = tiers(tmp_path, CONFIG_32B)
    (fp8,) = tiers(tmp_path, CONFIG_32B | {"quantization_config": {"quant_method": "fp8"}})
    assert (round(plain.bytes / GIB), round(fp8.bytes / GIB)) == (11, 40)


@pytest.mark.parametrize(
    ("config", "pool", "request_bytes"),
    [
        (CONFIG_8B, {}, 36 * 8192 * LAYER_BYTES),
        (CONFIG_8B, {"gpus": 4, "dataParallel": 4}, 36 * 8192 * LAYER_BYTES),
        (CONFIG_8B | {"num_key_value_heads": 2}, {"gpus": 8}, 36 * 8192 * LAYER_BYTES),
        (LATENT, {"gpus": 4}, 36 * 8192 * 4 * 576 * 2),
        (LATENT, {"gpus": 4, "dataParallel": 4}, 36 * 8192 * 576 * 2),
        (SLIDING, {}, 18 * (8192 + 768 + 256) * LAYER_BYTES),
        (RECURRENT, {}, (9 * 8192 + 27 * 2 * 512) * LAYER_BYTES),  # a state takes a block of 512, and is kept twice
    ],
)
def test_the_engine_holds_as_many_of_the_longest_requests_as_its_layers_allow(tmp_path, config, pool, request_bytes):
    (engine,) = tiers(tmp_path, config, engine={"maxModelLen": 8192, "kvCacheSize": 8 * request_bytes}, **both(**pool))
    assert engine.tokens == 8 * 8192


def test_the_ram_tier_keeps_latent_kv_once_however_many_gpus_hold_it(tmp_path):
    one, four = (tiers(tmp_path, LATENT, cache={"cpu": "200Gi"}, **both(gpus=gpus))[1] for gpus in (1, 4))
    assert one.tokens == four.tokens > 4_000_000


def test_enlarged_blocks_get_a_warning_with_the_size_to_set(tmp_path):
    (remark,) = load(tmp_path, RECURRENT).remarks
    assert "blockSize" in remark and remark.endswith("set 512")


def test_the_parsers_are_dynamos():
    assert sorted(REASONING_PARSERS) == sorted(get_reasoning_parser_names())
    assert sorted(TOOL_CALL_PARSERS) == sorted(get_tool_parser_names())


def test_the_gpus_are_those_that_nvidia_describes():
    systems = files("aiconfigurator_core") / "systems"
    names = [folder.name for folder in (systems / "data").iterdir()]
    assert len(names) == len(GPUS)
    for name in names:
        gpu, described = find_gpu(name), yaml.safe_load((systems / f"{name}.yaml").read_text())
        assert 0.93 < gpu.memory_bytes / described["gpu"]["mem_capacity"] <= 1
        assert gpu.per_node == described["node"]["num_gpus_per_node"]
        assert gpu.system == (name if (systems / "data" / name / "gemm" / "vllm").is_dir() else None)


EXPERTS = CONFIG_8B | {"num_experts": 16}


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (CONFIG_8B, {"pools": {"decode": {"gpus": 16}}}, "at most 8 GPUs; set nodes: 2"),
        (CONFIG_8B, {"pools": {"decode": {"gpus": 8, "nodes": 3}}}, "nodes: must divide `gpus`"),
        (CONFIG_8B, {"pools": {"prefill": {"gpus": 2, "nodes": 2}}, "cache": {"cpu": "8Gi"}}, "nodes: the cache tiers"),
        (CONFIG_8B, {"pools": {"decode": {"gpus": 2, "nodes": 2}}, "roleChange": True}, "cannot change its role"),
        (CONFIG_8B, {"pools": {"decode": {"gpus": 4, "nodes": 2, "dataParallel": 4}}}, "ranks share nothing"),
        (EXPERTS, {"pools": {"decode": {"gpus": 8, "nodes": 4, "dataParallel": 2}}}, "each rank is on one node"),
        (CONFIG_8B, {"pools": {"decode": {"gpus": 2, "pipelineParallel": 2}}}, "use an aggregated pool"),
        (CONFIG_8B, {"pools": {"aggregated": {"gpus": 3, "pipelineParallel": 2}}}, "must divide the 3 GPUs"),
    ],
)
def test_a_worker_that_cannot_span_its_nodes_is_refused(tmp_path, config, keys, message):
    with pytest.raises(InputError, match=message):
        load_spec(write_spec(tmp_path, source=offline_model(tmp_path, config), **keys))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_model_that_fits_on_no_node_is_told_the_nodes_that_hold_it(tmp_path, stages):
    def loaded(**layout):
        pools = {"aggregated": {"gpu": "h100", "pipelineParallel": stages} | layout}
        return load_spec(
            write_spec(tmp_path, source="deepseek-ai/DeepSeek-V3", pools=pools, engine={"maxModelLen": 8192})
        )

    with pytest.raises(InputError, match="gpus: 16 and nodes: 2"):
        loaded(gpus=8)
    assert loaded(gpus=16, nodes=2).spec.models["m"].pools.aggregated.tensor_parallel == 16 // stages
