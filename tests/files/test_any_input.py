"""Any input gives a value that makes sense, or our own error. Never a traceback."""

import json
import math
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.base import OVERRIDES
from orchestrator.backends.key_text import read_key_file
from orchestrator.batch.rows import survey
from orchestrator.errors import InputError
from orchestrator.gateway.keys import read_keys
from orchestrator.spec.load import load_spec
from orchestrator.spec.model import Spec
from orchestrator.spec.units import parse_duration, parse_size
from orchestrator.traffic.trace import read_trace
from tests.support.control_plane import ControlPlane, model
from tests.support.damage import damaged_bytes, damaged_data, values
from tests.support.jobs import row
from tests.support.specs import CONFIG_8B

SPEC = {
    "gpuBudget": 16,
    "gateway": {"keysFile": "keys", "maxBody": "8MB"},
    "models": {
        "m": {
            "source": "./model",
            "targets": {"ttft": "2s", "itl": "50ms", "attainment": "95%"},
            "engine": {"kind": "gpu", "maxModelLen": 8192, "args": ["--seed=1"], "env": {"A": "b"}},
            "pools": {"prefill": {"min": 1, "max": 4, "gpus": 2, "gpu": "h100"}, "decode": {"memory": "64Gi"}},
            "cache": {"cpu": "200Gi", "disk": {"size": "1Ti", "path": "kv"}},
            "adapters": {"tuned": "./lora"},
        }
    },
}
TRACES = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n2023-11-16 18:15:50.99,396,109\n",
    "Timestamp;Request tokens;Response tokens\n5,5;1.472;18\n45;1087;230\n",
    '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}\n' * 2,
)
STATE = json.loads(Path("tests/released/7661e17/controller-state.json").read_text())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "input"


def as_json(data):
    return json.dumps(data).encode()


def read_spec(file, content, config=CONFIG_8B):
    (file.parent / "model").mkdir(exist_ok=True)
    (file.parent / "model/config.json").write_bytes(as_json(config))
    file.write_bytes(content)
    return load_spec(file).spec


def test_the_undamaged_spec_is_good(file):
    assert read_spec(file, as_json(SPEC)).models["m"].pools.prefill.gpus == 2


@given(damaged_bytes(yaml.safe_dump(SPEC)) | damaged_data(SPEC).map(lambda data: yaml.safe_dump(data).encode()))
def test_a_spec_that_loads_reaches_the_controller_unchanged(file, content):
    with suppress(InputError):
        spec = read_spec(file, content)
        assert Spec.model_validate_json(spec.to_json()).to_json() == spec.to_json()


@given(damaged_data(CONFIG_8B | {"num_experts": 8, "quantization_config": {"quant_method": "awq", "bits": 4}}))
def test_a_models_configuration_is_sized_skipped_or_refused(file, config):
    with suppress(InputError):
        assert read_spec(file, as_json(SPEC), config).models.keys() == {"m"}


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@given(values | damaged_bytes("96Gi", "1.5 TB", "1m30s", "50ms").map(lambda content: content.decode(errors="replace")))
def test_a_size_or_a_duration_is_finite_and_not_negative(parse, value):
    try:
        assert 0 <= parse(value) < math.inf
    except ValueError as error:
        assert " is not a " in str(error)


@given(st.integers(1, 10**6), st.sampled_from(["", " "]))
def test_units_multiply_exactly(number, space):
    assert parse_size(f"{number}{space}Gi") == parse_size(f"{1024 * number}{space}MiB") == number * 2**30
    assert parse_duration(f"{number}m{space}30s") == 60 * number + 30


@given(damaged_bytes(*TRACES) | damaged_data(json.loads(TRACES[2].splitlines()[0])).map(as_json))
def test_a_trace_begins_at_zero_and_is_in_order(file, content):
    file.write_bytes(content)
    with suppress(InputError):
        requests = read_trace(file).requests
        times_s = [request.due_s for request in requests]
        assert times_s == sorted(times_s) and times_s[0] == 0 and math.isfinite(times_s[-1])
        assert all(request.input_tokens > 0 and request.output_tokens > 0 for request in requests)


@given(damaged_bytes("# clients\nweb: sk-first-secret-0123456\n'batch': {keys: [\"other-secret-1\"]}\n"))
def test_keys_are_distinct_and_no_message_quotes_one(file, content):
    file.write_bytes(content)
    with suppress(InputError):
        keyring = read_keys(read_key_file(file))
        keys = [key for own in keyring.keys.values() for key in own]
        assert len(set(keys)) == len(keys) and all(len(key) >= 8 and key.isascii() for key in keys)
        assert "-secret-" not in str(keyring.problem)


@given(damaged_bytes(row("a") + row("b")) | damaged_data(json.loads(row("a"))).map(as_json))
def test_a_batch_has_no_more_rows_than_lines(file, content):
    file.write_bytes(content)
    with suppress(InputError):
        assert 0 < survey(file, chat_only=False).rows <= len(content.splitlines())


@given(damaged_bytes(json.dumps(STATE)) | damaged_data(STATE).map(as_json))
def test_no_stored_state_ends_the_controller_or_takes_a_pool_out_of_its_bounds(content):
    plane = ControlPlane({"m": model(), "next": model(variantOf="m", weight="10%")})
    plane.backend.documents[OVERRIDES] = content.decode(errors="replace")
    plane.run(2, rate=1)
    assert plane.status.models or "cannot be read" in plane.status.problems[0]
    assert all(1 <= size <= 12 for name in ("m", "next") for size in plane.sizes(name).values())
