"""Scale to zero under `up`, behind real Envoy."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.support.client import ask
from tests.support.deployment import running, trimtab
from tests.support.specs import model_section

pytestmark = pytest.mark.slow


def sleeper(roles, initial, **keys):
    pools = {role: {"min": 0, "initial": initial, "max": 1} for role in roles}
    return model_section(engine={"kind": "mock"}, pools=pools, idleAfter="5s", **keys)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    spec = tmp_path_factory.mktemp("idle") / "spec.yaml"
    models = {"m": sleeper(["prefill", "decode"], 1), "hasty": sleeper(["aggregated"], 0, wakeTimeout="0.1s")}
    spec.write_text(yaml.safe_dump({"models": models}))
    with running(spec) as deployment:
        yield deployment


def test_an_idle_model_has_no_worker_stays_listed_and_answers_each_request_that_wakes_it(up):
    for _ in range(2):
        up.wait_for(lambda: not up.workers("prefill", None) and not up.workers("decode", None))
        assert {model["id"] for model in httpx.get(f"{up.url}/v1/models").json()["data"]} == {"m", "hasty"}
        status = json.loads(trimtab("status", "--json", "--controller", up.controller).stdout)
        assert "idle" in status["models"]["m"]["pools"]["decode"]["reason"]
        with ThreadPoolExecutor(8) as threads:
            answers = list(threads.map(lambda _: ask(up.url, "hello", 3), range(8)))
        assert all(answer.text for answer in answers)


def test_a_request_that_cannot_wait_is_told_when_to_return_and_still_wakes_the_model(up):
    body = {"model": "hasty", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 1}
    assert not up.workers("aggregated", None)
    refusal = httpx.post(f"{up.url}/v1/chat/completions", json=body)
    assert refusal.status_code == 503 and int(refusal.headers["retry-after"]) > 0
    assert "was idle" in refusal.json()["error"]["message"]
    up.wait_for(lambda: up.workers("aggregated", None))
    up.wait_until_answered("hello", model="hasty")
