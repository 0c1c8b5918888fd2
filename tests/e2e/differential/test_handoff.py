"""Split pools answer as one worker would, whatever else goes on."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import httpx
import psutil
import pytest

from orchestrator.backends.local.host import claim_free_port
from orchestrator.control.api.client import ControlClient
from orchestrator.signals.cache_hits import PROMPT_TOKENS
from router.kv import RouterSettings
from tests.support.client import metric
from tests.support.differential import SPLIT, differences, mix, shape

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]

CLIENTS = 5
LEASED, EXPIRED = "vllm:kv_cache_usage_perc", "vllm:nixl_num_kv_expired_reqs_total"


def pool_metric(up, role, name, **labels):
    return sum(metric(up.port_url(worker), name, **labels) for worker in up.workers(role))


def serves(url, model):
    with suppress(httpx.TransportError):
        return httpx.post(f"{url}/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 1}).is_success


def wait_until_no_block_is_leased(up):
    up.wait_for(lambda: pool_metric(up, "prefill", LEASED) == 0, 90)


def test_a_mix_of_requests_from_several_clients_gets_the_aggregated_answers_while_a_worker_drains(up):
    shapes, preempted = mix(random.Random(0), rounds=3), pool_metric(up, "decode", "vllm:num_preemptions_total")
    received = pool_metric(up, "decode", PROMPT_TOKENS, source="external_kv_transfer")
    with ThreadPoolExecutor(CLIENTS) as clients:
        asked = [clients.submit(one.ask, up.url, SPLIT) for one in shapes]
        asked[len(asked) // 2].result()
        ControlClient(up.controller).call("Pin", model=SPLIT, pools={"prefill": 1})
    assert differences(up.url, shapes, [answer.result() for answer in asked]) == []
    assert pool_metric(up, "decode", "vllm:num_preemptions_total") > preempted
    assert pool_metric(up, "decode", PROMPT_TOKENS, source="external_kv_transfer") - received > 50 * len(shapes)
    up.wait_for(lambda: len(up.workers("prefill", None)) == 1, 90)
    wait_until_no_block_is_leased(up)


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
    answer = sampled.ask(up.url, SPLIT)
    wait_until_no_block_is_leased(up)
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [1, 1, 0]
    assert pool_metric(up, "decode", PROMPT_TOKENS, source="local_compute") - computed <= 7 * 32  # their last blocks
    assert len(set(map(tuple, answer))) == 8 and differences(up.url, [sampled], [answer]) == []


def test_a_request_that_decode_refuses_gives_its_lease_back(up):
    wait_until_no_block_is_leased(up)
    one = shape(random.Random(2), prompts=1, min_tokens=10)
    served = pool_metric(up, "prefill", "vllm:request_success_total")
    answer = httpx.post(f"{up.url}/v1/{one.path}", json=one.body | {"model": SPLIT}, timeout=60)
    assert answer.status_code == 400 and "min_tokens" in answer.json()["error"]["message"]
    assert pool_metric(up, "prefill", "vllm:request_success_total") == served + 1
    up.wait_for(lambda: pool_metric(up, "prefill", LEASED) == 0, 15)  # half a lease


def test_a_decode_worker_that_stalls_past_its_leases_reads_nobody_elses_blocks(up):
    rng = random.Random(3)
    shapes = [shape(rng, images=index % 2, prompts=1 - index % 2) for index in range(8 * len(up.workers("prefill")))]
    (decode,) = up.workers("decode")
    (engine,) = [one for one in psutil.Process(up.processes()[decode]["pid"]).children() if "EngineCore" in one.name()]
    wait_until_no_block_is_leased(up)
    expired = pool_metric(up, "prefill", EXPIRED)
    with ThreadPoolExecutor(len(shapes)) as clients:
        engine.suspend()
        try:
            asked = [clients.submit(one.ask, up.url, SPLIT) for one in shapes]  # more than prefill's blocks hold
            up.wait_for(lambda: pool_metric(up, "prefill", EXPIRED) >= expired + 3, 90)
            up.wait_for(lambda: pool_metric(up, "prefill", LEASED) > 0.5)  # by those that waited for room
        finally:
            engine.resume()
    assert differences(up.url, shapes, [answer.result() for answer in asked]) == []
    wait_until_no_block_is_leased(up)


def test_decode_workers_that_read_prompts_themselves_give_the_same_answers(up):
    """It is the router's choice, so a second frontend before the same workers saves starting others."""
    (frontend,) = [name for name in up.processes() if name.startswith(f"{SPLIT}-") and "frontend" in name]
    first, shapes = psutil.Process(up.processes()[frontend]["pid"]), mix(random.Random(4), rounds=1)
    served = pool_metric(up, "prefill", "vllm:request_success_total")
    with ExitStack() as stack:
        port, settings = claim_free_port(stack), RouterSettings(True, 32, 3, "shortest-first", 512, "both")
        command = [*first.cmdline(), *settings.frontend_arguments(has_peers=True), f"--http-port={port}"]
        stack.callback(stack.enter_context(subprocess.Popen(command, env=first.environ())).kill)
        url = f"http://127.0.0.1:{port}"
        up.wait_for(lambda: serves(url, SPLIT) and serves(url, f"{SPLIT}-tuned"))
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = list(clients.map(lambda one: one.ask(url, SPLIT), shapes))
    assert pool_metric(up, "prefill", "vllm:request_success_total") - served < len(shapes) / 2
    assert differences(up.url, shapes, answers) == []


def test_prefill_does_not_read_the_prompts_of_clients_that_left_while_they_waited_in_the_router(up):
    rng = random.Random(5)
    ControlClient(up.controller).call("Pin", model=SPLIT, pools={"prefill": 1})
    up.wait_for(lambda: len(up.workers("prefill", None)) == 1, 90)
    shapes = [shape(rng, prompts=1) for _ in range(60)]
    (prefill,), served = up.workers("prefill"), pool_metric(up, "prefill", "vllm:request_success_total")
    (engine,) = [one for one in psutil.Process(up.processes()[prefill]["pid"]).children() if "EngineCore" in one.name()]
    failed = up.usage("")["errors"]
    engine.suspend()
    try:
        with ThreadPoolExecutor(len(shapes)) as clients:
            list(clients.map(lambda one: replace(one, cancel_after_s=2).ask(up.url, SPLIT), shapes))
        up.wait_for(lambda: up.usage("")["errors"] >= failed + len(shapes))
    finally:
        engine.resume()
    assert differences(up.url, shapes[:1], [shapes[0].ask(up.url, SPLIT)]) == []
    wait_until_no_block_is_leased(up)
    assert pool_metric(up, "prefill", "vllm:request_success_total") - served < len(shapes) / 2
