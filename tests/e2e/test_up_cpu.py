"""Real vLLM, NIXL and LMCache. A worker takes a minute to start, so the tests share one deployment."""

import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

from orchestrator.control.api.client import ControlClient
from tests.support import gpus
from tests.support.client import Answer, ask, fresh_prompt, metric
from tests.support.deployment import running
from tests.support.load import errors, load
from tests.support.sockets import listeners, obeyed_admin_requests, on_the_network
from tests.support.specs import QUICK_CPU, write_spec

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]

DISK_CAP = 128 * 2**20
KV_BYTES_PER_TOKEN = 46_080


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cpu")


@pytest.fixture(scope="module")
def deployment(folder):
    # Kernels that an earlier run built would hide the need for a compiler.
    no_compiler = {"CXX": "/bin/false", "TORCHINDUCTOR_CACHE_DIR": str(folder / "built")}
    spec = write_spec(
        folder,
        engine=QUICK_CPU | {"stepTimeout": "60s", "env": {} if gpus.in_use else no_compiler},
        targets={"ttft": "8s", "itl": "1s"},
        pools={"prefill": {"max": 1}},
        router={"migrationLimit": 0},
        cache={"cpu": "256Mi", "disk": {"size": DISK_CAP, "path": "kv"}},
    )
    with running(spec) as deployment:
        yield deployment


@pytest.fixture
def up(deployment):
    """With one ready worker in each pool."""
    deployment.pin(decode=1)
    deployment.wait_for(lambda: [len(deployment.workers(role)) for role in ("prefill", "decode")] == [1, 1], 400)
    deployment.wait_until_answered("Hello")
    return deployment


def prompt_tokens(up, worker, source):
    return metric(up.port_url(worker), "vllm:prompt_tokens_by_source_total", source=source)


def hit_tokens(up, tier):
    return metric(up.port_url("prefill-0", "cache_stats"), f"lmcache_mp_lookup_hit_{tier}_tokens_total")


def disk_bytes(folder):
    return sum(file.stat().st_size for file in list(folder.glob("kv/*/*/kv/*")) if file.exists())


def test_the_openai_client_gets_a_true_streamed_answer(up):
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = client.chat.completions.create(model="m", messages=question, stream=True, temperature=0, max_tokens=20)
    pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
    assert "Paris" in "".join(pieces) and len(pieces) > 3


def test_nothing_faces_the_network_and_no_port_obeys_a_stranger(up):
    assert not on_the_network(up) and not obeyed_admin_requests(up)
    ports = up.processes()["prefill-0"]["ports"]
    assert not {ports["cache_requests"], ports["kv_events"]} & {address.port for address in listeners(up)}


def test_sampling_and_log_probabilities_need_no_compiler(up):
    answer = ask(up.url, "Name a colour.", 5, temperature=1, logprobs=True, top_logprobs=2)
    assert answer.usage["completion_tokens"] == 5


def test_forty_choices_hold_no_word_of_another_clients_prompt(up):
    client, enough = openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused"), threading.Event()

    def complete(prompt, n=1):
        choices = client.completions.create(model="m", prompt=prompt, n=n, max_tokens=1, temperature=0.01, logprobs=1)
        return [(choice.text, choice.logprobs.token_logprobs[0]) for choice in choices.choices]

    def riddle(word):
        return f"{fresh_prompt(150)}. The code word is {word}. Again: the code word is"

    def keep_asking():
        while not enough.is_set():
            complete(riddle("tiger"))

    prompt = riddle("apple")
    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(keep_asking) for _ in range(2)]
        try:
            choices = complete(prompt, 40)
        finally:
            enough.set()
    ((text, logprob),) = complete(prompt)
    assert choices == [(text, pytest.approx(logprob, abs=0.01))] * 40 and not any(one.result() for one in others)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"best_of": 2}, "`best_of`"), ({"echo": True}, "`echo`"), ({"prompt": "word " * 3000}, "maximum context length")],
)
def test_what_a_worker_cannot_do_is_refused_with_the_reason(up, fields, cause):
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError, match=cause):
        client.completions.create(**{"model": "m", "prompt": "Hello", "max_tokens": 1} | fields)


def test_kv_moves_over_nixl_and_decode_recomputes_no_prompt(up):
    (decode,) = up.workers("decode")

    def figures():
        moved = metric(up.port_url(decode), "vllm:nixl_bytes_transferred_sum")
        return moved, prompt_tokens(up, decode, "external_kv_transfer")

    moved, received = figures()
    computed = prompt_tokens(up, decode, "local_compute")
    tokens = ask(up.url, fresh_prompt(500)).usage["prompt_tokens"]
    up.wait_for(lambda: figures()[0] - moved >= tokens * KV_BYTES_PER_TOKEN and figures()[1] - received == tokens, 20)
    assert prompt_tokens(up, decode, "local_compute") == computed


def test_the_router_sees_overlap_on_a_repeated_prompt(up):
    prompt = fresh_prompt(500)
    assert ask(up.telling_url, prompt).nvext["timing"]["kv_hit_rate"] < 0.1
    up.wait_for(lambda: ask(up.telling_url, prompt).nvext["timing"]["kv_hit_rate"] > 0.9, 20)


