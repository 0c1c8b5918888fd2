from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.load import load_spec
from orchestrator.spec.model import Spec
from tests.support.specs import load_offline, offline_model, write_spec

PLAIN = "models:\n  m:\n    source: ./model\n    targets: {ttft: 2s, itl: 50ms}\n"


def load_bytes(folder, content):
    offline_model(folder)
    (folder / "spec.yaml").write_bytes(content)
    return load_spec(folder / "spec.yaml").spec


def test_source_and_targets_are_enough(tmp_path):
    model = load_bytes(tmp_path, PLAIN.encode()).models["m"]
    assert (model.engine.kind, model.router.mode, model.targets.attainment) == ("gpu", "kv", 0.95)
    assert {role: (pool.min, pool.max) for role, pool in model.pools.by_role().items()} == {
        "prefill": (1, 8),
        "decode": (1, 8),
    }
    assert model.folder == tmp_path / "model"


def test_the_engine_flag_brings_that_engines_defaults(tmp_path):
    model = load_spec(write_spec(tmp_path, source=offline_model(tmp_path)), EngineKind.CPU).spec.models["m"]
    assert (model.engine.block_size, model.engine.max_model_len, model.pools.decode.max) == (32, 2048, 2)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n\n{PLAIN}\n\n".encode(),
    ],
)
def test_a_spec_reads_the_same_however_it_was_saved(tmp_path, content):
    assert load_bytes(tmp_path, content) == load_bytes(tmp_path, PLAIN.encode())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "    poools: {}\n", r"spec.yaml:5: models.m.poools: unknown key; did you mean pools\?"),
        (PLAIN + "    source: other\n", "spec.yaml:5: the key source is repeated"),
        (PLAIN.replace("2s", "2"), "spec.yaml:4: models.m.targets.ttft: 2 is not a duration"),
        (PLAIN.replace("    source", "\tsource"), "indent with spaces"),
        (PLAIN.replace("source: ", "source:\u00a0"), "line 3 has a no-break space"),
        ("models:\n  m: {source: x}\n", "models.m.targets: this key is required"),
        ("", "a spec is a YAML mapping"),
        (PLAIN + "    pools: {aggregated: {}, decode: {}}\n", "aggregated alone"),
        ("a: " + "[" * 5000, "nested more than 32 deep"),
        ("a: &a [*a]", "aliases expanded"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 25)), "100,000 values"),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_spec_is_refused_with_its_place_and_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_bytes(tmp_path, text.encode())


def test_a_spec_survives_the_trip_to_the_controller(tmp_path):
    spec = load_offline(tmp_path, cache={"cpu": "96Gi", "disk": {"size": "1Ti", "path": "kv"}}).spec
    assert Spec.model_validate_json(spec.to_json()).model_dump() == spec.model_dump()


@pytest.mark.parametrize("path", sorted(Path("examples").rglob("*.yaml")), ids=str)
def test_the_examples_are_valid(path):
    assert load_spec(path).spec.models
