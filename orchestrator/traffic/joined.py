"""A streamed chat answer, put together again, with the times that only a stream shows."""

import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from orchestrator.traffic.events import event_payloads

_TEXTS = ("content", "reasoning_content", "reasoning")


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
