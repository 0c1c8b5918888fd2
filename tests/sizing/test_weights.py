"""The size of a model's weights, against figures worked out by hand."""

import json

import httpx
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from benchmarks.model_sizes import CONFIGS, ours, theirs
from orchestrator.errors import InputError
from orchestrator.sizing.shape import ModelShape, config_at
from orchestrator.spec.load import load_spec
from tests.support.specs import offline_model, write_spec

SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 1000,
    "intermediate_size": 3000,
    "num_attention_heads": 10,
    "num_key_value_heads": 5,
    "vocab_size": 20_000,
}
TABLE, ATTENTION, MLP = 20e6, 3e6, 9e6  # parameters; the last two in each layer
SPARSE = SMALL | {"n_routed_experts": 16, "moe_intermediate_size": 500}
EXPERT = 1.5e6
FP4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 16}}


def shape_of(folder, config=SMALL, **keys):
    return load_spec(write_spec(folder, source=offline_model(folder, config), **keys)).shapes["m"]


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (SMALL, 2 * TABLE + 4 * (ATTENTION + MLP)),
        (SMALL | {"tie_word_embeddings": True}, TABLE + 4 * (ATTENTION + MLP)),
        (SMALL | {"model_type": "gpt_neox"}, 2 * TABLE + 4 * (ATTENTION + MLP * 2 / 3)),
        (SPARSE, 2 * TABLE + 4 * (ATTENTION + 16 * EXPERT)),
        (SPARSE | {"n_shared_experts": 2}, 2 * TABLE + 4 * (ATTENTION + 18 * EXPERT)),
        (SPARSE | {"shared_expert_intermediate_size": 2000}, 2 * TABLE + 4 * (ATTENTION + 20 * EXPERT)),
        (SPARSE | {"first_k_dense_replace": 3}, 2 * TABLE + 4 * ATTENTION + 3 * MLP + 16 * EXPERT),
        (SPARSE | {"decoder_sparse_step": 2}, 2 * TABLE + 4 * ATTENTION + 2 * MLP + 32 * EXPERT),
        (
            {"text_config": SMALL, "vision_config": {"depth": 10, "hidden_size": 100, "intermediate_size": 300}},
            2 * TABLE + 4 * (ATTENTION + MLP) + 1e6,
        ),
    ],
)
def test_parameters_are_counted_by_the_kind_of_each_layer(config, parameters):
    assert ModelShape.from_config(config).parameters == parameters


@pytest.mark.parametrize(
    ("scheme", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8"}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128, 4 + 20 / 128),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 32, "modules_to_not_convert": ["self_attn"]}, 16, 4.625),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "dynamic": {"-:.*mlp.*": {}}}, 8, 16),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, 8),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": FP4_GROUP}, "ignore": ["re:.*attn.*"]}, 16, 4.5),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": FP4_GROUP, "b": {"targets": ["re:.*mlp.*"], "weights": {"num_bits": 8}}},
            },
            4.5,
            8,
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_*"]},
            16,
            4.5,
        ),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}, 8, 8),
    ],
)
def test_quantization_shrinks_the_layers_that_it_covers_and_not_the_embeddings(scheme, attention_bits, mlp_bits):
    expected = 2 * TABLE * 2 + 4 * (ATTENTION * attention_bits + MLP * mlp_bits) / 8
    assert ModelShape.from_config(SMALL | {"quantization_config": scheme}).weight_bytes() == pytest.approx(expected)


def test_mxfp4_covers_only_the_experts():
    shape = ModelShape.from_config(SPARSE | {"quantization_config": {"quant_method": "mxfp4"}})
    assert shape.weight_bytes() == (2 * TABLE + 4 * ATTENTION) * 2 + 64 * EXPERT * 4.25 / 8


