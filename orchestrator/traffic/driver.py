"""Open-loop load: each request goes out when it is due, whether or not earlier ones have been answered."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec

from orchestrator.traffic.prompts import prompt_text
from orchestrator.traffic.request import Outcome, Request

_SILENCE_TIMEOUT_S = 300


async def drive(url: str, model: str, requests: Iterable[Request], record: Callable[[Outcome], None]) -> None:
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_TIMEOUT_S)
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session,
        asyncio.TaskGroup() as tasks,
    ):
        start_s = time.monotonic()

        async def send(request: Request) -> None:
            record(await _stream(session, f"{url}/v1/chat/completions", model, request, start_s + request.due_s))

        for request in requests:
            await asyncio.sleep(start_s + request.due_s - time.monotonic())
            tasks.create_task(send(request))


async def _stream(session: aiohttp.ClientSession, url: str, model: str, request: Request, due_at_s: float) -> Outcome:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt_text(request)}],
        "max_tokens": request.output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    outcome = Outcome(request.due_s, request.input_tokens)
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                return replace(outcome, error=f"HTTP {response.status}")
            return await _read_answer(response, outcome, due_at_s)
    except TimeoutError:
        return replace(outcome, error="timeout")
    except aiohttp.ClientConnectorError:
        return replace(outcome, error="cannot connect")
    except aiohttp.ClientError:
        return replace(outcome, error="cut stream")
    except msgspec.DecodeError:
        return replace(outcome, error="bad stream")


async def _read_answer(response: aiohttp.ClientResponse, outcome: Outcome, due_at_s: float) -> Outcome:
    first_s = last_s = None
    chunks, finished = 0, False
    usage: dict[str, Any] = {}
    async for line in response.content:
        if not line.startswith(b"data:") or b"[DONE]" in line[:14]:
            continue
        event = msgspec.json.decode(line[5:], type=dict[str, Any])
        if "error" in event:
            return replace(outcome, error="error in stream")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            if (choice.get("delta") or {}).get("content") or (finished and first_s is None):
                last_s, chunks = time.monotonic(), chunks + 1
                first_s = first_s or last_s
    if not finished or first_s is None or last_s is None:
        return replace(outcome, error="cut stream")
    tokens = usage.get("completion_tokens", chunks)
    return replace(
        outcome,
        input_tokens=usage.get("prompt_tokens", outcome.input_tokens),
        output_tokens=tokens,
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        ttft_s=first_s - due_at_s,
        itl_s=(last_s - first_s) / (tokens - 1) if tokens > 1 else None,
    )
