"""Split pools answer as one worker would, whatever else goes on."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import httpx
import psutil
import pytest

from orchestrator.control.api.client import ControlClient
from orchestrator.shared.prometheus import PROMPT_TOKENS
from orchestrator.traffic.pictures import image_part, picture
from router.kv import RouterSettings
from tests.support.client import metric
from tests.support.differential import AGGREGATED, DISAGGREGATED, Shape, differences, mix, shape
from tests.support.vision import image_host

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]

CLIENTS = 5
LEASED, EXPIRED = "vllm:kv_cache_usage_perc", "vllm:nixl_num_kv_expired_reqs_total"


def pool_metric(up, role, name, **labels):
    return sum(metric(up.port_url(worker), name, **labels) for worker in up.workers(role))


def serves(url, model):
    with suppress(httpx.TransportError):
        return httpx.post(f"{url}/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 1}).is_success


def only_prefill_worker(up):
    ControlClient(up.controller).call("Pin", model=DISAGGREGATED, pools={"prefill": 1})
    up.wait_for(lambda: len(up.workers("prefill", None)) == 1, 90)
    return up.workers("prefill")[0]


@contextmanager
def stalled(up, worker):
    (engine,) = [one for one in psutil.Process(up.processes()[worker]["pid"]).children() if "EngineCore" in one.name()]
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


def wait_until_no_block_is_leased(up):
    up.wait_for(lambda: pool_metric(up, "prefill", LEASED) == 0, 90)


def test_a_mix_of_requests_from_several_clients_gets_the_aggregated_answers_while_a_worker_drains(up):
    shapes, preempted = mix(random.Random(0), rounds=3), pool_metric(up, "decode", "vllm:num_preemptions_total")
    received = pool_metric(up, "decode", PROMPT_TOKENS, source="external_kv_transfer")
    with ThreadPoolExecutor(CLIENTS) as clients:
        asked = [clients.submit(one.ask, up.url, DISAGGREGATED) for one in shapes]
        asked[len(asked) // 2].result()
        ControlClient(up.controller).call("Pin", model=DISAGGREGATED, pools={"prefill": 1})
    assert differences(up.url, shapes, [answer.result() for answer in asked]) == []
    assert pool_metric(up, "decode", "vllm:num_preemptions_total") > preempted
    assert pool_metric(up, "decode", PROMPT_TOKENS, source="external_kv_transfer") - received > 50 * len(shapes)
    up.wait_for(lambda: len(up.workers("prefill", None)) == 1, 90)
    wait_until_no_block_is_leased(up)


def test_qwen_vl_which_the_frontend_keys_by_url_answers_about_the_picture_that_is_there_now(up):
    def about(part):
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 4, "temperature": 0, "logprobs": True}
        return Shape("chat/completions", body)

    with image_host() as host:
        for part in (image_part(picture(seed, side=168)) for seed in (1, 2)):
            host.show(part)
            answers = [about(host.part()).ask(up.url, model) for model in (DISAGGREGATED, AGGREGATED)]
            assert differences(up.url, [about(part)] * 2, answers) == []


def test_many_choices_take_one_prefill_and_one_read_and_leave_nothing_leased(up):
    def figures():
        return [
            pool_metric(up, "prefill", "vllm:request_success_total"),
            pool_metric(up, "decode", "vllm:nixl_bytes_transferred_count"),
            pool_metric(up, "prefill", EXPIRED),
        ]

    wait_until_no_block_is_leased(up)
    before, computed = figures(), pool_metric(up, "decode", PROMPT_TOKENS, source="local_compute")
    sampled = shape(random.Random(1), choices=8, prompts=1, top_k=50, seed=7)
    answer = sampled.ask(up.url, DISAGGREGATED)
    wait_until_no_block_is_leased(up)
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [1, 1, 0]
    assert pool_metric(up, "decode", PROMPT_TOKENS, source="local_compute") - computed <= 7 * 32  # their last blocks
    assert len(set(map(tuple, answer))) == 8 and differences(up.url, [sampled], [answer]) == []


def test_a_request_that_decode_refuses_gives_its_lease_back(up):
    wait_until_no_block_is_leased(up)
    one = shape(random.Random(2), prompts=1, min_tokens=10)
    served = pool_metric(up, "prefill", "vllm:request_success_total")
    answer = httpx.post(f"{up.url}/v1/{one.path}", json=one.body | {"model": DISAGGREGATED}, timeout=60)
    assert answer.status_code == 400 and "min_tokens" in answer.json()["error"]["message"]
    assert pool_metric(up, "prefill", "vllm:request_success_total") == served + 1
    up.wait_for(lambda: pool_metric(up, "prefill", LEASED) == 0, 15)  # half a lease


def test_a_decode_worker_that_stalls_past_its_leases_reads_nobody_elses_blocks(up):
    rng = random.Random(3)
    shapes = [shape(rng, images=index % 2, prompts=1 - index % 2) for index in range(8 * len(up.workers("prefill")))]
    (decode,) = up.workers("decode")
    wait_until_no_block_is_leased(up)
    expired = pool_metric(up, "prefill", EXPIRED)
    with ThreadPoolExecutor(len(shapes)) as clients, stalled(up, decode):
        asked = [clients.submit(one.ask, up.url, DISAGGREGATED) for one in shapes]  # more than prefill's blocks hold
        up.wait_for(lambda: pool_metric(up, "prefill", EXPIRED) >= expired + 3, 90)
        up.wait_for(lambda: pool_metric(up, "prefill", LEASED) > 0.5)  # by those that waited for room
    assert differences(up.url, shapes, [answer.result() for answer in asked]) == []
    wait_until_no_block_is_leased(up)


def test_decode_workers_that_read_prompts_themselves_give_the_same_answers(up):
    """It is the router's choice, so a second frontend before the same workers saves starting others."""
    (frontend,) = [name for name in up.processes() if name.startswith(f"{DISAGGREGATED}-") and "frontend" in name]
    first, rng = psutil.Process(up.processes()[frontend]["pid"]), random.Random(4)
    shapes = [one for one in mix(rng, rounds=1) if not one.cancel_after_s]
    settings = RouterSettings(True, 32, 3, "shortest-first", 512, "busy").frontend_arguments(has_peers=False)
    # These prompts are too short, and decode's KV too small, for the usual thresholds.
    eager = '--router-conditional-disagg-config={"policy": "prefill_load", "prefill_busy_threshold": 0.0}'
    with ExitStack() as stack:
        url = up.second_frontend(first, stack, *settings, eager)
        up.wait_for(lambda: serves(url, DISAGGREGATED) and serves(url, f"{DISAGGREGATED}-tuned"))
        clients = stack.enter_context(ThreadPoolExecutor(len(shapes) + 1))
        with stalled(up, only_prefill_worker(up)):
            clients.submit(shape(rng, prompts=1).ask, url, DISAGGREGATED)
            up.wait_for(lambda: metric(url, "dynamo_frontend_stage_requests", phase="prefill", stage="dispatch"))
            asked = [clients.submit(one.ask, url, DISAGGREGATED) for one in shapes]
            up.wait_for(lambda: sum(answer.done() for answer in asked) >= 4, 120)
        answers = [answer.result() for answer in asked]
    assert differences(up.url, shapes, answers) == []


def test_prefill_does_not_read_the_prompts_of_clients_that_left_while_they_waited_in_the_router(up):
    rng, prefill = random.Random(5), only_prefill_worker(up)
    shapes, failed = [shape(rng, prompts=1) for _ in range(60)], up.usage("")["errors"]
    served = pool_metric(up, "prefill", "vllm:request_success_total")
    with stalled(up, prefill), ThreadPoolExecutor(len(shapes)) as clients:
        list(clients.map(lambda one: replace(one, cancel_after_s=2).ask(up.url, DISAGGREGATED), shapes))
        up.wait_for(lambda: up.usage("")["errors"] >= failed + len(shapes))
    assert differences(up.url, shapes[:1], [shapes[0].ask(up.url, DISAGGREGATED)]) == []
    wait_until_no_block_is_leased(up)
    assert pool_metric(up, "prefill", "vllm:request_success_total") - served < len(shapes) / 2
