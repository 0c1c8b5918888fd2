import itertools
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from orchestrator.traffic.prompts import one_message
from orchestrator.traffic.request import Request
from tests.support.client import Answer, ask, fresh_prompt, metric, page
from tests.support.deployment import marked_processes, running
from tests.support.specs import CONFIG_8B, linear_profile, offline_model, shouting_tokenizer, write_spec
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

MOCK = {"kind": "mock", "blockSize": 32}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    pools = {"prefill": {"min": 3, "max": 3}}
    with running(
        write_spec(tmp_path_factory.mktemp("up"), engine=MOCK, pools=pools, targets={"ttft": "1.5s", "itl": "40ms"})
    ) as up:
        yield up


def test_a_repeated_prompt_returns_to_the_worker_that_holds_it(shared):
    prompt = fresh_prompt(600)
    first = shared.record_of(ask(shared.url, prompt))
    again = shared.wait_for(lambda: (seen := shared.record_of(ask(shared.url, prompt)))["cached_tokens"] > 540 and seen)
    assert first["cached_tokens"] < 60 and again["prefill_worker"] != again["decode_worker"]
    workers = {shared.record_of(ask(shared.url, prompt))["prefill_worker"] for _ in range(8)}
    assert len(workers) == 1


def test_a_generated_prompt_has_the_tokens_that_it_was_made_for_and_shares_its_blocks(shared):
    def usage(*arguments):
        return ask(shared.url, one_message(Request(0, *arguments))[0]["content"]).usage

    template = usage(1, 1)["prompt_tokens"] - 1
    assert usage(3 * 512, 1, (1, 2, 3))["prompt_tokens"] == template + 3 * 512
    new_ids = itertools.count(4)
    cached = shared.wait_for(lambda: usage(3 * 512, 1, (1, 2, next(new_ids)))["prompt_tokens_details"]["cached_tokens"])
    assert cached == 2 * 512


def test_every_token_of_an_answer_is_a_word(shared):
    assert re.fullmatch("( [a-z]{4}){300}", ask(shared.url, "Grüße, 世界", 300).text)


def test_the_histograms_have_an_edge_on_each_target(shared):
    ask(shared.url, "hello", 5)
    shown = page(shared.frontend_url())
    assert 'time_to_first_token_seconds_bucket{model="m",le="1.5"}' in shown
    assert 'inter_token_latency_seconds_bucket{model="m",le="0.04"}' in shown


def test_a_worker_that_keeps_dying_restarts_with_back_off(shared):
    for _ in range(2):
        shared.kill_and_await_restart("prefill-2")
    assert "prefill-2 again in 1 s" in shared.output() and "prefill-2 again in 2 s" in shared.output()


def test_two_deployments_share_a_machine_and_an_aggregated_one_serves_with_another_models_tokenizer(shared, tmp_path):
    stand_in = {"source": offline_model(tmp_path), "simulated": {"tokenizer": shouting_tokenizer(tmp_path)}}
    spec = write_spec(tmp_path, engine=MOCK, pools={"aggregated": {}}, **stand_in)
    with running(spec) as other:
        answer = ask(other.url, "hello")
        record = other.record_of(answer)
        assert answer.text.isupper()
        assert record["prefill_worker"] == record["decode_worker"] == "aggregated-0"
        assert shared.record_of(ask(shared.url, "hello"))["decode_worker"] == "decode-0"


def test_a_folder_without_a_tokenizer_is_served_with_its_context_length(tmp_path):
    source = offline_model(tmp_path, CONFIG_8B | {"max_position_embeddings": 500})
    with running(write_spec(tmp_path, engine=MOCK, pools={"aggregated": {}}, source=source)) as up:
        assert httpx.get(f"{up.url}/v1/models").json()["data"][0]["context_window"] == 500
        assert ask(up.url, fresh_prompt(400)).text


def test_ctrl_c_lets_a_running_stream_finish(tmp_path):
    with (
        running(write_spec(tmp_path, engine=MOCK, router={"migrationLimit": 0})) as up,
        ThreadPoolExecutor() as threads,
    ):
        answer = Answer()
        stream = threads.submit(ask, up.url, "hello", 1200, into=answer)
        up.wait_for(lambda: answer.text)
        up.process.send_signal(signal.SIGINT)
        up.process.send_signal(signal.SIGTERM)  # as a wrapper passes its own signal on
        up.wait_for(lambda: "Draining" in up.output())
        assert not stream.done()
        assert stream.result().usage["completion_tokens"] == 1200
        assert up.process.wait(30) == 0


def test_a_later_ctrl_c_stops_at_once(tmp_path):
    with running(write_spec(tmp_path, engine=MOCK, pools={"aggregated": {}})) as up, ThreadPoolExecutor() as threads:
        answer = Answer()
        threads.submit(ask, up.url, "hello", 7000, into=answer)
        up.wait_for(lambda: answer.text)
        wait_for(lambda: up.process.send_signal(signal.SIGINT) or "Stopped at once" in up.output(), pause_s=0.6)
        assert not answer.finish_reason


def test_ctrl_c_lets_requests_in_the_routers_queue_finish(tmp_path):
    spec = write_spec(
        tmp_path, engine=MOCK, pools={"prefill": {"max": 1}}, simulated={"profile": linear_profile(tmp_path)}
    )
    with running(spec) as up, ThreadPoolExecutor(6) as threads:
        answers = [threads.submit(ask, up.url, fresh_prompt(4000)) for _ in range(6)]
        up.wait_for(lambda: metric(up.frontend_url(), "dynamo_frontend_router_queue_pending_requests") >= 2)
        up.process.send_signal(signal.SIGINT)
        assert all(answer.result().finish_reason for answer in answers)


def test_nothing_outlives_a_killed_supervisor(tmp_path):
    with running(write_spec(tmp_path, engine=MOCK)) as up:
        frontend = psutil.Process(up.processes()["frontend"]["pid"])
        scratch = Path(frontend.environ()["DYN_FILE_KV"]).parent
        assert len(marked_processes(up.mark)) >= 5 and scratch.exists()
        up.process.kill()
        wait_for(lambda: not marked_processes(up.mark), 10)
        assert not scratch.exists()


def test_a_session_stays_on_its_prefill_worker_and_survives_its_leaving(tmp_path):
    def worker():
        answer = ask(up.url, fresh_prompt(100), headers={"x-dynamo-session-id": "one"})
        return up.record_of(answer)["prefill_worker"]

    with running(write_spec(tmp_path, engine=MOCK, pools={"prefill": {"min": 3, "max": 3}})) as up:
        (name,) = {worker() for _ in range(10)}
        up.signal(name, signal.SIGTERM)
        up.wait_for(lambda: f"{name} ended" in up.output())
        assert worker() != name
