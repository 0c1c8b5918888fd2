"""`simulate`, on Dynamo's own simulator."""

import json
import math
import random
import re

import numpy as np
import pytest

from orchestrator.launch.simulated import simulated_engine
from orchestrator.pools import Role
from orchestrator.simulator.dynamo import write_requests
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.request import Request
from orchestrator.traffic.workloads import arrivals, conversations, independent
from tests.support.deployment import trimtab
from tests.support.specs import linear_profile, offline_model, write_spec

pytestmark = pytest.mark.slow


def simulate(folder, requests, *arguments, trace="trace.jsonl", **keys):
    simulated = {"profile": linear_profile(folder, 0.1), "kvBlocks": 598, "startup": "20s"}
    spec = write_spec(folder, **{"source": offline_model(folder), "simulated": simulated} | keys)
    write_requests(requests, folder / trace)
    run = trimtab("simulate", spec, "--trace", folder / trace, "--out", folder / "out", "--json", *arguments)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == json.loads((folder / "out/result.json").read_text())
    return json.loads(run.stdout)


def wave():
    rng = random.Random(0)
    return independent(arrivals(lambda t: 1 + 9 * math.sin(math.pi * min(t / 900, 1)) ** 2, 1300, rng), 4000, 150, rng)


@pytest.mark.parametrize(
    "pools", [{"prefill": {}, "decode": {}}, {"aggregated": {"max": 30}}], ids=lambda p: next(iter(p))
)
def test_the_pools_follow_a_wave_and_hold_the_targets(tmp_path, pools):
    result = simulate(tmp_path, wave(), pools=pools)
    assert (result["engine"], result["failed"], result["holds"]) == ("simulated", 0, True)
    for role in pools:
        sizes = [change["desired"][role] for change in result["timeline"]]
        assert sizes[0] < max(sizes) > sizes[-1]
    peak = max(sum(change["desired"].values()) for change in result["timeline"])
    assert result["gpu_hours"] < 0.8 * peak * 1300 / 3600


def test_the_report_is_one_offline_file_with_the_verdict_first_and_users_text_as_text(tmp_path):
    result = simulate(tmp_path, list(wave())[:900], trace="<script>.jsonl")
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("The targets ") < page.index("<svg") < page.index("Decisions")
    assert "<script" not in page and not re.search(r"https?://", page)
    assert page.count(result["timeline"][1]["reason"]) >= 2  # on its dot, and in the table
    assert result["router"]["router_policy_config"] == str(tmp_path / "out/router-policy.yaml")


def test_prompts_that_are_too_long_count_as_failed(tmp_path):
    requests = [Request(0, 100, 10), Request(1, 50_000, 10), Request(2, 40_950, 500), Request(3, 100, 1)]
    result = simulate(tmp_path, requests, targets={"ttft": "9s", "itl": "1s"})
    assert (result["requests"], result["errors"], result["attainment"]) == (4, {"prompt too long": 1}, 0.75)


def test_gpu_hours_count_each_workers_gpus_and_the_rate_scale_shortens_the_run(tmp_path):
    pools = {"prefill": {"gpus": 2, "max": 1}, "decode": {"gpus": 4, "max": 1}}
    result = simulate(tmp_path, [Request(0, 100, 2), Request(3600, 100, 2)], "--rate-scale=4", pools=pools)
    assert result["gpu_hours"] == pytest.approx(6 / 4, rel=0.01)


def test_the_ram_tier_keeps_what_the_gpu_cannot(tmp_path):
    def cached(**keys):
        rng = random.Random(0)
        requests = conversations(arrivals(lambda _: 1, 600, rng), 80, 20, 10, 5, rng)
        return simulate(tmp_path, requests, pools={"prefill": {"max": 1}}, **keys)["cached_share"]

    assert cached(cache={"cpu": "200Gi"}) > cached() + 0.3


def test_a_named_gpu_needs_no_profile_and_a_faster_one_is_faster(tmp_path):
    def ttft_ms(gpu):
        return simulate(tmp_path, [Request(0, 8000, 5)], source="Qwen/Qwen3-8B", simulated={"gpu": gpu})["ttft_p50_ms"]

    assert 2 * ttft_ms("H100") < ttft_ms("l40s") < 1000


def test_an_unknown_gpu_is_refused_with_the_known_ones(tmp_path):
    spec = write_spec(tmp_path, source=offline_model(tmp_path), simulated={"gpu": "voodoo"})
    run = trimtab("simulate", spec, "--trace", tmp_path / "unread")
    assert run.returncode == 2 and "simulated.gpu" in run.stderr and "l40s" in run.stderr


