"""The questions that `verify` asks, and their answers token by token."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import msgspec

from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.traffic.joined import join_stream
from orchestrator.traffic.prompts import one_message
from orchestrator.traffic.request import Request

TIMEOUT = aiohttp.ClientTimeout(total=120)
_ANSWER_TOKENS = 8
_FAILURES = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


class Token(NamedTuple):
    text: str
    logprobs: Mapping[str, float]  # of the likeliest tokens in its place, itself included


@dataclass(frozen=True)
class Answer:
    tokens: Sequence[Token] = ()
    prompt_tokens: int = 0
    ttft_s: float = 0
    itl_s: float = 0
    error: str | None = None


def question(model: Model, name: str, prompt_tokens: int) -> dict[str, Any]:
    """With a prompt that no cache has seen."""
    tokens = min(prompt_tokens, 0.75 * (model.engine.max_model_len or math.inf))
    return {
        "model": name,
        "messages": one_message(Request(0, int(tokens), _ANSWER_TOKENS)),
        "max_tokens": _ANSWER_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        **({} if model.engine.kind is EngineKind.MOCK else {"logprobs": True, "top_logprobs": 5}),
    }


async def ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any], headers: Mapping[str, str]) -> Answer:
    """As a stream, to time it."""
    began_s, streamed = time.monotonic(), body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        async with await _post(session, url, streamed, headers) as response:
            joined = await join_stream(response, began_s)
    except _FAILURES as error:
        return _failed(error)
    (choice,) = joined.completion["choices"]
    prompt_tokens = joined.completion.get("usage", {}).get("prompt_tokens", 0)
    return Answer(_tokens(choice), prompt_tokens, joined.ttft_s, joined.itl_s or 0)


async def ask_for_choices(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], headers: Mapping[str, str]
) -> list[Answer]:
    try:
        async with await _post(session, url, body, headers) as response:
            choices = msgspec.json.decode(await response.read())["choices"]
    except _FAILURES as error:
        return [_failed(error)]
    if len(choices) != body["n"]:
        return [Answer(error=f"{len(choices)} of {body['n']} choices came")]
    return [Answer(_tokens(choice)) for choice in choices]


async def _post(
    session: aiohttp.ClientSession, url: str, body: object, headers: Mapping[str, str]
) -> aiohttp.ClientResponse:
    response = await session.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=TIMEOUT)
    if not response.ok:
        raise aiohttp.ClientError(f"HTTP {response.status}: {await response.text()}")
    return response


def _failed(error: Exception) -> Answer:
    return Answer(error=str(error)[:200] or "no answer came")


def _tokens(choice: Mapping[str, Any]) -> list[Token]:
    text, places = choice["message"]["content"], (choice.get("logprobs") or {}).get("content") or ()
    return [_token(place) for place in places] or [Token(text, {text: 0})]


def _token(place: Mapping[str, Any]) -> Token:
    rivals = [*(place.get("top_logprobs") or ()), place]
    return Token(place["token"], {rival["token"]: rival["logprob"] for rival in rivals})
