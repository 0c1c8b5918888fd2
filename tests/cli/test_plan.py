import json

import pytest
import yaml

from orchestrator.planning.search import cheapest_split
from orchestrator.planning.trials import Trial
from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds
from tests.support.deployment import trimtab
from tests.support.specs import linear_profile, offline_model, write_spec

pytestmark = pytest.mark.slow

P, D = Role.PREFILL, Role.DECODE


@pytest.mark.parametrize("guess", [(1, 1), (13, 5), (40, 40)])
def test_the_search_finds_the_cheapest_cell_without_trying_them_all(guess):
    tried = set()

    def attempt(sizes):
        tried.add((sizes[P], sizes[D]))
        holds = sizes[P] >= 12 and sizes[D] >= 4 and sizes[P] + 2 * sizes[D] >= 22
        return Trial(sizes, holds, holds, 0, 0, 0, 0, 0, 0, {})

    best = cheapest_split(attempt, dict(zip((P, D), guess, strict=True)), {P: Bounds(1, 48), D: Bounds(1, 48)})
    assert best.pools == {P: 12, D: 5} and len(tried) < 32


def plan(folder, *arguments, **keys):
    simulated = {"profile": linear_profile(folder, 0.1, 20, 0.0003), "kvBlocks": 598}
    spec = write_spec(folder, source=offline_model(folder), simulated=simulated, **keys)
    run = trimtab("plan", spec, "--rate=6", "--duration=2m", "--input-tokens=4000", "--out", folder, *arguments)
    assert run.returncode == 0, run.stderr
    return run.stdout, json.loads((folder / "result.json").read_text())


def test_plan_compares_three_ways_and_prints_lines_that_can_be_pasted(tmp_path):
    text, result = plan(tmp_path)
    options = {"fixed split": "best", "fixed aggregated": "aggregated", "autoscaled": "autoscaled"}
    costs = {name: result[key]["gpu_hours"] for name, key in options.items() if result[key]["holds"]}
    assert result["winner"] == min(costs, key=costs.get) and text.lower().startswith(result["winner"])
    splits = [trial for trial in result["trials"] if "prefill" in trial["pools"]]
    assert not any(t["holds"] for t in splits if sum(t["pools"].values()) < sum(result["best"]["pools"].values()))
    pasted = yaml.safe_load(text[text.index("pools:") : text.index("See ")])["pools"]
    assert {role: pool["max"] for role, pool in pasted.items()} == result[options[result["winner"]]]["pools"]
    assert "Frontier" in (tmp_path / "report.html").read_text()


def test_plan_says_so_when_nothing_holds(tmp_path):
    text, result = plan(tmp_path, pools={"prefill": {"max": 1}, "decode": {"max": 1}})
    assert text.startswith("Nothing holds") and result["best"] is None


def test_every_form_that_plan_tries_keeps_the_workers_ranks(tmp_path):
    layout = {"gpus": 4, "dataParallel": 4}
    _, result = plan(tmp_path, pools={"aggregated": layout | {"max": 3}}, targets={"ttft": "3s", "itl": "100ms"})
    assert result["best"]["pools"]["prefill"] == 1  # one rank alone reads 2.4 of the 6 prompts a second
    assert result["best"]["layouts"] == {"prefill": layout, "decode": layout}
