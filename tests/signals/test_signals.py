import msgspec
import pytest

from orchestrator.pools import Role, WorkerCounts
from orchestrator.scaling.observation import PoolObservation, Step
from orchestrator.signals.frontend import parse_scrape, traffic_between
from orchestrator.signals.workers import HybridCapacity, as_paid_for, serving_steps
from orchestrator.spec.choices import EngineKind
from tests.support.launch import site_for
from tests.support.specs import CONFIG_8B


def scrape(requests, model="m"):
    series = {
        "requests_started_total{%s}": requests,
        'time_to_first_token_seconds_bucket{%s,le="+Inf"}': requests,
        "time_to_first_token_seconds_count{%s}": requests,
        "time_to_first_token_seconds_sum{%s}": requests * 1.5,
    }
    label = f'model="{model}"'
    page = "".join(f"dynamo_frontend_{name % label} {value}\n" for name, value in series.items())
    return parse_scrape(page, ["m"])


def test_traffic_is_the_growth_of_all_frontends_counters():
    traffic = traffic_between([(scrape(10), scrape(16)), (scrape(5, "other"), scrape(2))], 1)
    assert (traffic.arrivals, traffic.mean_ttft_s, traffic.mean_itl_s) == (8, 1.5, None)


def test_a_restarted_frontend_gives_no_figures_and_an_idle_one_gives_zero():
    assert traffic_between([(scrape(10), scrape(2))], 1) is None
    assert traffic_between([(scrape(10), scrape(10))], 1).arrivals == 0


def test_nan_fails_the_scrape():
    with pytest.raises(ValueError, match="nan"):
        scrape(float("nan"))


def test_a_departed_workers_last_step_is_not_demand():
    def step(kv_tokens):
        requests = dict.fromkeys(("sum_prefill_tokens", "num_decode_requests", "num_prefill_requests"), 0)
        requests["sum_decode_kv_tokens"] = kv_tokens
        return msgspec.msgpack.encode({"wall_time": 1, "scheduled_requests": requests, "queued_requests": requests})

    assert [step.kv_tokens for step in serving_steps({("1", 0): step(10), ("2", 0): step(9999)}, [1])] == [10]


@pytest.mark.parametrize(
    ("layer_types", "context", "capacity"),
    [
        (["full_attention"] * 6, 1024, 600_000),
        (["sliding_attention"] * 5 + ["full_attention"], 1024, 100_000),
        (["sliding_attention"] * 5 + ["full_attention"], 5 * 1024, 300_000),
    ],
)
async def test_the_blocks_that_windows_take_are_not_counted_as_capacity(tmp_path, layer_types, context, capacity):
    config = CONFIG_8B | {"sliding_window": 768, "layer_types": layer_types * 6}
    hybrid = HybridCapacity(site_for(tmp_path, config).model)
    await hybrid.shape
    seen = PoolObservation(WorkerCounts(ready=1), [Step(0.02, 0, 10, 10 * context)], kv_capacity_tokens=600_000)
    assert hybrid.corrected(Role.DECODE, seen).kv_capacity_tokens == capacity


@pytest.mark.parametrize(
    ("engine", "role", "tokens"),
    [("mock", "decode", 0), ("mock", "prefill", 2000), ("mock", "aggregated", 2000), ("gpu", "decode", 2000)],
)
def test_a_prompt_that_a_mock_decode_worker_was_handed_is_not_its_work(engine, role, tokens):
    pool = PoolObservation(WorkerCounts(1), [Step(0.03, 2000, 3, 6000)])
    assert as_paid_for(pool, Role(role), EngineKind(engine)).steps == [Step(0.03, tokens, 3, 6000)]


@pytest.mark.parametrize(("role", "queued"), [("decode", (0, 4)), ("aggregated", (3, 1)), ("prefill", (3, 1))])
def test_requests_that_wait_for_a_slot_on_a_real_decode_worker_are_queued_decodes(role, queued):
    pool = PoolObservation(WorkerCounts(1), [Step(queued_prefills=3, queued_decodes=1)])
    (step,) = as_paid_for(pool, Role(role), EngineKind.GPU).steps
    assert (step.queued_prefills, step.queued_decodes) == queued
