"""Talks to an OpenAI-compatible endpoint: its address and key, and its streamed answers with their timings."""

import os
import resource
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from orchestrator.errors import InputError

_MAX_EVENT = 10_000_000
_TEXTS = ("content", "reasoning_content", "reasoning")


def api_root(url: str) -> str:
    """Takes the address with or without its scheme, `/v1` and `/chat/completions`."""
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise InputError(f"{url!r:.80} is not an address; write it like http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"


def api_headers() -> dict[str, str]:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}


def allow_many_connections() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


async def event_payloads(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Each event's JSON. aiohttp's own line reader is slower, and refuses lines of a few hundred kilobytes."""
    unfinished_line = b""
    async for data in response.content.iter_any():
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        if len(unfinished_line) > _MAX_EVENT:
            raise msgspec.DecodeError(f"an event has more than {_MAX_EVENT:,} bytes")
        for line in lines:
            if line.startswith(b"data:") and b"[DONE]" not in line[:14]:
                yield line[5:]


@dataclass(frozen=True)
class Joined:
    completion: dict[str, Any]  # as if it had not been streamed
    ttft_s: float
    itl_s: float | None


async def join_stream(response: aiohttp.ClientResponse, began_s: float) -> Joined:
    """For one choice without tool calls. A stream that is cut or ends in an error raises aiohttp's payload error."""
    whole: dict[str, Any] = {}
    pieces: dict[str, list[str]] = {field: [] for field in _TEXTS}
    logprobs: list[Any] = []
    finish_reason, first_s, events = None, 0.0, 0
    async for payload in event_payloads(response):
        event, first_s = msgspec.json.decode(payload, type=dict[str, Any]), first_s or time.monotonic()
        events += 1
        whole |= {key: value for key, value in event.items() if value is not None}
        for choice in event.get("choices") or ():
            finish_reason = choice.get("finish_reason") or finish_reason
            logprobs += (choice.get("logprobs") or {}).get("content") or ()
            for field in _TEXTS:
                pieces[field].append((choice.get("delta") or {}).get(field) or "")
    if "error" in whole or not finish_reason:
        raise aiohttp.ClientPayloadError(str(whole.get("error", "the stream was cut")))
    tokens = whole.get("usage", {}).get("completion_tokens", events)
    itl_s = (time.monotonic() - first_s) / (tokens - 1) if tokens > 1 else None
    texts = {field: text for field in _TEXTS if (text := "".join(pieces[field]))}
    choice = {"index": 0, "message": {"role": "assistant", "content": "", **texts}, "finish_reason": finish_reason}
    choice |= {"logprobs": {"content": logprobs}} if logprobs else {}
    return Joined(whole | {"object": "chat.completion", "choices": [choice]}, first_s - began_s, itl_s)
