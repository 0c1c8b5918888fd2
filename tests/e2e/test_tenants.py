"""Several clients behind real Envoy and Dynamo, on mock pools: their shares, budgets, usage and trails."""

import itertools
import json
import signal
import socket
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import anthropic
import httpx
import openai
import psutil
import pytest
import yaml

from orchestrator.control.api.client import ControlClient
from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running, trimtab
from tests.support.otlp import LOGS, otlp_receiver
from tests.support.specs import linear_profile, write_spec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

NAMES = ("web", "other", "sdk", "thrifty", "slow", "vip", "nightly", "lasting", "dodger", "narrow")
KEYS = {name: f"sk-{name}-0123456789abcdef" for name in NAMES}
CLIENTS = {"vip": {"priority": "high"}, "nightly": {"priority": "low"}, "thrifty": {"tokensPerMinute": 600}}
CLIENTS |= {"dodger": {"tokensPerMinute": 3000}, "narrow": {"maxConcurrent": 2}}
WAITING = "dynamo_frontend_router_queue_pending_requests"


@pytest.fixture(scope="module")
def collector():
    with otlp_receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def up(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "keys").write_text(yaml.safe_dump(KEYS))
    gateway = {"keysFile": "keys", "clients": CLIENTS, "clientRequestsPerMinute": {"slow": 1}}
    top = {"gateway": gateway, "prices": {"h100": 3600}, "tracing": {"endpoint": collector[0]}}
    keys = {
        "engine": {"kind": "mock", "maxModelLen": 8192},
        "pools": {"prefill": {"max": 1}, "decode": {"max": 1}},
        "router": {"maxWaiting": 16},
        "simulated": {"profile": linear_profile(folder, step_ms=10)},
    }
    with running(write_spec(folder, top, **keys)) as deployment:
        yield deployment


def key_of(client):
    return {"authorization": f"bearer {KEYS[client]}"}


def post(up, client, prompt="hello", headers=None, **body):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": 3} | body
    return httpx.post(f"{up.url}/v1/chat/completions", json=body, headers=key_of(client) | (headers or {}), timeout=60)


def command(up, *arguments):
    return trimtab(*arguments, "--controller", up.controller)


def record_of(up, request_id):
    (record,) = up.wait_for(lambda: ControlClient(up.controller).call("GetRequests", id=request_id)["requests"])
    return record


def test_totals_equal_what_the_official_sdks_were_told_on_every_route_streamed_or_not(up):
    ours = openai.OpenAI(base_url=f"{up.url}/v1", api_key=KEYS["sdk"], max_retries=0)
    theirs = anthropic.Anthropic(base_url=up.url, api_key=KEYS["sdk"], max_retries=0)
    prompt, told = fresh_prompt(700), []
    chat = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": 5}
    counting = {"stream": True, "stream_options": {"include_usage": True}}
    for usage in (
        ours.chat.completions.create(**chat).usage,
        ours.chat.completions.create(**chat, n=2, temperature=1).usage,
        list(ours.chat.completions.create(**chat, **counting))[-1].usage,
        list(ours.completions.create(model="m", prompt=[prompt, "two"], max_tokens=3, **counting))[-1].usage,
    ):
        told.append((usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens))
    assert all(chunk.choices and not chunk.usage for chunk in ours.chat.completions.create(**chat, stream=True))
    told.append(told[2])
    asking = {"model": "m", "input": prompt, "max_output_tokens": 16}
    for answer in (ours.responses.create(**asking), list(ours.responses.create(**asking, stream=True))[-1].response):
        usage = answer.usage
        assert answer.output_text
        told.append((usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens))
    with theirs.messages.stream(**chat) as stream:
        for message in (stream.get_final_message(), theirs.messages.create(**chat)):
            usage, cached = message.usage, message.usage.cache_read_input_tokens
            assert message.content[0].text
            told.append((usage.input_tokens + cached, cached, usage.output_tokens))
    with pytest.raises(anthropic.NotFoundError):
        theirs.messages.create(**chat | {"model": "absent"})
    with pytest.raises(openai.BadRequestError):
        ours.completions.create(model="m", prompt="time " * 20_000)
    up.wait_for(lambda: up.usage("sdk")["requests"] == len(told) + 2)
    total = json.loads(command(up, "usage", "--client=sdk", "--json").stdout)["total"]
    sums = dict(
        zip(("prompt_tokens", "cached_tokens", "output_tokens"), map(sum, zip(*told, strict=True)), strict=True)
    )
    assert total.items() >= (sums | {"errors": 2}).items() and sums["cached_tokens"]
    assert total["cost"] == pytest.approx(3600 * total["gpu_hours"], rel=1e-3) and total["cost"]
    assert {name: metric(up.metrics, f"trimtab_client_{name}_total", client="sdk") for name in sums} == sums
    assert "sdk" in command(up, "status").stdout and f"{sums['prompt_tokens']:,}" in command(up, "usage").stdout


