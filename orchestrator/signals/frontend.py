"""Traffic and latency, from the Prometheus metrics of a model's frontends."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import aiohttp

from orchestrator.pools import Role
from orchestrator.scaling.observation import Traffic
from orchestrator.shared.prometheus import samples

_PREFIX = "dynamo_frontend_"
_ARRIVALS = "requests_started_total"
_TTFT = "time_to_first_token_seconds"
_ITL = "inter_token_latency_seconds"
_INPUT = "input_sequence_tokens"
_OUTPUT = "output_sequence_tokens"
_CACHED = "cached_tokens"
_BACKLOG = "router_queue_pending_requests"
_WANTED = tuple(_PREFIX + name for name in (_ARRIVALS, _TTFT, _ITL, _INPUT, _OUTPUT, _CACHED, _BACKLOG))


@dataclass(frozen=True)
class Scrape:
    counters: dict[str, float]
    backlog: Counter[Role]
    time_s: float = 0


def parse_scrape(text: str, models: Collection[str]) -> Scrape:
    """A series that is absent counts as zero: most appear only after the first request."""
    counters: dict[str, float] = {}
    backlog: Counter[Role] = Counter()
    for sample in samples(text, *_WANTED):
        name = sample.name.removeprefix(_PREFIX)
        if sample.labels.get("model") not in models:
            continue
        if not math.isfinite(sample.value):
            raise ValueError(f"{sample.name} is {sample.value}")
        if name == _BACKLOG:
            backlog[Role.PREFILL if sample.labels.get("worker_type") == "prefill" else Role.DECODE] += int(sample.value)
        elif not name.endswith("_bucket"):
            counters[name] = counters.get(name, 0) + sample.value
    backlog[Role.AGGREGATED] = backlog[Role.DECODE]
    return Scrape(counters, backlog)


def traffic_between(pairs: Sequence[tuple[Scrape, Scrape]], duration_s: float) -> Traffic | None:
    """From an earlier and a later scrape of each frontend. One that has restarted, and lost its counts, is left out."""
    grown: dict[str, float] = {}
    sound = [(old, new) for old, new in pairs if all(new.counters.get(k, 0) >= n for k, n in old.counters.items())]
    if not sound:
        return None
    for before, after in sound:
        # After a frontend's own scrapes have failed, its growth is that of a longer time.
        part = duration_s / max(after.time_s - before.time_s, duration_s)
        for name, count in after.counters.items():
            grown[name] = grown.get(name, 0) + part * (count - before.counters.get(name, 0))

    def per_sample(histogram: str) -> float | None:
        count = grown.get(f"{histogram}_count")
        return grown.get(f"{histogram}_sum", 0) / count if count else None

    def cached_share() -> float | None:
        cached, prompt = per_sample(_CACHED), per_sample(_INPUT)
        return min(cached / prompt, 1) if cached is not None and prompt else None

    return Traffic(
        duration_s=duration_s,
        arrivals=grown.get(_ARRIVALS, 0),
        measured=grown.get(f"{_TTFT}_count", 0),
        mean_input_tokens=per_sample(_INPUT),
        mean_output_tokens=per_sample(_OUTPUT),
        cached_share=cached_share(),
        mean_ttft_s=per_sample(_TTFT),
        mean_itl_s=per_sample(_ITL),
        is_partial=len(sound) < len(pairs),
    )


class FrontendSignals:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._last: dict[str, Scrape] = {}

    async def read(
        self, urls: Sequence[str], models: Collection[str], now_s: float
    ) -> tuple[Traffic | None, Counter[Role]]:
        async def scrape(url: str) -> Scrape | None:
            try:
                async with self._session.get(f"{url}/metrics", raise_for_status=True) as response:
                    return replace(parse_scrape(await response.text(), models), time_s=now_s)
            except (aiohttp.ClientError, TimeoutError, ValueError):
                return None

        scrapes = {url: new for url, new in zip(urls, await asyncio.gather(*map(scrape, urls)), strict=True) if new}
        pairs = [(self._last[url], new) for url, new in scrapes.items() if url in self._last]
        traffic = traffic_between(pairs, now_s - max(old.time_s for old, _ in pairs)) if pairs else None
        if traffic and len(pairs) < len(urls):
            traffic = replace(traffic, is_partial=True)
        self._last = {url: old for url, old in self._last.items() if url in urls} | scrapes
        return traffic, sum((new.backlog for new in scrapes.values()), Counter())
