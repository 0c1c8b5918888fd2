"""One row's request, with its retries."""

import asyncio
import random
import time
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from orchestrator.traffic.batch.pacing import LiveTargets, Pacer
from orchestrator.traffic.batch.rows import CHAT, Row, fingerprint
from orchestrator.traffic.batch.schema import AnswerSchema, BadAnswer
from orchestrator.traffic.joined import join_stream

_ANSWER_ATTEMPTS = 3
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.25, 30
_STREAMED_OF_LIMIT = 12  # about this many of the requests under way are streamed, to see TTFT and ITL
_HARD_TO_JOIN = ("tools", "functions", "n", "audio")
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_PROBE = {"prompt": "1, 2, 3,", "max_tokens": 8, **_STREAMED}


class _Failure(Exception):
    def __init__(
        self, code: str, message: str, *, may_pass: bool, status: int | None = None, wait_s: float = 0
    ) -> None:
        self.code, self.message, self.may_pass, self.status, self.wait_s = code, message, may_pass, status, wait_s


class Sender:
    def __init__(
        self, session: aiohttp.ClientSession, root: str, pacer: Pacer, schema: AnswerSchema | None, attempts: int
    ) -> None:
        self._session, self._root, self._pacer, self._schema, self._attempts = session, root, pacer, schema, attempts
        self._served: set[str] = set()

    async def result_of(self, row: Row) -> dict[str, Any]:
        """A line of OpenAI's batch output."""
        result = {"id": f"batch_req_{fingerprint(row.custom_id):022x}", "custom_id": row.custom_id}
        body = {key: value for key, value in row.body.items() if key not in _STREAMED}
        body |= {"response_format": self._schema.response_format} if self._schema else {}
        attempt = bad_answers = 0
        while True:
            attempt, began_s = attempt + 1, time.monotonic()
            try:
                answer = await self._ask(row.url, body, began_s)
                self._pacer.answered(began_s, time.monotonic())
                self._served.add(str(body.get("model")))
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
                if not failure.may_pass or attempt - bad_answers >= self._attempts:
                    response = {"status_code": failure.status} if failure.status else {}
                    return result | {
                        "response": response or None,
                        "error": {"code": failure.code, "message": failure.message},
                    }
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
                    raise self._refusal(response, await response.text(errors="replace"), str(body.get("model")))
                if not self._pacer.targets and (stated := response.headers.get("x-live-targets")):
                    self._pacer.targets = LiveTargets(*msgspec.json.decode(stated, type=tuple[float, float]))
                if body.get("stream"):
                    joined = await join_stream(response, began_s)
                    self._pacer.timed(began_s, time.monotonic(), joined.ttft_s, joined.itl_s)
                    return joined.completion
                return msgspec.json.decode(await response.read(), type=dict[str, Any])
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise _Failure("no_answer", str(error) or type(error).__name__, may_pass=True) from None

    def _refusal(self, response: aiohttp.ClientResponse, text: str, model: str) -> _Failure:
        status, wait = response.status, response.headers.get("Retry-After", "")
        # Dynamo forgets a model while it has no decode worker.
        may_pass = status in (408, 429) or status >= 500 or (status == 404 and model in self._served)
        return _Failure(
            f"http_{status}", text[:1000], may_pass=may_pass, status=status, wait_s=int(wait) if wait.isdecimal() else 0
        )
