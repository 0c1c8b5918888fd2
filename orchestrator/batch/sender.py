"""One row's request, with its retries."""

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import msgspec

from orchestrator.batch.pacing import LiveTargets, Pacer
from orchestrator.batch.rows import CHAT, Row, Target, fingerprint
from orchestrator.batch.schema import AnswerSchema, BadAnswer
from orchestrator.traffic.endpoint import join_stream

_ANSWER_ATTEMPTS = 3
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.25, 30
_STREAMED_OF_LIMIT = 12  # about this many of the requests under way are streamed, to see TTFT and ITL
_HARD_TO_JOIN = ("tools", "functions", "n", "audio")
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_PROBE = {"prompt": "1, 2, 3,", "max_tokens": 8, **_STREAMED}
_CONTENTS = {"/v1/embeddings": "data", "/v1/responses": "output"}  # and elsewhere `choices`
_NOT_THERE = (404, 405, 501)
_NO_SUCH_MODEL = re.compile(r"model.not.found|(invalid|unknown) model|model.{0,200}does not exist", re.IGNORECASE)
_FAILED = ("error", "abort", "failed", "cancelled")
_PATIENCE_S, _REMIND_S = 1, 30
_STRIKES = 2  # one row alone may be refused for what it names, such as an image


@dataclass
class _Failure(Exception):
    code: str
    message: str
    may_pass: bool
    response: dict[str, Any] | None = None
    wait_s: float = 0
    is_unserved: bool = False


class Sender:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        root: str,
        pacer: Pacer,
        schema: AnswerSchema | None,
        attempts: int,
        say: Callable[[str], None],
    ) -> None:
        self.unserved: dict[Target, _Failure] = {}  # their further rows fail unsent
        self._session, self._root, self._pacer, self._schema, self._attempts = session, root, pacer, schema, attempts
        self._served, self._strikes = set[Target](), Counter[Target]()
        self._outage = _Outage(root, say)

    async def result_of(self, row: Row) -> dict[str, Any]:
        """A line of OpenAI's batch output."""
        result = {"id": f"batch_req_{fingerprint(row.custom_id):022x}", "custom_id": row.custom_id}
        body = {key: value for key, value in row.body.items() if key not in _STREAMED}
        body |= {"response_format": self._schema.response_format} if self._schema else {}
        attempt = bad_answers = 0
        while True:
            attempt, began_s = attempt + 1, time.monotonic()
            try:
                if known := self.unserved.get(row.target):
                    raise replace(known)
                answer = _checked(await self._ask(row.url, body, began_s), row.url)
                self._outage.ended()
                self._pacer.answered(began_s, time.monotonic())
                self._served.add(row.target)
                self.unserved.pop(row.target, None)
                if self._schema:
                    self._schema.clean(answer)
                return result | {
                    "response": {"status_code": 200, "request_id": answer.get("id"), "body": answer},
                    "error": None,
                }
            except BadAnswer as bad:
                if (bad_answers := bad_answers + 1) == _ANSWER_ATTEMPTS:
                    response = {"status_code": 200, "request_id": answer.get("id"), "body": answer}
                    return result | {"response": response, "error": {"code": "invalid_answer", "message": str(bad)}}
                body["seed"] = random.getrandbits(31)
            except _Failure as failure:
                # Dynamo forgets a model while it has no decode worker.
                may_pass = row.target in self._served if failure.is_unserved else failure.may_pass
                if not may_pass or attempt - bad_answers >= self._attempts:
                    self._strikes[row.target] += failure.is_unserved and not may_pass
                    if failure.is_unserved and self._strikes[row.target] >= _STRIKES:
                        self.unserved[row.target] = failure
                    error = {"code": failure.code, "message": failure.message}
                    return result | {"response": failure.response, "error": error}
                self._outage.lasts(failure.message)
                self._pacer.refused(began_s, time.monotonic())
                pause_s = min(_FIRST_PAUSE_S * 2 ** min(attempt, 16), _MAX_PAUSE_S) * random.uniform(0.5, 1)
                await asyncio.sleep(max(pause_s, min(failure.wait_s, 10 * _MAX_PAUSE_S)))

    async def _ask(self, path: str, body: dict[str, Any], began_s: float) -> dict[str, Any]:
        if not self._pacer.targets or random.random() * self._pacer.limit >= _STREAMED_OF_LIMIT:
            return await self._post(path, body, began_s)
        if path == CHAT and not any(key in body for key in _HARD_TO_JOIN):
            return await self._post(path, body | _STREAMED, began_s)
        with suppress(_Failure):  # this row cannot be streamed, so a tiny request shows the latency in its place
            await self._post("/v1/completions", _PROBE | {"model": body.get("model")}, began_s)
        return await self._post(path, body, began_s)

    async def _post(self, path: str, body: dict[str, Any], began_s: float) -> dict[str, Any]:
        try:
            async with self._session.post(
                self._root + path.removeprefix("/v1"), data=msgspec.json.encode(body)
            ) as response:
                if response.status != 200:
                    raise _refusal(response, await response.text(errors="replace"), path, body.get("model"))
                if not self._pacer.targets and (stated := response.headers.get("x-live-targets")):
                    self._pacer.targets = LiveTargets(*msgspec.json.decode(stated, type=tuple[float, float]))
                if body.get("stream"):
                    joined = await join_stream(response, began_s)
                    self._pacer.timed(began_s, time.monotonic(), joined.ttft_s, joined.itl_s)
                    return joined.completion
                return msgspec.json.decode(await response.read(), type=dict[str, Any])
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise _Failure("no_answer", str(error) or type(error).__name__, may_pass=True) from None


