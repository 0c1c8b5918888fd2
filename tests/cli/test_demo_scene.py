"""The demo's scene in virtual time, where a busy machine cannot make it miss."""

import json

import pytest

from orchestrator.cli.demo_scene import demo_requests, demo_spec
from orchestrator.simulator.dynamo import write_requests
from tests.support.deployment import trimtab

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("startup_s", [4, 10], ids=["an idle machine", "a busy one"])
def test_the_demo_holds_its_targets_while_both_pools_grow_and_shrink(tmp_path, startup_s):
    demo_spec(tmp_path)
    spec = tmp_path / "spec.yaml"
    spec.write_text(spec.read_text().replace("startup: 2s", f"startup: {startup_s}s"))  # the process starts, too
    write_requests(demo_requests(), tmp_path / "trace.jsonl")
    run = trimtab("simulate", spec, "--trace", tmp_path / "trace.jsonl", "--out", tmp_path / "out", "--json")
    result = json.loads(run.stdout)
    assert result["holds"] and "from decode to prefill" in str(result["timeline"])
    for role in ("prefill", "decode"):
        sizes = [change["desired"][role] for change in result["timeline"]]
        assert sizes[0] < max(sizes) > sizes[-1]