def test_ram_holds_a_prompt_that_vllm_has_evicted_and_the_router_knows(up):
    prompt = fresh_prompt(500)
    first = ask(up.telling_url, prompt, 8)
    for _ in range(3):  # more than vLLM's 2,112 tokens
        ask(up.url, fresh_prompt(800))
    from_ram, loaded = hit_tokens(up, "l1"), prompt_tokens(up, "prefill-0", "external_kv_transfer")
    again = ask(up.telling_url, prompt, 8)
    assert again.text == first.text and again.nvext["timing"]["kv_hit_rate"] > 0.5
    up.wait_for(lambda: hit_tokens(up, "l1") - from_ram >= 480, 20)
    up.wait_for(lambda: prompt_tokens(up, "prefill-0", "external_kv_transfer") - loaded >= 480, 20)


def test_a_disk_without_room_fails_no_request_and_is_used_again_once_it_has_some(up, folder):
    server, unlimited = up.cache_server("prefill-0"), resource.RLIM_INFINITY
    server.rlimit(resource.RLIMIT_FSIZE, (31 * KV_BYTES_PER_TOKEN, unlimited))  # each write fails near its end
    try:
        with load(up.url, 0.25, 40, 4) as outcomes:
            verdicts = up.verify()
    finally:
        server.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert not errors(outcomes) and [name for name in verdicts if verdicts[name] == "fail"] == ["disk tier"]
    assert up.verify()["disk tier"] == "pass"
    assert {file.suffix for file in folder.glob("kv/*/*/kv/*")} == {".data"}


def kill_the_cache_server_under_load(up):
    old = up.processes()["prefill-0"]["pid"]
    with load(up.url, 0.25, 40, 4, silence_s=60) as outcomes:
        up.wait_for(lambda: outcomes)
        up.cache_server("prefill-0").kill()
        up.wait_for(lambda: up.processes()["prefill-0"]["pid"] not in (old, None), 120)
    # The pool has one worker, so until its successor is ready there is nowhere to go.
    assert {error for _, error in errors(outcomes)} <= {"HTTP 503"} and "LMCache's server ended" in up.output()
    up.wait_for(lambda: up.workers("prefill"), 400)


def test_a_worker_whose_cache_server_dies_is_replaced_with_its_disk_tier_whole_and_within_its_cap(up, folder):
    def write_more_than_the_cap():
        for _ in range(DISK_CAP // KV_BYTES_PER_TOKEN // 300 + 1):
            ask(up.url, fresh_prompt(300))
            assert disk_bytes(folder) <= DISK_CAP
        assert disk_bytes(folder) > DISK_CAP / 2

    write_more_than_the_cap()
    prompt = fresh_prompt(500)
    first = ask(up.url, prompt, 8)
    cache = up.port_url("prefill-0", "cache_stats")
    stored = [f"lmcache_mp_l2_store_{stage}_requests_total" for stage in ("submitted", "completed")]
    up.wait_for(lambda: metric(cache, stored[0]) == metric(cache, stored[1]))

    kill_the_cache_server_under_load(up)

    again = up.wait_until_answered(prompt, 8)
    assert again.text == first.text and again.usage["prompt_tokens_details"]["cached_tokens"] >= 480
    up.wait_for(lambda: hit_tokens(up, "l2") >= 480, 20)
    write_more_than_the_cap()


@pytest.mark.cpu_only
def test_a_missed_target_adds_a_worker_and_a_long_stream_survives_its_leaving(up):
    enough = threading.Event()
    ControlClient(up.controller).call("Unpin")

    def keep_asking():
        while not enough.is_set():
            ask(up.url, fresh_prompt(10), 150)

    with ThreadPoolExecutor(8) as threads:  # twice what a worker runs at once, so half of them wait
        clients = [threads.submit(keep_asking) for _ in range(8)]
        try:
            up.wait_for(lambda: "decode 1 → 2" in up.output(), 180)
            up.pin(decode=2)
        finally:
            enough.set()
        for thread in clients:
            thread.result()
        up.wait_for(lambda: len(up.workers("decode")) == 2, 400)

        streams = {}
        while len(streams) < 2:  # one on each worker, so that whichever leaves has one
            answer = Answer()
            stream = threads.submit(ask, up.telling_url, fresh_prompt(10), 600, into=answer)
            up.wait_for(lambda answer=answer: answer.text)
            streams.setdefault(answer.nvext["worker_id"]["decode_worker_id"], stream)
        up.pin(decode=1)
        (leaving,) = up.workers("decode", "draining")
        worker_id = up.worker_id(leaving)
        assert not streams[worker_id].done()
        up.wait_for(lambda: leaving not in up.processes(), 400)
        answer = streams[worker_id].result()

    assert answer.usage["completion_tokens"] == 600 and "did not drain" not in up.output()


def test_a_worker_whose_engine_hangs_ends_its_requests_and_is_started_again(up):
    (name,) = up.workers("decode")
    hung = up.processes()[name]["pid"]
    (engine,) = [child for child in psutil.Process(hung).children() if "EngineCore" in child.name()]
    engine.suspend()
    with pytest.raises(AssertionError):  # a refusal or a cut stream; the client's own timeout is another error
        ask(up.url, "Hello")
    up.wait_for(lambda: up.processes()[name]["pid"] not in (hung, None))
    assert "finished no step within engine.stepTimeout" in up.output()
    with suppress(psutil.NoSuchProcess):
        assert engine.status() == psutil.STATUS_ZOMBIE
