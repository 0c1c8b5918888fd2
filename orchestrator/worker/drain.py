"""Waits until a process that is leaving can do so without failing a request."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

_POLL_S = 0.25
_REQUESTS = "dynamo_component_inflight_requests"
_BEFORE_FIRST_TOKEN = "dynamo_frontend_queued_requests"
_LONGEST_LULL_WAIT_S = 60  # clients that keep their connections may never leave a lull
_KV_IN_USE = "vllm:kv_cache_usage_perc"


@dataclass(frozen=True)
class Drain:
    metrics_url: str
    timeout_s: float
    # A prefill request has ended before decode fetches its KV, so the blocks still held must be waited for too.
    hands_over_kv: bool

    @classmethod
    def of_this_worker(cls, timeout_s: float, *, hands_over_kv: bool) -> "Drain":
        host = os.environ["DYN_SYSTEM_HOST"]
        host = f"[{host}]" if ":" in host else host
        return cls(f"http://{host}:{os.environ['DYN_SYSTEM_PORT']}/metrics", timeout_s, hands_over_kv)

    async def wait(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5), raise_for_status=True) as session:
            while not await self._idle(session):
                await asyncio.sleep(_POLL_S)

    async def _idle(self, session: aiohttp.ClientSession) -> bool:
        try:
            async with session.get(self.metrics_url) as response:
                metrics = await response.text()
        except (aiohttp.ClientError, TimeoutError):
            return False  # not knowing is no reason to cut requests off
        return not running_requests(metrics) and not (self.hands_over_kv and _total(metrics, _KV_IN_USE))


async def first_tokens_sent(host: str, port: str, timeout_s: float) -> None:
    """Waits for a moment at which a frontend has only streams left, which outlast its shutdown."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
    with suppress(aiohttp.ClientError, TimeoutError):
        async with aiohttp.ClientSession() as session, asyncio.timeout(min(timeout_s, _LONGEST_LULL_WAIT_S)):
            while _total(await (await session.get(url)).text(), _BEFORE_FIRST_TOKEN):
                await asyncio.sleep(_POLL_S / 10)


def running_requests(metrics: str) -> float:
    return _total(metrics, _REQUESTS)


def _total(metrics: str, name: str) -> float:
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(name))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name)
