"""What the gateway refuses, corrects and sends again: real Envoy before a stand-in for a frontend."""

import asyncio
import gzip
import json
import socket
from collections import Counter

import httpx
import pytest
import pytest_asyncio
from aiohttp import web

from router.routes import Traits
from tests.support.envoy import gateway_before
from tests.support.fake_server import serving

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "chat/completions", "completions", "responses", "messages"
USER, ASSISTANT = (
    {"role": role, "content": 'Is }} "logit_bias": {"1": 2} valid? \\'} for role in ("user", "assistant")
)
tries = Counter()


async def frontend(request):
    """Echoes the body, unless its `user` is a script of statuses to give first, or its `metadata` an answer."""
    body = await request.json()
    script = body.get("user", "").split()
    tries[body.get("user")] += 1
    if script[:1] == ["slow"]:
        await asyncio.sleep(0.05)
    elif script[:1] == ["first"] and tries[body["user"]] == 1:
        if script[1] == "reset":
            request.transport.abort()
            return web.Response()
        return web.Response(status=int(script[1]), text=f'{{"message":"No.","type":"x","code":{script[1]}}}')
    if events := body.get("metadata", {}).get("events"):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        text = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events).encode()
        for start in range(0, len(text), 50):
            await response.write(text[start : start + 50])
            await asyncio.sleep(0.001)
        return response
    return web.json_response(body)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def url():
    with serving(frontend) as live, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        frontends = {name: [live] for name in ("m", "mock", "still")}
        frontends["half"] = [live, f"http://127.0.0.1:{dead.getsockname()[1]}"]
        traits = {"mock": Traits(is_mock=True), "still": Traits(moves_requests=False)}
        async with gateway_before(frontends, traits) as url:
            yield f"{url}/v1"


def post(url, path, **fields):
    return httpx.post(f"{url}/{path}", json={"model": "m"} | fields)


