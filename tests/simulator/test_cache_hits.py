"""Hits take their time in a replay, and a shared tier of any speed can be replayed."""

import random
from statistics import fmean

import numpy as np
import pytest

from orchestrator.pools import Role
from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.sizing.profile import Profile
from orchestrator.traffic.request import Request, cached_share
from orchestrator.traffic.workloads import arrivals, conversations
from tests.support.specs import linear_profile, offline_model, write_spec

BYTES_PER_TOKEN = 147_456
DOCUMENT = tuple(range(20))


def replayed(folder, requests, simulated, controller=None, **keys):
    spec = write_spec(folder, source=offline_model(folder), simulated={"kvBlocks": 100} | simulated, **keys)
    with replay_of(load_subject(spec, None), requests, folder) as replay:
        return sorted(replay.run(controller).outcomes, key=lambda outcome: outcome.due_s)


def test_the_rest_of_a_prompt_takes_its_attention_over_the_cached_part(tmp_path):
    def prefill_ms(tokens):
        return 20 + 0.05 * tokens + 5e-6 * tokens**2

    prompts, axis = np.linspace(0, 32_768, 129), np.array([1.0, 65_536])
    Profile(prompts, prefill_ms(prompts), axis, axis, np.full((2, 2), 20.0)).save(tmp_path / "profile.npz")
    turns = [Request(10 * turn, 512 * (20 + 2 * turn), 2, tuple(range(20 + 2 * turn))) for turn in range(11)]
    hits = replayed(tmp_path, turns, {"profile": "profile.npz", "kvBlocks": 400}, pools={"aggregated": {}})[1:]
    expected_ms = fmean(prefill_ms(one.input_tokens) - prefill_ms(one.input_tokens - 1024) + 20 for one in hits)
    assert fmean(one.ttft_s for one in hits) * 1000 == pytest.approx(expected_ms, rel=0.15)
    assert expected_ms > 2.5 * prefill_ms(1024) and all(one.cached_tokens == one.input_tokens - 1024 for one in hits)


@pytest.mark.parametrize(("speed", "is_loaded"), [(1, True), (10, True), (0.01, False)])
def test_a_hit_that_no_worker_holds_takes_its_time_to_load_or_is_given_up(tmp_path, speed, is_loaded):
    others = [
        Request(10 * (1 + index), 10_240, 2, tuple(range(100 * index + 100, 100 * index + 120))) for index in range(4)
    ]
    requests = [Request(0, 10_240, 2, DOCUMENT), *others, Request(60, 10_240 + 512, 2, (*DOCUMENT, 99))]
    simulated = {"profile": linear_profile(tmp_path), "sharedCacheGBps": speed}
    first, *_, again = replayed(tmp_path, requests, simulated, cache={"cpu": "1Gi", "shared": {"size": "64Gi"}})
    assert again.due_s == pytest.approx(60) and again.cached_tokens == 10_240 * is_loaded
    if is_loaded:
        assert again.ttft_s == pytest.approx(10_240 * BYTES_PER_TOKEN / speed / 1e9 + 0.2, abs=0.1)
    else:
        assert again.ttft_s > first.ttft_s


@pytest.mark.slow
def test_a_shared_tier_outlives_the_workers_and_its_size_sets_the_hits_at_any_speed(tmp_path):
    rng = random.Random(0)
    requests = list(conversations(arrivals(lambda _: 1, 600, rng), 40, 8, 8, 20, rng))

    def share(shared, speed=25):
        def resize(time_s, _):
            return {Role.PREFILL: (4, 2)[int(time_s // 60) % 2], Role.DECODE: 2}

        simulated = {"profile": linear_profile(tmp_path, 0.1), "sharedCacheGBps": speed, "startup": "5s"}
        outcomes = replayed(tmp_path, requests, simulated, resize, cache={"cpu": "4Gi", "shared": shared})
        assert len(outcomes) == len(requests) and not any(outcome.error for outcome in outcomes)
        return cached_share(outcomes)

    large = share({"size": "128Gi"})
    assert large > 0.7 and large > share({"size": "16Gi"}) + 0.1 and large > share(None) + 0.2
    assert all(share({"size": "128Gi"}, speed) <= large + 0.02 for speed in (1e-6, 0.3, 6, 1e6))
