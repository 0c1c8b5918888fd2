"""Real vLLM gives the undisturbed answer or an error: with split blocks, failing loads and a killed worker."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from orchestrator.shared.prometheus import PROMPT_TOKENS, RUNNING_REQUESTS
from tests.support import vllm_plugin
from tests.support.client import Answer, ask, fresh_prompt, metric, page
from tests.support.deployment import running
from tests.support.specs import QUICK_CPU, write_spec

pytestmark = [pytest.mark.cpu_engine, pytest.mark.cpu_only, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("answers")


@pytest.fixture(scope="module")
def up(folder):
    engine = {"blockSize": 2 * vllm_plugin.PAGE_TOKENS, "maxModelLen": 512, "env": vllm_plugin.install(folder)}
    spec = write_spec(
        folder,
        {"gateway": {}},
        engine=QUICK_CPU | engine,
        targets={"ttft": "60s", "itl": "2s"},
        pools={"prefill": {"max": 1}, "decode": {"args": ["--max-num-seqs=8"]}},
        cache={"cpu": "256Mi"},
    )
    with running(spec, "--advisory") as deployment:
        yield deployment


def loaded_tokens(up):
    return metric(up.port_url("prefill-0"), PROMPT_TOKENS, source="external_kv_transfer")


def answered_and_evicted(up):
    prompt = f"The code word is apple. {fresh_prompt(300)}. What is the code word?"
    first = ask(up.url, prompt, 8)
    for _ in range(3):  # more than vLLM holds
        ask(up.url, fresh_prompt(400), 1)
    return prompt, first.text


def test_a_hit_in_the_tier_gives_the_same_answer_although_blocks_are_split_into_pages(up):
    (prompt, text), before = answered_and_evicted(up), loaded_tokens(up)
    assert ask(up.url, prompt, 8).text == text
    up.wait_for(lambda: loaded_tokens(up) - before >= 256, 20)


def test_a_load_that_fails_is_a_miss(up, folder):
    prompt, text = answered_and_evicted(up)
    (folder / "fail-loads").touch()
    try:
        assert ask(up.url, prompt, 8).text == text
    finally:
        (folder / "fail-loads").unlink()
    assert "after a failed async KV load" in (up.logs / "prefill-0.log").read_text()


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_tools_are_refused_where_the_chat_template_has_no_place_for_them(up, path):
    question, schema = [{"role": "user", "content": "Weather in Paris?"}], {"type": "object"}
    function = {"name": "weather", "parameters": schema}
    body = {
        "chat/completions": {"messages": question, "tools": [{"type": "function", "function": function}]},
        "responses": {"input": question, "tools": [{"type": "function", **function}]},
        "messages": {"messages": question, "max_tokens": 3, "tools": [{"name": "weather", "input_schema": schema}]},
    }[path]
    answer = httpx.post(f"{up.url}/v1/{path}", json=body | {"model": "m", "stream": True}, timeout=60)
    assert answer.status_code == 400 and "`tools` is not supported by this model" in answer.json()["error"]["message"]


def test_the_engine_starts_a_high_request_before_the_low_ones_that_waited_longer(up):
    """Past the gateway, which would hold the low ones back."""
    url, decode, began = up.frontend_url(), up.port_url("decode-0"), []

    def send(queue_class, length, into=None):
        return ask(url, "Count.", length, into=into, headers={"x-dynamo-meta-policy-class": queue_class})

    def waiting():
        return metric(decode, "vllm:num_requests_waiting")

    with ThreadPoolExecutor(12) as threads:
        # They fill all eight places, and one of them ends long before the others.
        for length in (60, *[120] * 7):
            threads.submit(send, "low0", length)
        up.wait_for(lambda: metric(decode, "vllm:num_requests_running") == 8)
        for count, queue_class in enumerate(("low0", "low0", "standard", "high1"), 1):
            threads.submit(send, queue_class, 3).add_done_callback(lambda _, name=queue_class: began.append(name))
            up.wait_for(lambda count=count: waiting() == count)
    assert began == ["high1", "standard", "low0", "low0"]


def test_requests_on_a_killed_worker_get_their_undisturbed_answers_or_an_error(up):
    story, length, letters = "Tell me a story.", 60, {"guided_regex": "[a-z ]{2000}", "ignore_eos": False}
    movable = [{}, {"seed": 7, "temperature": 1}, {"frequency_penalty": 1.5}]
    unseen = [letters, {"n": 2, "seed": 7, "temperature": 1}]

    def whole(fields):
        body = {"model": "m", "prompt": story, "max_tokens": length, "temperature": 0, "ignore_eos": True} | fields
        answer = httpx.post(f"{up.url}/v1/completions", json=body, timeout=600).raise_for_status().json()
        return sorted(choice["text"] for choice in answer["choices"])

    with ThreadPoolExecutor(8) as threads:
        streams = [threads.submit(ask, up.url, story, length, **fields) for fields in movable]
        expected_whole, expected = list(threads.map(whole, unseen)), [stream.result() for stream in streams]

        (victim,) = up.workers("decode")
        (engine,) = [one for one in psutil.Process(up.processes()[victim]["pid"]).children() if "Engine" in one.name()]
        wholes = [threads.submit(whole, fields) for fields in unseen]
        seen = [Answer() for _ in range(len(movable) + 1)]
        *streams, guided = [
            threads.submit(ask, up.url, story, length, into=answer, **fields)
            for answer, fields in zip(seen, [*movable, letters], strict=True)
        ]
        up.wait_for(lambda: all(len(answer.text) > 20 for answer in seen))
        engine.suspend()
        assert metric(up.port_url(victim), RUNNING_REQUESTS, dynamo_endpoint="generate") == len(seen) + len(unseen)
        up.pin(decode=2)
        up.wait_for(lambda: len(up.workers("decode")) == 2, 400)
        (successor,) = set(up.workers("decode")) - {victim}
        up.wait_for(lambda: str(up.worker_id(successor)) in page(up.frontend_url(), "/health"))
        up.signal(victim, signal.SIGKILL)

        for stream, undisturbed in zip(streams, expected, strict=True):
            moved = stream.result()
            assert (moved.text, moved.usage["prompt_tokens"]) == (undisturbed.text, undisturbed.usage["prompt_tokens"])
            assert moved.usage["completion_tokens"] == length
        assert [answer.result() for answer in wholes] == expected_whole
        with pytest.raises(AssertionError, match="error"):
            guided.result()