def test_each_pool_has_the_timings_and_the_kv_size_of_its_own_gpus(tmp_path):
    def subject(**keys):
        return load_subject(write_spec(tmp_path, source="Qwen/Qwen3-8B", **keys), None)

    def blocks(chosen, role):
        return simulated_engine(chosen.model, role, chosen.shape)["num_gpu_blocks"]

    def curve(chosen, name):
        return np.load(chosen.model.simulated.profile)[name][:1].tolist()

    slow, fast = subject(simulated={"gpu": "l40s"}), subject(simulated={"gpu": "h100"})
    mixed = subject(simulated={"gpu": "l40s"}, pools={"prefill": {"gpu": "h100"}})
    assert blocks(mixed, Role.PREFILL) == blocks(fast, Role.PREFILL) > 2 * blocks(mixed, Role.DECODE)
    assert blocks(mixed, Role.DECODE) == blocks(slow, Role.DECODE)
    assert curve(mixed, "prefill_ttft_ms") == curve(fast, "prefill_ttft_ms") != curve(slow, "prefill_ttft_ms")
    assert curve(mixed, "decode_itl") == curve(slow, "decode_itl")
    assert "decode is taken to run on H100s; name its `gpu`" in subject(pools={"prefill": {"gpu": "l40s"}}).notes


def test_experts_spread_over_ranks_are_simulated_where_one_gpu_is_refused(tmp_path):
    pool = {"gpu": "h200", "gpus": 8, "dataParallel": 8, "expertParallel": True}
    keys = {"source": "Qwen/Qwen3-235B-A22B", "simulated": {}}
    assert simulate(tmp_path, [Request(0, 2000, 5)], pools={"aggregated": pool}, **keys)["attainment"] == 1
    spec = write_spec(tmp_path, pools={"prefill": {"gpu": "h200"}, "decode": pool}, **keys)
    run = trimtab("simulate", spec, "--trace", tmp_path / "unread")
    assert run.returncode == 2 and "prefill.gpus" in run.stderr and "470 GB of weights" in run.stderr


def test_workers_of_four_ranks_hold_a_wave_with_about_a_quarter_as_many(tmp_path):
    def peak(ranks):
        simulated = {"profile": linear_profile(tmp_path, 0.1, 20, 0.0005), "kvBlocks": 200 * ranks, "startup": "20s"}
        pools = {"decode": {"gpus": ranks, "dataParallel": ranks, "max": 60}}
        result = simulate(tmp_path, wave(), pools=pools, simulated=simulated)
        sizes = [change["desired"]["decode"] for change in result["timeline"]]
        assert result["holds"] and sizes[-1] < max(sizes)
        return max(sizes)

    assert peak(4) == pytest.approx(peak(1) / 4, abs=1)


@pytest.mark.parametrize(("wake_timeout", "failed"), [("1m", 0), ("5s", 1)])
def test_an_idle_model_costs_nothing_and_its_next_request_waits_for_a_start_up(tmp_path, wake_timeout, failed):
    requests = [Request(due_s, 500, 20) for due_s in (*range(30), 1800, *range(1830, 1850))]
    pools = {role: {"min": 0, "initial": 1} for role in ("prefill", "decode")}
    result = simulate(tmp_path, requests, pools=pools, idleAfter="1m", wakeTimeout=wake_timeout)
    assert {"prefill": 0, "decode": 0} in [change["desired"] for change in result["timeline"]]
    assert result["gpu_hours"] < 2 * 200 / 3600 and result["failed"] == failed
    assert result["attainment"] == pytest.approx(50 / 51, abs=1e-3)


def test_a_schedule_counts_from_the_start_that_is_given(tmp_path):
    floor = {"cron": "0 9 * * *", "timeZone": "Asia/Tokyo", "for": "2m", "min": {"decode": 4}}
    requests = [Request(due_s, 500, 20) for due_s in range(0, 600, 5)]
    result = simulate(tmp_path, requests, "--start=2027-03-01T08:55+09:00", schedule=[floor])
    (raised, lowered) = (change for change in result["timeline"] if change["time_s"] > 0)
    assert raised["desired"]["decode"] == 4 and 260 < raised["time_s"] <= 280 and 420 <= lowered["time_s"] < 450
    assert result["forecasts"]


@pytest.mark.parametrize(("attainment", "is_out_of_reach"), [(0.95, False), (0.99, True)])
def test_it_says_so_when_too_many_prompts_are_late_even_on_an_idle_worker(tmp_path, attainment, is_out_of_reach):
    requests = [Request(5.0 * index, 20_000 if index % 50 == 7 else 500, 20) for index in range(100)]
    result = simulate(tmp_path, requests, targets={"ttft": "1s", "itl": "1s", "attainment": attainment})
    is_told = "2% of the requests miss their TTFT even on an idle worker" in "".join(result["notes"])
    assert (is_told, not result["holds"]) == (is_out_of_reach, is_out_of_reach)
