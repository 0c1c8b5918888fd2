"""What the first release offered and stored still works. That release made the files in v1/; never make them anew."""

import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web

from orchestrator.control.overrides import Overrides
from orchestrator.spec.load import load_spec
from orchestrator.worker.vision.projector import Projector
from tests.support.deployment import trimtab
from tests.support.fake_server import serving
from tests.support.jobs import batch_arguments, ids_in

V1 = Path(__file__).with_name("v1")


def exists(name):
    path, _, member = name.partition(":")
    owner, _, attribute = member.rpartition(".")
    found = pkgutil.resolve_name(f"{path}:{owner}")
    fields = (getattr(found, table, ()) for table in ("model_fields", "__dataclass_fields__"))
    return hasattr(found, attribute) or any(attribute in table for table in fields)


def test_every_public_name_is_still_there():
    assert [name for name in (V1 / "names.txt").read_text().split() if not exists(name)] == []


@pytest.mark.parametrize("path", sorted(V1.glob("spec-*.yaml")), ids=lambda path: path.stem)
def test_a_spec_loads(path):
    assert [model.targets.ttft for model in load_spec(path).spec.models.values()] == [2]


def test_controller_state_is_read_whole():
    stored = (V1 / "controller-state.json").read_text()
    assert json.loads(Overrides.from_json(stored).to_json()) == json.loads(stored)


def test_a_projector_gives_the_same_tokens():
    assert Projector(V1 / "projector", 2).project(np.float32([[1, 2, 3]])).tolist() == [[[1, 4], [9, 6]]]


def test_a_batch_goes_on_with_only_the_row_that_had_failed(tmp_path):
    folder, asked = shutil.copytree(V1 / "batch", tmp_path / "batch"), []

    async def answer(request):
        asked.append((await request.json())["messages"][0]["content"])
        return web.json_response({"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}]})

    with serving(answer) as url:
        assert trimtab(*batch_arguments(url, folder)).returncode == 0
    assert asked == ["row-00002"] and len(ids_in(folder / "out.jsonl")) == 3
    assert (folder / "out.jsonl").read_text().startswith((V1 / "batch/out.jsonl").read_text())


def keys_of(value, path=""):
    if isinstance(value, dict):
        return {path, *(key for name, inner in value.items() for key in keys_of(inner, f"{path}.{name}"))}
    return keys_of(value[0], path) if isinstance(value, list) and value else {path}


def test_a_result_has_every_key_that_it_had(tmp_path):
    run = trimtab("simulate", V1 / "spec-mock.yaml", "--trace", V1 / "trace.csv", "--out", tmp_path, "--json")
    assert keys_of(json.loads(run.stdout)) >= keys_of(json.loads((V1 / "result.json").read_text()))
