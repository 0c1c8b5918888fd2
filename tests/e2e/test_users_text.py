"""A model's name and a prompt stay text on their way through command lines, Envoy, and a load test's files."""

import csv
import json

import pytest
import yaml
from aiohttp import web

from orchestrator.errors import InputError
from orchestrator.spec.load import load_spec
from tests.support.client import ask
from tests.support.deployment import running, trimtab
from tests.support.fake_server import serving
from tests.support.specs import model_section

pytestmark = pytest.mark.slow

HOSTILE = '=1+1,"<script>alert(1)</script>$(touch made)%REQ(authorization)%[red]'


def spec_with(folder, name):
    model = model_section(engine={"kind": "mock"}, pools={"aggregated": {}})
    (folder / "spec.yaml").write_text(yaml.safe_dump({"models": {name: model}, "gateway": {}}))
    return folder / "spec.yaml"


def test_a_name_with_every_allowed_sign_is_served_as_written(tmp_path):
    name = "Org/model-1.5_b:v2@x+y"
    with running(spec_with(tmp_path, name)) as up:
        for headers in ({}, {"x-model": name}):
            assert ask(up.url, HOSTILE, model=name, headers=headers).headers["x-variant"] == name
        assert name in trimtab("status", "--controller", up.controller).stdout


@pytest.mark.parametrize("name", ["--help", "a b", "a\n", "$(x)", "%REQ(x)%", "<b>", "../up", "{{x}}", "x" * 129])
def test_any_other_name_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"not allowed|at most 128"):
        load_spec(spec_with(tmp_path, name))


def test_neither_a_name_nor_a_servers_words_become_markup_or_a_formula(tmp_path):
    async def refuse(request):
        assert (await request.json())["model"] == HOSTILE
        return web.Response(text=f"data: {json.dumps({'error': HOSTILE})}\n\n", content_type="text/event-stream")

    with serving(refuse) as url:
        trimtab("bench", url, f"--model={HOSTILE}", "--workload=steady", "--rate=9", "--duration=1s", "--out", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    rows = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))
    assert {row["error"] for row in rows} == {"error in stream"}
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())