@pytest.mark.parametrize("args", [["--quantization=fp8"], ["-q", "fp8"], ["--quantization", "fp8_per_block"]])
def test_quantization_in_the_engines_arguments_counts(tmp_path, args):
    assert shape_of(tmp_path, engine={"args": args}).weight_bytes() == 2 * TABLE * 2 + 4 * (ATTENTION + MLP)


def test_modelopts_own_file_is_read(tmp_path):
    offline_model(tmp_path)
    scheme = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (tmp_path / "model/hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    shape = shape_of(tmp_path)
    assert (shape.weight_bytes(), shape.has_fp8_kv) == (2 * TABLE * 2 + 4 * (ATTENTION + MLP), True)


def test_a_whole_checkpoint_is_weighed_as_the_engine_loads_it(tmp_path):
    offline_model(tmp_path)
    tensors = {
        "model.embed_tokens.weight": np.zeros(500_000, np.float32),
        "model.layers.3.mlp.up_proj.qweight": np.zeros(250_000, np.int32),
        "model.layers.4.eh_proj.weight": np.zeros(500_000, np.float16),
    }
    save_file(tensors, tmp_path / "model/one.safetensors")
    index = tmp_path / "model/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors"}}))
    assert shape_of(tmp_path).weight_bytes() == pytest.approx(2e6, rel=1e-3)
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "still-downloading.safetensors"}}))
    assert shape_of(tmp_path).weight_bytes() == 176e6


def test_an_unknown_quantization_is_said_and_not_guessed(tmp_path):
    config = SMALL | {"num_hidden_layers": 999, "hidden_size": 8000, "quantization_config": {"quant_method": "novel"}}
    (remark,) = load_spec(write_spec(tmp_path, source=offline_model(tmp_path, config))).remarks
    assert "'novel', is unknown, so the fit is not checked" in remark


@pytest.mark.parametrize("fault", [{"num_hidden_layers": 10**9}, {"hidden_size": -1}, {"layer_types": ["one"]}])
def test_a_configuration_that_makes_no_sense_is_not_sized(tmp_path, fault):
    assert shape_of(tmp_path, SMALL | fault) is None


def test_a_configuration_that_is_not_json_is_refused_with_the_line(tmp_path):
    spec = write_spec(tmp_path, source=offline_model(tmp_path))
    (tmp_path / "model/config.json").write_text('{\n"hidden_size": 64,\n}')
    with pytest.raises(InputError, match=r"source: its config\.json is not JSON.*line [23]"):
        load_spec(spec)


def test_the_hub_is_asked_for_the_pinned_commit_and_not_at_all_when_offline(tmp_path, monkeypatch):
    asked = []

    def answer(request):
        asked.append(request.url.path)
        return httpx.Response(200, json=SMALL) if request.url.path.endswith("/config.json") else httpx.Response(404)

    monkeypatch.setattr(
        "orchestrator.sizing.shape.get_session", lambda: httpx.Client(transport=httpx.MockTransport(answer))
    )
    spec = write_spec(tmp_path, source=f"Qwen/Qwen3-8B@{'a' * 40}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (load_spec(spec).shapes["m"].layers, asked) == (36, [])  # from the bundled configuration
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_spec(spec).shapes["m"].layers == 4
    assert asked[0] == f"/Qwen/Qwen3-8B/resolve/{'a' * 40}/config.json"


def test_every_bundled_configuration_can_be_weighed():
    assert len(CONFIGS) > 80
    assert [name for name, path in CONFIGS.items() if not ModelShape.from_config(config_at(path)).is_weighed] == []


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama/Meta-Llama-3.1-405B",
        "Qwen/Qwen3-235B-A22B",
        "nvidia/Kimi-K2.6-NVFP4",
        "nvidia/Llama-3.1-70B-Instruct-FP8",
        "stepfun-ai/Step-3.7-Flash",
    ],
)
def test_sizes_on_eight_gpus_agree_with_nvidias(name):
    assert list(ours(name, 8)) == pytest.approx(list(theirs(name, 8)), rel=0.05)