def test_a_request_keeps_its_id_has_a_record_without_text_and_spans_from_gateway_to_decode(up, collector):
    trace, request_id, prompt = uuid.uuid4().hex, str(uuid.uuid4()), f"zanzibar {fresh_prompt(2000)}"
    headers = {"x-request-id": request_id, "traceparent": f"00-{trace}-{'1' * 16}-01"} | key_of("web")
    answer = ask(up.url, prompt, 20, headers=headers)
    record = record_of(up, request_id)
    assert answer.headers["x-request-id"] == request_id
    assert (record["client"], record["prefill_worker"], record["decode_worker"]) == ("web", "prefill-0", "decode-0")
    assert 0.5 < record["ttft_s"] <= answer.ttft_s + 0.01 and len(record["prefix_hashes"]) == 8
    assert "prefill-0 then decode-0" in command(up, "requests", request_id).stdout
    assert request_id in command(up, "requests", "--slowest=1000", "--client=web").stdout
    assert command(up, "requests", "absent").returncode == 1

    def spans():
        return [(service, span) for service, span in collector[1] if span.trace_id.hex() == trace]

    up.wait_for(lambda: {service for service, _ in spans()} == {"gateway", "m/frontend", "m/prefill", "m/decode"})
    assert [service for service, span in spans() if span.parent_span_id.hex() == "1" * 16] == ["gateway"]
    assert LOGS not in collector[1]
    texts = [str(record), str(spans()), *(log.read_text("latin-1") for log in up.logs.iterdir())]
    assert not any("zanzibar" in text or KEYS["web"] in text for text in texts)
    assert not any("\x1b[" in log.read_text() for log in up.logs.glob("*.log"))


