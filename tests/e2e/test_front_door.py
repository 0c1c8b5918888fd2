"""What a stranger gets from `up` with a spec that names only its keys."""

import signal
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml

from orchestrator.control.api.client import ControlClient
from tests.support.client import ask, fresh_prompt
from tests.support.deployment import running, trimtab
from tests.support.load import errors, load
from tests.support.sockets import listeners, obeyed_admin_requests, on_the_network
from tests.support.specs import model_section, write_spec

pytestmark = pytest.mark.slow

KEYS = {name: f"sk-{name}-0123456789abcdef" for name in ("web", "app", "intern")}
MOCK = {"engine": {"kind": "mock", "blockSize": 32}, "pools": {"aggregated": {"max": 1}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("door")


@pytest.fixture(scope="module")
def deployment(folder):
    (folder / "keys").write_text(yaml.safe_dump(KEYS))
    gateway = {
        "keysFile": "keys",
        "clients": {"intern": {"models": ["small"]}},
        "clientRequestsPerMinute": {"app": 600},
    }
    spec = {"gateway": gateway, "models": {"m": model_section(**MOCK), "small": model_section(**MOCK)}}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    with running(folder / "spec.yaml") as deployment:
        yield deployment


@pytest.fixture
def up(deployment, folder):
    (folder / "keys").write_text(yaml.safe_dump(KEYS))
    deployment.wait_for(lambda: all(status(deployment, key, "small") == 200 for key in KEYS.values()))
    return deployment


def status(up, key, model="m", **headers):
    body = {"model": model, "prompt": "hi", "max_tokens": 1}
    with suppress(httpx.TransportError):
        return httpx.post(f"{up.url}/v1/completions", json=body, headers={"x-api-key": key, **headers}).status_code


def problems(up):
    return " ".join(ControlClient(up.controller).call("GetStatus")["problems"])


def test_nothing_faces_the_network_and_no_port_obeys_a_stranger(up):
    assert len(listeners(up)) > 8 and not on_the_network(up)
    assert not obeyed_admin_requests(up)
    headers = {"x-api-key": KEYS["web"]}
    assert httpx.post(f"{up.url}/busy_threshold", json={"model": "m"}, headers=headers).status_code == 404


def test_facing_a_network_without_keys_must_be_asked_for(tmp_path):
    run = trimtab("up", write_spec(tmp_path, **MOCK), "--host=0.0.0.0")
    assert run.returncode == 2 and "anonymous: true" in run.stderr


def test_one_client_cannot_tell_what_another_has_asked(up):
    def cached_tokens(client):
        answer = ask(up.url, prompt, headers={"x-api-key": KEYS[client], "x-tenant-id": "web"})
        return answer.usage["prompt_tokens_details"]["cached_tokens"]

    prompt = fresh_prompt(200)
    up.wait_for(lambda: cached_tokens("web") >= 192)
    assert cached_tokens("app") == 0


def test_a_client_uses_and_sees_only_its_models(up):
    def get(path):
        return httpx.get(f"{up.url}/v1/{path}", headers={"x-api-key": KEYS["intern"]})

    assert [model["id"] for model in get("models").json()["data"]] == ["small"]
    assert (get("models/small").status_code, get("models/m").status_code) == (200, 403)
    asked = [("m", {}), ("small", {"x-model": "m"}), ("m", {"x-model": "small"}), ("small", {"x-model": "small"})]
    assert [status(up, KEYS["intern"], model, **headers) for model, headers in asked] == [403, 403, 403, 200]


def test_a_key_is_rotated_under_load(up, folder, monkeypatch):
    new = "sk-web-new-0123456789abcdef"
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["web"])
    with load(up.url, 10) as before:
        (folder / "keys").write_text(yaml.safe_dump(KEYS | {"web": {"keys": [KEYS["web"], new]}}))
        up.wait_for(lambda: status(up, new) == 200)
    monkeypatch.setenv("OPENAI_API_KEY", new)
    with load(up.url, 10) as after:
        (folder / "keys").write_text(yaml.safe_dump(KEYS | {"web": new}))
        up.wait_for(lambda: status(up, KEYS["web"]) == 401)
    assert not errors(before) and not errors(after)


def test_a_bad_entry_stops_no_revocation_and_the_keys_outlive_their_file_and_every_restart(up, folder):
    (folder / "keys").write_text(f"web: {KEYS['web']}\nintern: suspended\n{KEYS['app']}: app\n")
    up.wait_for(lambda: status(up, KEYS["app"]) == 401 and "keys:2 (intern)" in problems(up))
    assert status(up, "suspended", "small") == status(up, KEYS["intern"], "small") == 401
    (folder / "keys").unlink()
    up.wait_for(lambda: "stay as they were" in problems(up))
    for name in ("controller", "m-0-frontend", "gateway"):
        up.kill_and_await_restart(name)
    up.wait_for(lambda: status(up, KEYS["web"]) == 200)
    assert status(up, KEYS["app"]) == 401
    shown = [up.output(), problems(up), httpx.get(f"{up.metrics}/metrics").text]
    shown += [log.read_text(errors="replace") for log in up.logs.rglob("*") if log.is_file()]
    assert not any(key in text for key in KEYS.values() for text in shown)


def test_new_timeouts_restart_nothing(up, folder):
    spec, before = yaml.safe_load((folder / "spec.yaml").read_text()), up.processes()
    spec["models"]["m"]["engine"] = MOCK["engine"] | {"drainTimeout": "7s", "stepTimeout": "1m"}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    up.wait_for(lambda: "engine.drainTimeout" in up.output())
    assert "gets" not in up.output().partition("engine.drainTimeout")[2] and up.processes() == before
    words = psutil.Process(before["m-0-aggregated-0"]["pid"]).cmdline()
    (file,) = (word.partition("=")[2] for word in words if word.startswith("--settings="))
    up.wait_for(lambda: '"drain_s": 7' in (folder / file).read_text())


def test_health_status_and_verify_go_by_what_a_client_gets(up, folder):
    def health():
        return httpx.get(f"{up.url}/health").status_code

    assert health() == 200 and up.verify()["gateway"] == "pass"
    (folder / "keys").write_text("")
    up.wait_for(lambda: "every request is refused" in problems(up))
    assert up.verify()["gateway"] == "fail"
    for name in ("m-0-frontend", "small-1-frontend"):
        up.signal(name, signal.SIGKILL)
    up.wait_for(lambda: health() == 503)
    assert httpx.get(f"{up.url}/live").is_success
    up.wait_for(lambda: health() == 200)
