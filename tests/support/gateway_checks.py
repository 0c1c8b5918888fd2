"""What a gateway must do, on one machine and on Kubernetes alike."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from tests.support.client import Answer, ask
from tests.support.specs import linear_profile, model_section
from tests.support.waiting import wait_for

KEYS = {name: f"sk-{name}-0123456789abcdef" for name in ("alice", "bob", "slow")}
LIMITS = {"requestsPerMinute": 100_000, "clientRequestsPerMinute": {"slow": 3}, "maxBody": "8MB"}


def models(folder):
    def model(name, step_ms=10, **keys):
        (folder / name).mkdir()
        simulated = {"profile": linear_profile(folder / name, 0.01, step_ms)}
        return model_section(engine={"kind": "mock"}, pools={"aggregated": {"max": 2}}, simulated=simulated, **keys)

    return {
        "m": model("m"),
        "other": model("other"),
        "good": model("good", variantOf="m", weight="10%"),
        "bad": model("bad", 90, variantOf="other"),
    }


def bearer(client):
    return {"Authorization": f"Bearer {KEYS[client]}"}


def post(url, client="alice", headers=None, **body):
    body = {"model": "m", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 1} | body
    return httpx.post(f"{url}/v1/chat/completions", json=body, headers=bearer(client) | (headers or {}), verify=False)


def check_models(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEYS["alice"], max_retries=0)
    assert {model.id for model in client.models.list()} == {"m", "other"}
    for name in ("m", "other"):
        answer = client.chat.completions.create(model=name, messages=[{"role": "user", "content": "hi"}], max_tokens=3)
        assert answer.model == name and answer.usage.completion_tokens


def check_errors(url):
    chat = f"{url}/v1/chat/completions"
    answers = [
        (400, httpx.post(chat, content=b"{not json", headers=bearer("alice"))),
        (400, post(url, messages="none")),
        (401, httpx.post(chat, json={"model": "m"})),
        (401, post(url, headers={"Authorization": "Bearer wrong", "x-trimtab-client": "alice"})),
        (404, post(url, model="good")),
        (404, post(url, headers={"x-model": "absent"})),
        (404, httpx.get(f"{url}/metrics", headers=bearer("alice"))),
        (413, post(url, user="x" * 9_000_000)),
        (429, [post(url, "slow", {"x-trimtab-client": "alice"}) for _ in range(8)][-1]),
    ]
    for status, answer in answers:
        assert answer.status_code == status and answer.json()["error"]["message"], (status, answer.text)
    assert post(url, user="x" * 5_000_000).is_success and post(url, headers={"x-model": "m"}).is_success


def check_weights(url):
    def variant(user):
        return post(url, headers={"x-user-id": f"user-{user}"} if user else None).headers["x-variant"]

    with ThreadPoolExecutor(8) as threads:
        by_user, again, anonymous = (
            list(threads.map(variant, users)) for users in (range(1, 301), range(1, 61), [0] * 300)
        )
    assert by_user[:60] == again
    assert all(10 <= Counter(variants)["good"] <= 55 for variants in (by_user, anonymous))


def check_a_long_stream_survives_changes(url, command, revoke_bob):
    with ThreadPoolExecutor() as threads:
        answer = Answer()
        stream = threads.submit(ask, url, "hello", 3200, into=answer, headers=bearer("bob"))
        wait_for(lambda: answer.text or stream.done())
        assert command("rollout", "good", "--steps=90", "--no-wait").returncode == 0
        wait_for(lambda: Counter(post(url).headers["x-variant"] for _ in range(10))["good"] > 6)
        assert command("rollout", "good", "--abort").returncode == 0
        revoke_bob()
        wait_for(lambda: post(url, "bob").status_code == 401, 5)
        assert not stream.done()
        assert stream.result().usage["completion_tokens"] == 3200
