"""Open-loop load: each request goes out when it is due, whether or not earlier ones have been answered."""

import asyncio
import io
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial

import aiohttp
import msgspec

from orchestrator.client import session_headers
from orchestrator.traffic.endpoint import api_headers, api_root, event_payloads
from orchestrator.traffic.prompts import Messages, one_message
from orchestrator.traffic.request import Outcome, Request

Post = Callable[[], AbstractAsyncContextManager[aiohttp.ClientResponse]]


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Cached(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_decode_event = msgspec.json.Decoder(_Event).decode


async def drive(
    url: str,
    model: str,
    requests: Iterable[Request],
    record: Callable[[Outcome], None],
    *,
    messages: Messages = one_message,
    silence_s: float = 120,
    forces_length: bool = True,
    keeps_connections: bool = True,
    headers: Mapping[str, str] | None = None,
) -> None:
    timeout = aiohttp.ClientTimeout(sock_connect=min(silence_s, 30), sock_read=silence_s)
    # Idle connections go before a server's own timeout of a few seconds could cut one that is being reused.
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=2 if keeps_connections else None, force_close=not keeps_connections
    )
    address = f"{api_root(url)}/chat/completions"
    options = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    options |= {"ignore_eos": True} if forces_length else {}
    async with (
        aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers or api_headers()) as session,
        asyncio.TaskGroup() as tasks,
    ):
        start_s = time.monotonic()

        async def send(request: Request, post: Post) -> None:
            record(await _stream(post, request, start_s + request.due_s))

        for request in requests:
            content = messages(request)
            body = msgspec.json.encode({**options, "messages": content, "max_tokens": request.output_tokens})
            post = partial(session.post, address, data=io.BytesIO(body), headers=session_headers(content))
            await asyncio.sleep(start_s + request.due_s - time.monotonic())
            tasks.create_task(send(request, post))


async def _stream(post: Post, request: Request, due_at_s: float) -> Outcome:
    outcome = Outcome(request.due_s, request.input_tokens, lateness_s=max(time.monotonic() - due_at_s, 0))
    try:
        async with post() as response:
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
    first_s = last_s = 0.0
    chunks, finished, usage = 0, False, _Usage()
    async for payload in event_payloads(response):
        event = _decode_event(payload)
        if event.error:
            return replace(outcome, error="error in stream")
        usage = event.usage or usage
        for choice in event.choices or ():
            finished, delta = finished or bool(choice.finish_reason), choice.delta
            has_text = delta and (delta.content or delta.reasoning_content or delta.reasoning)
            if has_text or (finished and not chunks):
                last_s, chunks = time.monotonic(), chunks + 1
                first_s = first_s or last_s
    if not finished:
        return replace(outcome, error="cut stream" if response.content_type == "text/event-stream" else "not a stream")
    tokens = usage.completion_tokens or chunks
    return replace(
        outcome,
        input_tokens=usage.prompt_tokens or outcome.input_tokens,
        output_tokens=tokens,
        cached_tokens=(usage.prompt_tokens_details or _Cached()).cached_tokens or 0,
        ttft_s=first_s - due_at_s,
        itl_s=(last_s - first_s) / (tokens - 1) if tokens > 1 else None,
    )
