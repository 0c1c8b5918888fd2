"""Requests to a deployment. Only a frontend that allows `nvext` tells of their way."""

import json
import random
import time
from dataclasses import dataclass, field

import httpx

from orchestrator.shared.prometheus import total
from orchestrator.traffic.prompts import one_message
from orchestrator.traffic.request import Request

CLIENT_CERTIFICATES = {}  # TLS contexts, by the URL of the frontend that asks for one


def fresh_prompt(tokens):
    return f"{random.getrandbits(40)} {one_message(Request(0, tokens, 1))[0]['content']}"


@dataclass
class Answer:
    text: str = ""
    ttft_s: float | None = None
    finish_reason: str | None = None
    usage: dict = field(default_factory=dict)
    nvext: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    ended_s: float | None = None


def ask(url, prompt, max_tokens=2, *, model="m", into=None, headers=None, **extra):
    """Stream one answer. Another thread can watch it grow in `into`."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "nvext": {"extra_fields": ["worker_id", "timing"]},
    } | extra
    answer = into or Answer()
    with httpx.Client(timeout=300, headers=headers, verify=CLIENT_CERTIFICATES.get(url, False)) as client:
        began_s = time.monotonic()
        with client.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            answer.headers = response.headers
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    _take(json.loads(line[5:]), answer, began_s)
    assert answer.finish_reason, "the stream was cut"
    answer.ended_s = time.monotonic()
    return answer


def _take(event, answer, began_s):
    assert "error" not in event, event
    answer.usage = event.get("usage") or answer.usage
    answer.nvext |= event.get("nvext") or {}
    for choice in event["choices"]:
        answer.ttft_s = answer.ttft_s or time.monotonic() - began_s
        answer.text += choice["delta"].get("content") or ""
        answer.finish_reason = choice.get("finish_reason") or answer.finish_reason


def page(url, path="/metrics"):
    return httpx.get(url + path, timeout=30, verify=CLIENT_CERTIFICATES.get(url, False)).raise_for_status().text


def metric(url, name, **labels):
    return total(page(url), name, **labels)
