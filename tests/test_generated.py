import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from scripts.generate import FILES, values_schema

PROTO = Path("orchestrator/control/api/control.proto")


@pytest.mark.parametrize("path", FILES, ids=str)
def test_what_follows_from_the_specs_model_is_current(path):
    assert path.read_text() == FILES[path](), "run: uv run python -m scripts.generate"


def test_the_chart_takes_every_default_that_its_schema_offers():
    definitions = json.loads(values_schema())["definitions"]
    keys = [key for section in definitions.values() for key in section.get("properties", {}).values()]
    with_default = [key for key in keys if "default" in key]
    assert with_default
    for key in with_default:
        jsonschema.validate(key["default"], key | {"definitions": definitions}, jsonschema.Draft7Validator)


def test_the_grpc_code_matches_the_proto(tmp_path):
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--python_out={tmp_path}", PROTO], check=True)

    def descriptor(folder):
        lines = (folder / PROTO.with_name("control_pb2.py")).read_text().splitlines()
        return next(line for line in lines if "AddSerializedFile" in line)

    assert descriptor(tmp_path) == descriptor(Path())
