"""What releases have stored still opens whole. Each folder's samples were made by that commit; never make them anew.

`tests/usage/test_totals.py` imports the sample of usage.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web

from orchestrator.control.overrides import Overrides
from orchestrator.sizing.profile import read_profile
from orchestrator.spec.load import load_spec
from orchestrator.traffic.trace import read_trace
from orchestrator.worker.vision.projector import Projector
from tests.support.control_plane import ControlPlane
from tests.support.deployment import trimtab
from tests.support.fake_server import serving
from tests.support.jobs import batch_arguments, ids_in

FIRST, SECOND = (Path(__file__).with_name(commit) for commit in ("7661e17", "85fb62e"))


@pytest.mark.parametrize("path", sorted(FIRST.glob("spec-*.yaml")), ids=lambda path: path.stem)
def test_a_spec_loads(path):
    assert [model.targets.ttft for model in load_spec(path).spec.models.values()] == [2]


def test_controller_state_is_read_whole():
    stored = (FIRST / "controller-state.json").read_text()
    assert json.loads(Overrides.from_json(stored, "it").to_json()) == json.loads(stored)


def test_a_projector_gives_the_same_tokens():
    assert Projector(FIRST / "projector", 2).project(np.float32([[1, 2, 3]])).tolist() == [[[1, 4], [9, 6]]]


def test_a_batch_goes_on_with_only_the_row_that_had_failed(tmp_path):
    folder, asked = shutil.copytree(FIRST / "batch", tmp_path / "batch"), []

    async def answer(request):
        asked.append((await request.json())["messages"][0]["content"])
        return web.json_response({"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}]})

    with serving(answer) as url:
        assert trimtab(*batch_arguments(url, folder)).returncode == 0
    assert asked == ["row-00002"] and len(ids_in(folder / "out.jsonl")) == 3
    assert (folder / "out.jsonl").read_text().startswith((FIRST / "batch/out.jsonl").read_text())


def keys_of(value, path=""):
    if isinstance(value, dict):
        return {path, *(key for name, inner in value.items() for key in keys_of(inner, f"{path}.{name}"))}
    return keys_of(value[0], path) if isinstance(value, list) and value else {path}


def test_a_result_has_every_key_that_it_had(tmp_path):
    run = trimtab("simulate", FIRST / "spec-mock.yaml", "--trace", FIRST / "trace.csv", "--out", tmp_path, "--json")
    assert keys_of(json.loads(run.stdout)) >= keys_of(json.loads((FIRST / "result.json").read_text()))


def test_the_autoscaler_goes_on_from_its_state_and_its_events():
    plane, events = ControlPlane(), (SECOND / "events.json").read_text()
    plane.backend.documents = {"autoscaler of m": (SECOND / "autoscaler.json").read_text(), "events": events}
    plane.backend.fleet.now_s = 400  # when the sample was stored, under 20 requests a second
    plane.run(1, rate=20)
    decode = plane.pool("decode")
    assert not plane.status.problems and decode.startup_s < 20 and decode.load_ahead > 3
    assert {text for _, text in json.loads(events)["changes"]} <= {
        one.reason for one in plane.controller.recorder.history.changes
    }


def test_a_recorded_trace_and_profile_are_read_as_that_release_showed_them():
    shown, profile = json.loads((SECOND / "recorded-shown.json").read_text()), read_profile(SECOND / "profile.npz")
    assert read_trace(SECOND / "recorded.jsonl.gz").facts() == pytest.approx(shown["trace"])
    assert {"kv_tokens": list(profile.kv_tokens), "startup_s": profile.startup_s} == shown["profile"]


@pytest.fixture
def distilled(tmp_path):
    return shutil.copytree(SECOND / "distill", tmp_path / "distill")


def test_a_finished_student_is_known_as_such_and_not_trained_again(distilled):
    files = ("--student=./base", "--requests=requests.jsonl", "--answers=answers.jsonl", "--out=student")
    run = trimtab("distill", *files, "--rank=1", "--epochs=1", "--json", cwd=distilled)
    assert run.returncode == 0 and "Training" not in run.stderr, run.stderr
    assert json.loads(run.stdout) == json.loads((SECOND / "distill/student/result.json").read_text())


def test_semantic_ids_still_stand_for_their_items(distilled):
    code = (distilled / "ids/ids.csv").read_text().splitlines()[4].partition(",")[2]
    assert trimtab("semantic-ids", "rewrite", distilled / "ids", "Book number 3 of the row").stdout == f"{code}\n"
    assert "Book number 3 of the row" in trimtab("semantic-ids", "decode", distilled / "ids", code).stdout


@pytest.mark.cpu_engine
def test_a_stored_quantizer_gives_a_new_item_the_code_of_its_twin(distilled):
    (distilled / "new.csv").write_text("id,title\ntwin,Another book\n")
    np.save(distilled / "new.npy", np.load(distilled / "embeddings.npy")[3:4])
    run = trimtab("semantic-ids", "encode", "ids", "new.csv", "--embeddings=new.npy", cwd=distilled, timeout_s=900)
    codes = dict(line.split(",") for line in (distilled / "ids/ids.csv").read_text().splitlines())
    assert run.returncode == 0 and codes["twin"][:15] == codes["3"][:15], run.stderr
