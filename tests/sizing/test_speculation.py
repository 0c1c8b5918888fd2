import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.autoscaling.__main__ import best_fixed_pools
from orchestrator.errors import InputError
from orchestrator.launch.worker import worker_command
from orchestrator.planning.trials import run_autoscaled
from orchestrator.pools import Role
from orchestrator.scaling.decision import Reason
from orchestrator.signals.worker_metrics import acceptance_in
from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.sizing.footprint import Footprint
from orchestrator.sizing.profile import read_profile
from orchestrator.spec.load import load_spec
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.launch import PORTS, flags, site_for
from tests.support.specs import CONFIG_8B, linear_profile, offline_model, write_spec

WITH_MTP = CONFIG_8B | {"num_nextn_predict_layers": 1}


def configs(folder, config=WITH_MTP, **keys):
    site = site_for(folder, config, **keys)
    given = (flags(worker_command(site, role, PORTS)).get("speculative-config") for role in (Role.PREFILL, Role.DECODE))
    return [json.loads(text) if isinstance(text, str) else text for text in given]


def test_prefill_gets_a_draft_only_if_that_has_kv(tmp_path):
    prefill, decode = configs(tmp_path, speculation={"method": "ngram", "tokens": 2})
    assert prefill is None and (decode["method"], decode["num_speculative_tokens"]) == ("ngram", 2)
    for speculation in ({"method": "MTP"}, {"method": "eagle3", "draft": "/draft"}):
        prefill, decode = configs(tmp_path, speculation=speculation)
        assert prefill == decode and decode.get("model") == speculation.get("draft")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"speculation": {"method": "eagle3"}}, "needs a draft"),
        ({"speculation": {"method": "ngram", "draft": "a/b"}}, "takes no draft"),
        ({"speculation": {"method": "mtp"}}, "no layers for multi-token prediction"),
        ({"speculation": {"method": "ngram"}, "engine": {"args": ["--spec-tokens=2"]}}, "keep one of the two"),
        ({"speculation": {"method": "ngram"}, "simulated": {"acceptRates": [0.5]}}, "each of the 3 drafted tokens"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        configs(tmp_path, CONFIG_8B, **keys)


def test_a_draft_counts_in_the_memory(tmp_path):
    def sized(**keys):
        checked = load_spec(write_spec(tmp_path, source=offline_model(tmp_path, WITH_MTP), **keys))
        model = checked.spec.models["m"]
        footprint = Footprint(model, model.pools.decode, checked.shapes["m"])
        return footprint.weight_bytes_per_gpu, footprint.kv_bytes_per_token

    (tmp_path / "draft").mkdir()
    draft = offline_model(tmp_path / "draft", CONFIG_8B | {"num_hidden_layers": 2})
    (weights, kv), layer_bytes = sized(), 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert sized(speculation={"method": "ngram"}) == (weights, kv)
    assert sized(speculation={"method": "mtp"}) == (weights + layer_bytes, kv // 36 * 37)
    with_eagle = sized(speculation={"method": "eagle3", "draft": draft})
    assert with_eagle[0] > weights + 2 * layer_bytes and with_eagle[1] == kv // 36 * 38


def test_the_measured_rates_count_the_steps_that_had_no_draft():
    accepted = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    page = "vllm:generation_tokens_total 130\nvllm:spec_decode_num_draft_tokens_total 60\n"
    page += f'{accepted}{{position="0"}} 20\n{accepted}{{position="1"}} 10\n'
    assert acceptance_in([page, page]) == (0.5, [0.2, 0.5]) and acceptance_in([""]) is None


def subject_with(folder, simulated=None, **keys):
    simulated = {"profile": linear_profile(folder, 0.05, 20, 0.0003), "kvBlocks": 1000} | (simulated or {})
    return load_subject(write_spec(folder, source=offline_model(folder), simulated=simulated, **keys), None)


def test_a_replay_names_what_it_assumes_and_what_it_does_not_know(tmp_path):
    args = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}', "--max-num-seqs=8", "--seed=1"]
    notes = " ".join(subject_with(tmp_path, engine={"args": args}).notes)
    assert "accepted at [0.2, 0.5]" in notes and "knows nothing of --max-num-seqs, which" in notes


def test_a_recorded_profile_carries_its_rates(tmp_path):
    recorded = replace(read_profile(Path(linear_profile(tmp_path))), accept_rates=(0.9, 0.8, 0.7))
    recorded.save(tmp_path / "recorded.npz")
    subject = subject_with(tmp_path, {"profile": str(tmp_path / "recorded.npz")}, speculation={"method": "ngram"})
    assert subject.model.simulated.accept_rates == [0.9, 0.8, 0.7]


@pytest.mark.slow
def test_the_autoscaler_sizes_decode_by_tokens_where_a_step_is_longer_than_the_itl_target(tmp_path):
    pools = {"prefill": {"initial": 2}, "decode": {"initial": 4, "max": 16}}
    keys = {"speculation": {"method": "ngram"}, "targets": {"ttft": "2s", "itl": "18ms"}, "pools": pools}
    subject, rng = subject_with(tmp_path, {"acceptRates": [0.8, 0.6, 0.4]}, **keys), random.Random(0)
    with replay_of(subject, list(independent(arrivals(lambda _: 6, 1500, rng), 3000, 400, rng)), tmp_path) as replay:
        trial, history = run_autoscaled(replay, subject.goal)
        fixed = best_fixed_pools(replay, subject, replay.cluster.sizes)
    assert trial.holds and trial.gpu_hours <= 1.15 * fixed.gpu_hours
    assert not any(Reason.OUT_OF_REACH in alert for _, alert in history.alerts)
