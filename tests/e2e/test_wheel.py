"""A wheel that plain pip has installed, used outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support import deployment
from tests.support.deployment import running, trimtab
from tests.support.jobs import batch_arguments, ids_in, write_rows
from tests.support.specs import linear_profile, write_spec

pytestmark = pytest.mark.slow

TRACE = Path("examples/trace.csv").absolute()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", folder], check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    subprocess.run([folder / "env/bin/pip", "install", "--quiet", "--no-compile", *folder.glob("*.whl")], check=True)
    return folder / "env/bin/trimtab"


@pytest.fixture(autouse=True)
def outside_the_checkout(installed, tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "TRIMTAB", [str(installed)])
    monkeypatch.chdir(tmp_path)


def test_in_the_demo_both_pools_grow_and_shrink_and_no_request_fails(tmp_path):
    run = trimtab("demo")
    assert run.returncode == 0, run.stderr
    assert "timing is simulated" in run.stdout
    result = json.loads((tmp_path / "trimtab-demo/result.json").read_text())
    assert (result["format"], result["engine"], result["failed"], result["timeline"][0]["time_s"]) == (1, "mock", 0, 0)
    assert result["requests"] > 300 and not any(alert["time_s"] == 0 for alert in result["alerts"])
    for role in ("prefill", "decode"):
        sizes = [change["desired"][role] for change in result["timeline"]]
        assert sizes[0] < max(sizes) > sizes[-1], run.stderr


def test_one_spec_is_simulated_and_served_and_takes_a_batch(tmp_path):
    spec = write_spec(
        tmp_path, engine={"kind": "mock"}, batch={}, simulated={"profile": linear_profile(tmp_path, 0.05)}
    )
    assert json.loads(trimtab("simulate", spec, "--trace", TRACE, "--json").stdout)["requests"] > 3000
    ids = write_rows(tmp_path, 20, max_tokens=4)
    with running(spec) as up:
        assert trimtab(*batch_arguments(up.url, tmp_path)).returncode == 0
    assert ids_in(tmp_path / "out.jsonl") == ids
