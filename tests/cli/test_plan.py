import json
import math
import random
from pathlib import Path

import jsonschema
import pytest
import yaml

from orchestrator.planning.candidates import Candidate
from orchestrator.planning.designs import DISAGGREGATED, Design
from orchestrator.planning.search import cheaper_than, cheapest, cheapest_split
from orchestrator.planning.trials import SAME_COST, Trial
from orchestrator.pools import Role
from orchestrator.report.plan import in_words
from orchestrator.scaling.goal import Bounds
from orchestrator.simulator.dynamo import write_requests
from orchestrator.traffic.workloads import arrivals, conversations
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


@pytest.mark.parametrize("needs", [(9, 4), (12, 5), (14.5, 6.2)])
def test_rough_needs_lead_to_the_cheapest_cell_in_a_few_tries(needs):
    tried = []

    def attempt(sizes):
        tried.append(Trial(sizes, 0, sizes[P] >= 12 and sizes[D] >= 5, 0, 0, 0, 0, 0, 0, {}))
        return tried[-1]

    bounds = dict.fromkeys((P, D), Bounds(1, 48))
    cheaper_than(math.inf, attempt, dict(zip((P, D), needs, strict=True)), bounds, {P: 1, D: 3}, math.inf)
    assert [trial.pools for trial in tried if trial.holds][-1] == {P: 12, D: 5} and len(tried) <= 10


def plan(folder, *arguments, **keys):
    simulated = {"profile": linear_profile(folder, 0.1, 20, 0.0003), "kvBlocks": 598}
    spec = write_spec(folder, source=offline_model(folder), simulated=simulated, **keys)
    load = "--rate=6", "--duration=2m", "--input-tokens=4000"
    run = trimtab("plan", spec, *load, "--out", folder, *(arguments or ["--no-what-ifs"]))
    assert run.returncode == 0, run.stderr
    return run.stdout, json.loads((folder / "result.json").read_text())


def test_plan_compares_four_ways_and_prints_lines_that_can_be_pasted(tmp_path):
    text, result = plan(tmp_path)
    options = {"fixed split": "best", "fixed aggregated": "aggregated", "autoscaled": "autoscaled"}
    costs = {name: result[key]["gpu_hours"] for name, key in options.items() if result[key]["holds"]}
    assert costs[result["winner"]] <= SAME_COST * min(costs.values()) and text.lower().startswith(
        in_words(result["winner"])
    )
    assert result["autoscaled_aggregated"]["pools"].keys() == {"aggregated"} and result["cost"] is None
    splits = [trial for trial in result["trials"] if "prefill" in trial["pools"]]
    assert not any(t["holds"] for t in splits if sum(t["pools"].values()) < sum(result["best"]["pools"].values()))
    pasted = yaml.safe_load(text[text.index("pools:") : text.index("\nSee ")])["pools"]
    fixed = result["aggregated" if result["winner"] == "fixed aggregated" else "best"]
    assert {role: pool["max"] for role, pool in pasted.items()} == fixed["pools"]
    assert "Frontier" in (tmp_path / "report.html").read_text()
    assert "pools" not in (tmp_path / "spec.yaml").read_text() and result["spec"].endswith("planned-spec.yaml")


def test_plan_says_so_when_nothing_holds(tmp_path):
    text, result = plan(tmp_path, pools={"prefill": {"max": 1}, "decode": {"max": 1}}, router={"maxWaiting": 8})
    assert text.startswith("Nothing holds") and result["best"] is None and result["spec"] is None
    assert result["failed"] > 100  # which the full queue refused


def test_every_form_that_plan_tries_keeps_the_workers_ranks(tmp_path):
    layout = {"gpus": 4, "dataParallel": 4}
    _, result = plan(tmp_path, pools={"aggregated": layout | {"max": 3}}, targets={"ttft": "3s", "itl": "100ms"})
    assert result["best"]["pools"]["prefill"] == 1  # one rank alone reads 2.4 of the 6 prompts a second
    assert result["best"]["layouts"] == {"prefill": layout, "decode": layout}


def test_of_two_layouts_that_cost_the_same_the_safer_wins():
    def candidate(attainment, gpu_hours):
        trial = Trial({}, attainment, True, gpu_hours, 0, 0, 0, 0, 0, {})
        return Candidate(Design(DISAGGREGATED), False, trials=[trial])

    narrow, safe, dear = candidate(0.9503, 10), candidate(0.999, 10.02), candidate(1, 10.5)
    assert cheapest([narrow, safe, dear]) is safe and cheapest([narrow, dear]) is narrow


