"""The router's queue, in the simulator's virtual time."""

import pytest

from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.request import Request
from tests.support.floods import FLOODS, prompts_per_s, replayed
from tests.support.specs import linear_profile, offline_model, write_spec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", FLOODS.values(), ids=FLOODS)
def test_the_default_queue_passes_a_flood_of_short_prompts_about_as_fast_as_none(tmp_path, shape):
    default, none = (replayed(tmp_path, shape, router, 1000) for router in ({}, {"queue": "none"}))
    assert not any(outcome.error for outcome in default)
    assert prompts_per_s(default) >= 0.9 * prompts_per_s(none)


def test_a_short_prompt_still_passes_long_ones_that_wait(tmp_path):
    spec = write_spec(tmp_path, source=offline_model(tmp_path), simulated={"profile": linear_profile(tmp_path)})
    requests = [*(Request(index / 100, 4000, 2) for index in range(6)), Request(0.1, 200, 2)]
    with replay_of(load_subject(spec, None), requests, tmp_path) as replay:
        order = sorted(replay.run().outcomes, key=lambda outcome: outcome.due_s + outcome.ttft_s)
    assert [outcome.input_tokens for outcome in order].index(200) <= 2


def test_a_long_prompt_is_not_starved_by_more_short_ones_than_the_pool_can_read(tmp_path):
    simulated = {"profile": linear_profile(tmp_path, 0.1), "kvBlocks": 2000}
    spec = write_spec(tmp_path, source=offline_model(tmp_path), simulated=simulated)
    requests = sorted([*(Request(index / 20, 500, 2) for index in range(3000)), Request(10.01, 6000, 2)])
    with replay_of(load_subject(spec, None), requests, tmp_path) as replay:
        (long,) = (outcome for outcome in replay.run().outcomes if outcome.input_tokens == 6000)
    assert long.ttft_s < 20 * 2


def test_an_overloaded_replay_refuses_what_the_queue_cannot_hold(tmp_path):
    simulated = {"profile": linear_profile(tmp_path, 0.25, 0.001), "kvBlocks": 4000}  # two prompts a second
    spec = write_spec(tmp_path, source=offline_model(tmp_path), simulated=simulated, router={"maxWaiting": 10})
    requests = [Request(index / 6, 2000, 2) for index in range(600)]
    with replay_of(load_subject(spec, None), requests, tmp_path) as replay:
        outcomes = replay.run().outcomes
    answered = [outcome for outcome in outcomes if not outcome.error]
    assert len(outcomes) == 600 and len(answered) == pytest.approx(2 * 100 + 11, abs=3)
    assert 10 / 2 < max(outcome.ttft_s for outcome in answered) < 12 / 2


def test_a_preempted_request_is_not_counted_as_cached(tmp_path):
    simulated = {"profile": linear_profile(tmp_path, 0.01), "kvBlocks": 40}
    spec = write_spec(tmp_path, source=offline_model(tmp_path), simulated=simulated, pools={"aggregated": {}})
    with replay_of(load_subject(spec, None), [Request(n / 100, 1500, 1000) for n in range(20)], tmp_path) as replay:
        assert not any(outcome.cached_tokens or outcome.error for outcome in replay.run().outcomes)
