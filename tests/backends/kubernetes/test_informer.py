"""The informer against a server on loopback that answers as each test scripts it."""

import json
import queue
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kubernetes import client

from orchestrator.backends.kubernetes import api as api_module
from orchestrator.backends.kubernetes.api import Api, ApiError, Informer
from tests.support.waiting import wait_for


def pod(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


def slim(full):
    return {"name": full["metadata"]["name"], "version": int(full["metadata"]["resourceVersion"])}


def listing(version, *items):
    return 200, {"metadata": {"resourceVersion": str(version)}, "items": items}, {}


def event(kind, body):
    return 200, {"type": kind, "object": body}, {}


class Server:
    def __init__(self):
        self.answers, self.requests = queue.Queue(), []

    def answer(self, *answers):
        """Returns when the next request after them has come."""
        count = len(self.requests) or 1
        for answer in answers:
            self.answers.put(answer)
        wait_for(lambda: len(self.requests) >= count + len(answers), pause_s=0.005)


@pytest.fixture
def server():
    server = Server()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            status, body, headers = server.answers.get(timeout=30)
            self.send_response_only(status)
            for header in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() + b"\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        settings = client.Configuration(host=f"http://127.0.0.1:{http.server_port}", retries=0)
        server.api = Api(client.ApiClient(settings), "n")
        yield server
        server.answers.put(listing(0))
        http.shutdown()


@pytest.fixture
def informer(server, monkeypatch):
    """Its pauses are noted, and take no time."""
    pauses = []

    class Instant(threading.Event):
        def wait(self, timeout):
            pauses.append(timeout)

    monkeypatch.setattr(api_module, "threading", type("Threads", (), vars(threading) | {"Event": Instant}))
    with closing(Informer(server.api, "Pod", {}, slim)) as informer:
        informer.pauses = pauses
        server.answer(listing(5, pod("a", 5)))
        yield informer


@pytest.mark.parametrize(
    "fault",
    [
        event("ADDED", {"metadata": None}),
        event("ERROR", {"code": 410, "message": "too old"}),
        (500, {}, {}),
        (200, 1, {}),
    ],
)
def test_after_any_error_it_serves_nothing_until_it_has_listed_again(server, informer, fault):
    server.answer(fault)
    with pytest.raises(ApiError, match="cannot follow Pod"):
        informer.snapshot()
    server.answer(listing(9, pod("b", 8)))
    assert list(informer.snapshot()) == ["b"] and "resourceVersion=9" in server.requests[-1]


def test_a_writes_answer_that_comes_after_the_deletion_brings_nothing_back(server, informer):
    server.answer(event("DELETED", pod("a", 7)))
    informer.remember(pod("a", 6))
    assert informer.snapshot() == {}


def test_an_event_from_before_our_own_write_does_not_undo_it(server, informer):
    informer.remember(pod("a", 9))
    server.answer(event("MODIFIED", pod("a", 6)), event("DELETED", pod("a", 7)))
    assert informer.snapshot()["a"]["version"] == 9


def test_it_backs_off_even_if_every_list_succeeds(server, informer):
    server.answer(*[event("ERROR", {"code": 500, "message": "no"}), listing(5)] * 5)
    assert informer.pauses == [1, 2, 4, 8, 8]


@pytest.mark.parametrize(
    "refusal",
    [
        (429, {"message": "slow down"}, {"Retry-After": "7"}),
        event("ERROR", {"code": 429, "message": "slow down", "details": {"retryAfterSeconds": 7}}),
    ],
)
def test_nothing_is_asked_until_retry_after_has_passed(server, monkeypatch, refusal):
    now_s = 0
    monkeypatch.setattr(api_module, "time", type("Clock", (), {"monotonic": lambda: now_s}))
    server.answers.put(refusal)
    with pytest.raises(ApiError, match="slow down"):
        list(server.api.watch("Pod", {}, "1"))
    server.answers.put(listing(5))
    now_s = 6
    with pytest.raises(ApiError, match="pause"):
        list(server.api.pages("Pod", {}))
    now_s = 7
    assert list(server.api.pages("Pod", {})) and len(server.requests) == 2