def test_two_clients_with_the_same_ids_do_not_collide_and_one_that_hangs_up_is_charged(up):
    same = {"x-dynamo-request-id": str(uuid.uuid4())}
    with ThreadPoolExecutor() as threads:
        ids = set(threads.map(lambda name: post(up, name, headers=same).json()["id"], ("web", "other")))
    assert len(ids) == 2
    body = {"model": "m", "prompt": "a b c", "max_tokens": 5000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{up.url}/v1/completions", json=body, headers=key_of("web")) as answer:
        next(answer.iter_lines())
    record = record_of(up, answer.headers["x-request-id"])
    assert (record["status"], record["prompt_tokens"]) == (499, 3) and record["output_tokens"]


def long_stream(up, client, path="completions", **body):
    body = {"model": "m", "max_tokens": 5000, "ignore_eos": True, "stream": True} | body
    return httpx.stream("POST", f"{up.url}/v1/{path}", json=body, headers=key_of(client), timeout=60)


def test_abandoned_streams_with_several_choices_are_charged_and_use_up_the_budget(up):
    statuses, messages = [], [{"role": "user", "content": fresh_prompt(1800)}]
    prompt_tokens = post(up, "web", messages=messages).json()["usage"]["prompt_tokens"]
    for _ in range(4):
        with long_stream(up, "dodger", "chat/completions", messages=messages, n=2, temperature=1) as answer:
            statuses.append(answer.status_code)
            assert not any('"usage":{' in line for line in itertools.islice(answer.iter_lines(), 30))
    assert statuses == [200, 200, 429, 429]
    up.wait_for(lambda: up.usage("dodger")["requests"] == 4)
    total = up.usage("dodger")
    assert (total["prompt_tokens"], total["estimated"]) == (2 * prompt_tokens, 0) and total["output_tokens"] >= 30


def test_an_abandoned_stream_is_charged_for_each_of_its_prompts(up):
    with long_stream(up, "other", prompt=["a b c", "d e"]) as answer:
        next(line for line in answer.iter_lines() if '"index":1' in line)
    assert record_of(up, answer.headers["x-request-id"])["prompt_tokens"] == 5


def test_a_client_has_only_so_many_requests_open_and_each_that_ends_frees_a_place(up):
    with long_stream(up, "narrow", prompt="a") as first:
        with long_stream(up, "narrow", prompt="b") as second:
            refusal = post(up, "narrow")
            assert (first.status_code, second.status_code, refusal.status_code) == (200, 200, 429)
            assert "open at once" in refusal.json()["error"]["message"] and refusal.headers["retry-after"]
            assert post(up, "web").is_success
        assert all(post(up, "narrow").is_success for _ in range(10))
        up.kill_and_await_restart("sidecar")
        up.wait_for(lambda: post(up, "narrow").is_success, 20)  # the last word of the dead one counts for a moment


def test_limits_say_when_to_return_and_no_change_of_keys_or_controller_refills_them(up):
    assert post(up, "slow").is_success and post(up, "thrifty", fresh_prompt(4000)).is_success
    up.wait_for(lambda: post(up, "thrifty").status_code == 429, 10)
    (up.logs.parent / "keys").write_text(yaml.safe_dump(KEYS | {"new": "sk-new-0123456789abcdef"}))
    up.wait_for(lambda: post(up, "web", headers={"authorization": "Bearer sk-new-0123456789abcdef"}).is_success)
    up.wait_for(lambda: up.usage("thrifty")["prompt_tokens"])
    up.kill_and_await_restart("controller")
    for client, cause, least_s in (("slow", "too many requests", 60), ("thrifty", "tokens", 250)):
        refusal = post(up, client)
        assert refusal.status_code == 429 and cause in refusal.json()["error"]["message"]
        assert least_s <= int(refusal.headers["retry-after"]) < 360


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_usage_outlives_the_controller_and_has_the_requests_that_came_without_one(up, number):
    def counted():
        with suppress(Exception):
            return up.usage("lasting")["requests"]

    before = up.wait_for(lambda: (counted() or 0) + 1) - 1
    post(up, "lasting")
    up.wait_for(lambda: counted() == before + 1)
    pid = up.signal("controller", number)
    up.wait_for(lambda: up.processes()["controller"]["pid"] != pid)
    assert all(post(up, "lasting").is_success for _ in range(3))
    up.wait_for(lambda: counted() == before + 4)


@pytest.mark.parametrize(
    ("flooding", "passing", "most_before"), [("web", "other", 4), ("web", "vip", 3), ("nightly", "web", 3)]
)
def test_a_client_passes_anothers_flood_which_cannot_claim_a_higher_class(up, flooding, passing, most_before):
    url, claim = up.frontend_url(), {"x-dynamo-meta-policy-class": "high1", "x-dynamo-request-strict-priority": "9"}

    def has_a_lane():
        """Or it would get one only a few seconds into the flood."""
        assert post(up, flooding, fresh_prompt(3000)).is_success
        heaviest = ControlClient(up.controller).call("GetStatus")["heaviest_clients"]
        return flooding != "web" or [one["client"] for one in heaviest[:1]] == [flooding]

    up.wait_for(has_a_lane)
    with ThreadPoolExecutor(20) as threads:
        flood = [threads.submit(post, up, flooding, fresh_prompt(1600), claim) for _ in range(20)]
        refused = up.wait_for(lambda: [one.result() for one in flood if one.done() and one.result().is_error])
        assert metric(url, WAITING) and not metric(url, WAITING, policy_class="high1-from1448")
        done = sum(one.done() and one.result().is_success for one in flood)
        assert post(up, passing, fresh_prompt(1600)).is_success
        assert sum(one.done() and one.result().is_success for one in flood) - done <= most_before
    statuses = Counter(one.result().status_code for one in flood)
    assert refused[0].status_code == 503 and refused[0].headers["retry-after"]
    assert statuses[200] <= 6 if flooding == "nightly" else statuses[200] >= 16


def test_slow_uploads_take_bounded_memory_and_get_a_clear_refusal(up):
    def is_served():
        with suppress(httpx.TransportError):
            return post(up, "web").is_success

    gateway, port = psutil.Process(up.processes()["gateway"]["pid"]), int(up.url.rpartition(":")[2])
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: {KEYS['web']}\r\nContent-Length: 44000000\r\n\r\n"

    def begin(stack):
        upload = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
        upload.sendall(head.encode())
        return upload

    with ExitStack() as stack:
        for _ in range(60):
            begin(stack).sendall(bytes(30_000_000))
            if (refusal := post(up, "web")).is_error:
                break
        assert refusal.status_code == 503 and refusal.headers["retry-after"] and "overloaded" in refusal.text
    up.wait_for(is_served)
    with ExitStack() as stack:
        uploads = [begin(stack) for _ in range(70)]  # all are let in before any has taken memory
        with pytest.raises(ConnectionError):
            for upload in uploads:
                upload.sendall(bytes(40_000_000))
        assert gateway.memory_info().rss < 2.3e9
    up.wait_for(is_served)
