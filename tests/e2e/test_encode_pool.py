"""A tiny random Qwen2-VL on the real CPU engine, through encode, prefill and decode pools."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import numpy as np
import pytest

from orchestrator.client import embedding_part
from orchestrator.shared.prometheus import PROMPT_TOKENS
from orchestrator.traffic.pictures import QUESTION, image_part, picture
from tests.support.client import metric
from tests.support.deployment import running
from tests.support.specs import QUICK_CPU, write_spec
from tests.support.vision import ask_about, image_host, make_assets, unseen_picture

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cpu_python):
    folder = tmp_path_factory.mktemp("qwen")
    make_assets(cpu_python, "qwen", folder)
    return folder


@pytest.fixture(scope="module")
def up(folder):
    pools = {"encode": {}, "prefill": {"max": 1}, "decode": {"max": 1}}
    with running(
        write_spec(folder, source="./model", engine=QUICK_CPU, pools=pools, vision={"projectors": {"same": "./same"}}),
        env={"DYN_MM_ALLOW_INTERNAL": "1"},
    ) as up:
        yield up


def logprobs(up, part, **more):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]
    body = {"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 1}
    answer = httpx.post(f"{up.url}/v1/chat/completions", json=body | more, timeout=120)
    assert answer.is_success, answer.text
    return [token["logprob"] for token in answer.json()["choices"][0]["logprobs"]["content"]]


def test_three_pools_match_transformers(up, folder):
    exact = json.loads((folder / "logprobs.json").read_text())
    expected = pytest.approx(exact, abs=0.03)  # the encode worker rounds to 16 bits
    assert logprobs(up, unseen_picture(0)) == expected
    assert metric(up.port_url("encode-0"), "dynamo_component_requests_total", dynamo_endpoint="generate") >= 1
    assert logprobs(up, embedding_part(np.load(folder / "tokens.npy"))) == pytest.approx(exact, abs=0.002)
    assert logprobs(up, unseen_picture(1)) != expected


def test_an_image_that_changes_at_its_url_is_encoded_anew(up):
    with image_host() as host:
        for part in map(unseen_picture, (5, 6)):
            host.show(part)
            assert (logprobs(up, host.part()), host.fetches) == (pytest.approx(logprobs(up, part), abs=0.002), 1)


@pytest.mark.cpu_only
def test_a_requests_own_processor_settings_hold_in_both_pools(up):
    def computed_on_decode():
        return metric(up.port_url("decode-0"), PROMPT_TOKENS, source="local_compute")

    settings = {"mm_processor_kwargs": {"max_pixels": 112 * 112}}
    logprobs(up, unseen_picture(3), **settings)  # vLLM loads a processor for them, which can outlast a lease
    before, usual = computed_on_decode(), logprobs(up, unseen_picture(2))
    small = logprobs(up, unseen_picture(2), **settings)
    assert small != pytest.approx(usual, abs=0.03) and computed_on_decode() == before


def test_the_encode_pool_grows_under_a_burst_of_images(up):
    enough, seeds = threading.Event(), count()

    def keep_asking():
        while not enough.is_set():
            ask_about(up.url, [image_part(picture(next(seeds), side=896))], 1)

    with ThreadPoolExecutor(4) as threads:
        load = [threads.submit(keep_asking) for _ in range(4)]
        try:
            up.wait_for(lambda: "encode 1 → 2" in up.output() or any(thread.done() for thread in load), 180)
        finally:
            enough.set()
    assert [thread.result() for thread in load] and len(up.workers("encode", None)) == 2