class _Outage:
    """Says when only failures have come for a while, and when that is over."""

    def __init__(self, root: str, say: Callable[[str], None]) -> None:
        self._root, self._say = root, say
        self._since_s: float | None = None
        self._told_s: float | None = None

    def lasts(self, cause: str) -> None:
        now_s = time.monotonic()
        self._since_s = self._since_s or now_s
        if now_s >= (self._told_s + _REMIND_S if self._told_s else self._since_s + _PATIENCE_S):
            self._say(f"{self._root} does not answer, and is tried again: {' '.join(cause.split())[:200]}")
            self._told_s = now_s

    def ended(self) -> None:
        if self._told_s:
            self._say(f"{self._root} answers again")
        self._since_s = self._told_s = None


def _refusal(response: aiohttp.ClientResponse, text: str, path: str, model: object) -> _Failure:
    status, wait = response.status, response.headers.get("Retry-After", "")
    is_unserved = status in _NOT_THERE or (status == 400 and bool(_NO_SUCH_MODEL.search(text[:1000])))
    message = f"the model {model!r:.200} is not served at {path}: {text[:1000]}" if is_unserved else text[:1000]
    wait_s, may_pass = int(wait) if wait.isdecimal() else 0, status in (408, 429) or status >= 500
    return _Failure(
        f"http_{status}", message or f"HTTP {status}", may_pass, {"status_code": status}, wait_s, is_unserved
    )


def _checked(answer: dict[str, Any], path: str) -> dict[str, Any]:
    """Some servers and proxies report a failure with the status 200."""
    key = _CONTENTS.get(path, "choices")
    items = answer.get(key)
    is_whole = items and isinstance(items, list) and all(isinstance(item, dict) for item in items)
    if is_whole and not any(map(_has_failed, [answer, *(items or ())])):
        return answer
    cause = msgspec.json.encode(answer.get("error") or answer).decode()[:1000]
    message = f"the status is 200, but there is an error or no `{key}`: {cause}"
    raise _Failure("error_in_answer", message, may_pass=False, response={"status_code": 200, "body": answer})


def _has_failed(part: dict[str, Any]) -> bool:
    return bool(part.get("error")) or (part.get("finish_reason") or part.get("status")) in _FAILED