def refusal(answer):
    assert answer.status_code == 400, answer.text
    return answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"messages": [USER], "logit_bias": {"1": 2}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"user": "x" * 5_000_000, "modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"messages": [USER, {"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        (COMPLETIONS, {"best_of": 3, "n": 2}, "best_of"),
        (RESPONSES, {"reasoning": {"effort": "low", "mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPONSES, {"input": [USER, {"id": "msg_1"}]}, "input"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input"),
        (RESPONSES, {"include": ["reasoning.encrypted_content", "message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"seed": 1}, "seed"),
        (RESPONSES, {'a"b': 1}, "a??b"),
        (MESSAGES, {"messages": [USER, ASSISTANT]}, "messages"),
        (MESSAGES, {"output_config": {"effort": "low"}}, "output_config.effort"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_a_field_that_the_frontend_would_drop_is_refused_by_name(url, path, fields, name):
    assert f"`{name}`" in refusal(post(url, path, **fields))
    assert f"`{name}`" in refusal(httpx.post(f"{url}/{path}?beta=true", json=fields, headers={"x-model": "m"}))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"logit_bias": {}, "audio": None, "modalities": ["text"], "top_logprobs": 0, "messages": [USER]}),
        (CHAT, {"tools": [{"function": {"parameters": {"audio": {}, "logit_bias": {"type": "number"}}}}]}),
        (COMPLETIONS, {"best_of": 2, "n": 2, "suffix": "", "echo": False, "prompt": [[1, 2], [3]]}),
        (RESPONSES, {"store": False, "background": False, "truncation": "disabled", "conversation": None}),
        (RESPONSES, {"input": [USER, {"type": "function_call_output"}], "include": [], "top_logprobs": 0}),
        (MESSAGES, {"messages": [USER, ASSISTANT, USER], "output_config": {"effort": "high"}, "container": None}),
    ],
)
def test_a_value_that_asks_for_nothing_passes_unchanged(url, path, fields):
    assert post(url, path, **fields).json() == {"model": "m"} | fields


def test_an_empty_list_that_the_frontend_would_refuse_reaches_it_as_null(url):
    sent = httpx.post(f"{url}/{CHAT}", content='{"stop" : [ ], "model":"m", "tools":[], "n": 1}').json()
    assert sent == {"stop": None, "model": "m", "tools": None, "n": 1}


@pytest.mark.parametrize(
    ("content", "headers", "cause"),
    [
        (r'{"model":"m","\u006cogit_bi\u0061s":{"1":2}}', {}, "`logit_bias`"),
        ('{"model":"m","suffix":"a","suffix":null}', {}, "`suffix`"),
        (gzip.compress(b'{"model":"m"}'), {"Content-Encoding": "gzip"}, "compressed"),
        ('{"model":"m","a":' + "[" * 1000 + "]" * 1000 + "}", {}, "nested"),
        ('{"a":' + '{"a":' * 100_000 + "1" + "}" * 100_000 + ',"model":"m"}', {}, "nested"),
        ('{"model":"m","prompt":"a",}', {}, "not valid JSON"),
        ('{"model":"m","prompt":"cut', {}, "not valid JSON"),
        ('{"prompt":"a"}', {}, "with a `model`"),
        ("[[]", {}, "JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_that_cannot_be_taken_is_refused_with_the_true_cause(url, content, headers, cause):
    assert cause in refusal(httpx.post(f"{url}/{CHAT}", content=content, headers=headers))


def test_only_a_mock_worker_is_given_a_length_and_only_if_the_request_states_none(url):
    assert "max_tokens" not in post(url, CHAT).json()
    assert post(url, CHAT, model="mock").json()["max_tokens"] == 64
    assert post(url, COMPLETIONS, model="mock", max_tokens=None).json()["max_tokens"] == 64
    assert post(url, RESPONSES, model="mock").json()["max_output_tokens"] == 64
    assert "max_tokens" not in post(url, CHAT, model="mock", max_completion_tokens=3).json()


@pytest.mark.parametrize(
    ("failure", "fields", "status"),
    [
        ("503", {"response_format": {"type": "json_object"}}, 200),
        ("503", {"n": 2, "prompt": "x" * 5_000_000}, 200),
        ("500", {"seed": 0}, 200),
        ("reset", {}, 200),
        ("503", {"n": 1, "tools": []}, 503),  # the frontend has tried every worker that it may
        ("529", {"n": 2}, 503),  # overload
        ("503", {"n": 2, "model": "still"}, 503),
    ],
)
def test_a_request_that_the_frontend_cannot_move_is_run_again(url, failure, fields, status):
    tries.clear()
    answer = post(url, CHAT, user=f"first {failure}", **fields)
    assert (answer.status_code, tries.total()) == (status, 2 if status == 200 else 1)
    assert status == 200 or (answer.json()["error"]["code"], answer.headers["retry-after"]) == (503, "1")


async def test_a_dead_frontend_that_is_still_listed_fails_no_request(url):
    async with httpx.AsyncClient(timeout=60) as client:  # the live one is slow, so the dead one has the fewest requests
        asked = (client.post(f"{url}/{COMPLETIONS}", json={"model": "half", "user": "slow"}) for _ in range(200))
        assert {answer.status_code for answer in await asyncio.gather(*asked)} == {200}


def test_offsets_count_each_choices_characters_across_the_events_of_a_stream(url):
    def event(index, token, named=None):
        likeliest = {named or token: -1.0, "z": -2.0, token: -1.0}
        logprobs = {"tokens": [token], "top_logprobs": [likeliest], "text_offset": []}
        return {"choices": [{"index": index, "logprobs": logprobs}]}

    halves = [event(0, "\ufffd", named) for named in (r"bytes:\x20\xf0\x9f", r"bytes:\x99\x82")]
    events = [event(0, 'é"\\\n'), event(1, "other"), *halves, event(0, "\x01"), event(0, "."), event(1, ".")]
    answer = post(url, COMPLETIONS, logprobs=1, stream=True, metadata={"events": events})
    found = [json.loads(line[5:])["choices"][0]["logprobs"] for line in answer.text.split("\n\n") if line]
    assert [logprobs["text_offset"] for logprobs in found] == [[0], [0], [4], [6], [6], [7], [5]]
    assert (found[3]["tokens"], found[3]["top_logprobs"]) == ([r"bytes:\x99\x82"], [{r"bytes:\x99\x82": -1, "z": -2}])