def test_the_margin_and_each_saving_are_what_a_replay_shows(tmp_path, trace):
    simulated = {"profile": linear_profile(tmp_path, 0.12, 25, 0.0004), "kvBlocks": 598, "startup": "30s"}
    keys = {"source": offline_model(tmp_path), "simulated": simulated, "targets": {"ttft": "3s", "itl": "40ms"}}
    spec = write_spec(tmp_path, pools={"prefill": {"max": 16}, "decode": {"max": 16}}, **keys)
    result = json.loads(
        trimtab("plan", spec, "--trace", trace, "--out", tmp_path / "out", "--json", "--headroom=30%").stdout
    )

    def holds(path, rate_scale):
        return replayed(path, trace, tmp_path, f"--rate-scale={rate_scale}")["attainment"] > 0.94  # ties are random

    assert 1.3 <= result["max_rate_scale"] < result["breaks_at_rate_scale"]
    assert holds(result["spec"], 1.3) and not holds(result["spec"], 1.5 * result["breaks_at_rate_scale"])
    assert result["worker_loss"].keys() == result["cheapest"]["pools"].keys()
    assert all(loss["attainment_meanwhile"] <= loss["attainment"] + 0.02 for loss in result["worker_loss"].values())

    (looser,) = (what_if for what_if in result["what_ifs"] if what_if["name"] == "itl")
    keys["targets"] |= looser["keys"]["targets"]
    changed = write_spec(tmp_path, pools=looser["cheapest"]["spec_pools"], **keys)
    saved = 1 - replayed(changed, trace, tmp_path)["gpu_hours"] / result["cheapest"]["gpu_hours"]
    assert holds(changed, 1.3) and 0.1 < looser["saves"] == pytest.approx(saved, abs=0.05)


@pytest.mark.parametrize("headroom", ["0.2", "20", "-5%", "900%", "much"])
def test_headroom_is_a_percentage(tmp_path, headroom):
    run = trimtab("plan", write_spec(tmp_path), "--rate=1", f"--headroom={headroom}", "--out", tmp_path)
    assert run.returncode == 2 and run.stderr.startswith("--headroom: ")


def test_a_model_that_fits_on_no_node_is_planned_across_nodes(tmp_path):
    spec = write_spec(
        tmp_path,
        source="meta-llama/Meta-Llama-3.1-405B",
        targets={"ttft": "10s", "itl": "200ms"},
        engine={"maxModelLen": 8192},
    )
    load = "--rate=0.2", "--duration=2m", "--input-tokens=500", "--output-tokens=20", "--no-what-ifs"
    result = json.loads(trimtab("plan", spec, *load, "--gpu=h100=3", "--out", tmp_path / "out", "--json").stdout)
    assert all((pool["gpus"], pool["nodes"]) == (16, 2) for pool in result["cheapest"]["spec_pools"].values())


def replayed(spec, trace, folder, *flags):
    return json.loads(trimtab("simulate", spec, "--trace", trace, "--out", folder, "--json", *flags).stdout)


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.csv").write_text("".join(Path("examples/trace.csv").read_text().splitlines(True)[:400]))
    return tmp_path / "trace.csv"


def test_the_hardware_that_it_finds_is_priced_explained_and_replays_as_its_spec(tmp_path, trace):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    keys = {"simulated": {"gpu": "l40s"}, "chatTemplate": "chat.jinja"}  # on which it does not fit
    spec = write_spec(tmp_path, {"prices": {"H100": 3.2}}, source="Qwen/Qwen3-32B", **keys)
    run = trimtab("plan", spec, "--trace", trace, "--gpu=L40S=1,10", "--gpu=h100", "--out", tmp_path / "out")
    assert run.returncode == 0 and "399 requests over" in run.stderr.splitlines()[0], run.stderr
    result = json.loads((tmp_path / "out/result.json").read_text())
    cost, tokens = result["cost"], result["tokens"]
    assert cost["per_month"] == pytest.approx(730 * cost["per_hour"])
    assert cost["per_million_tokens"] * (tokens["input"] + tokens["output"]) / 1e6 == pytest.approx(cost["total"])
    assert all(
        cost["per_hour"] <= SAME_COST * trial["cost"]["per_hour"] for trial in result["trials"] if trial["holds"]
    )
    assert "do not fit on 1 l40s GPU" in run.stdout and "even on an idle worker" in run.stdout
    assert len(result["losers"]) > 20 and len(result["looser"]) == 2
    assert run.stdout.index("What to buy") < run.stdout.index("Runner-up") < run.stdout.index("target of 4,000 ms")
    names = {what_if["name"] for what_if in result["what_ifs"] if what_if["trials"]}
    assert names >= {"ttft", "itl", "fp8_weights", "fp8_kv", "speculation"}
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("What to buy") < page.index("Every figure is simulated") < page.index("FP8 weights")

    assert trimtab("check", tmp_path / "out/spec.yaml").returncode == 0
    assert "NVIDIA-H100-80GB-HBM3" in trimtab("render", tmp_path / "out/spec.yaml").stdout
    schema = json.loads(Path("helm/trimtab/values.schema.json").read_text())
    jsonschema.validate(yaml.safe_load((tmp_path / "out/spec.yaml").read_text()), schema)
    again = replayed(tmp_path / "out/spec.yaml", trace, tmp_path)
    assert again["cost"]["per_hour"] == pytest.approx(cost["per_hour"], rel=0.05) and again["tokens"] == tokens


