"""What a backend asks of its frontends and workers over HTTP."""

import asyncio
import json
from typing import NamedTuple
from urllib.parse import quote

import aiohttp

from orchestrator.shared.prometheus import PROMPT_TOKENS, RUNNING_REQUESTS, total

# An Envoy that is short of memory hangs up after a second, and aiohttp then tries once more.
_ANSWER_S = 5
_UPTIME = "dynamo_component_uptime_seconds"


class Loss(NamedTuple):
    """What removing a worker costs. Its running requests finish first, so its cache weighs more."""

    hit_tokens_per_s: float
    running_requests: float


def loss_of(page: str, *, loses_cache: bool) -> Loss:
    hits = total(page, PROMPT_TOKENS) - total(page, PROMPT_TOKENS, source="local_compute") if loses_cache else 0
    return Loss(hits / max(total(page, _UPTIME), 1), total(page, RUNNING_REQUESTS))


class Probes:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def healthy(self, url: str, path: str = "/health") -> bool:
        return await self._get(f"{url}{path}") is not None

    async def lists_models(self, url: str, names: list[str]) -> bool:
        """A frontend is healthy without any worker."""
        page = await self._get(f"{url}/v1/models")
        return bool(page and {model["id"] for model in json.loads(page)["data"]} >= set(names))

    async def serves(self, url: str, names: list[str]) -> bool:
        """Whether a frontend has found a worker of each role."""
        page = await self._get(f"{url}/v1/models/{quote(names[0])}/ready")
        return bool(page and json.loads(page)["ready"]) and await self.lists_models(url, names)

    async def answers(self, url: str, path: str = "/live") -> bool:
        try:
            async with self._session.get(f"{url}{path}", timeout=aiohttp.ClientTimeout(total=_ANSWER_S)):
                return True
        except TimeoutError:
            return False
        except aiohttp.ClientError:  # it sheds load, or has closed its port and is on its way out
            return True

    async def listens(self, host: str, port: int) -> bool:
        try:
            _, writer = await asyncio.open_connection(host, port)
        except OSError:
            return False
        writer.close()
        return True

    async def cost_of_losing(self, url: str, *, loses_cache: bool) -> Loss:
        return loss_of(await self._get(f"{url}/metrics") or "", loses_cache=loses_cache)

    async def _get(self, url: str) -> str | None:
        try:
            async with self._session.get(
                url, timeout=aiohttp.ClientTimeout(total=2), raise_for_status=True
            ) as response:
                return await response.text()
        except (aiohttp.ClientError, TimeoutError):
            return None