def test_the_aggregated_row_has_the_speed_of_its_own_gpus(tmp_path, trace):
    keys = {"source": "Qwen/Qwen3-8B", "simulated": {"gpu": "h100"}}
    spec = write_spec(tmp_path, pools={"prefill": {"gpus": 4}, "decode": {"gpus": 1}}, **keys)
    row = json.loads(
        trimtab("plan", spec, "--trace", trace, "--out", tmp_path / "out", "--json", "--no-what-ifs").stdout
    )["aggregated"]
    again = replayed(write_spec(tmp_path, pools=row["spec_pools"], **keys), trace, tmp_path)
    assert again["ttft_p99_ms"] == pytest.approx(row["ttft_p99_ms"], rel=0.1)


@pytest.mark.parametrize("gpu", ["h100", "h100=free", "h100=0", "h100=1,100", "l4=1", "tpu=2"])
def test_a_gpu_needs_timings_and_a_price(tmp_path, gpu):
    run = trimtab("plan", write_spec(tmp_path), "--rate=1", f"--gpu={gpu}", "--out", tmp_path)
    assert run.returncode == 2 and run.stderr.startswith("--gpu: ")


def test_an_overload_that_jams_the_simulator_is_a_result(tmp_path):
    pools = {"prefill": {"max": 1}, "decode": {"max": 1}}  # so no tie is broken at random
    spec = write_spec(tmp_path, source="Qwen/Qwen3-32B", simulated={"gpu": "h100"}, pools=pools)
    (trace := tmp_path / "trace.csv").write_text(
        "".join(Path("examples/trace.csv").read_text().splitlines(True)[:1001])
    )
    result = replayed(spec, trace, tmp_path)
    assert result["requests"] == 1000 > result["failed"] and "jammed" in str(result["errors"])
    run = trimtab("plan", spec, "--trace", trace, "--out", tmp_path, "--no-what-ifs")
    assert run.returncode == 0 and run.stdout.startswith("Nothing holds")


def test_plan_shows_hits_and_cost_against_the_size_of_a_shared_cache(tmp_path):
    rng = random.Random(0)
    write_requests(conversations(arrivals(lambda _: 2, 150, rng), 40, 8, 8, 20, rng), tmp_path / "trace.jsonl")
    simulated = {"profile": linear_profile(tmp_path, 0.2), "kvBlocks": 100, "sharedCacheGBps": 25}
    cache = {"cpu": "1Gi", "shared": {"size": "16Gi", "url": "valkey://:hunter2@store"}}
    spec = write_spec(tmp_path, source=offline_model(tmp_path), simulated=simulated, cache=cache)
    run = trimtab("plan", spec, "--trace", tmp_path / "trace.jsonl", "--out", tmp_path / "out")
    by_size = {
        row["size_bytes"] // 2**30: row
        for row in json.loads((tmp_path / "out/result.json").read_text())["shared_cache"]
    }
    assert list(by_size) == [0, 4, 8, 16, 32, 64] and "64 GiB" in run.stdout
    assert by_size[64]["cached_share"] > by_size[8]["cached_share"] + 0.2
    assert by_size[64]["gpu_hours"] < by_size[4]["gpu_hours"]
    page = (tmp_path / "out/report.html").read_text()
    assert "64 GiB" in page and "hunter2" not in page + run.stdout + run.stderr
