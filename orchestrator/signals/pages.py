"""Prometheus pages, read for a few names."""

from collections.abc import Iterator

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def samples(page: str, *prefixes: str) -> Iterator[Sample]:
    # The parser is slow, and most of a page is of no use here.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(prefixes))
    return (sample for family in text_string_to_metric_families(wanted) for sample in family.samples)


def total(page: str, name: str, **labels: str) -> float:
    return sum(s.value for s in samples(page, name) if s.name == name and labels.items() <= s.labels.items())


async def fetch(session: aiohttp.ClientSession, url: str | None) -> str:
    """Empty if it cannot be had."""
    if not url:
        return ""
    try:
        async with session.get(f"{url}/metrics", raise_for_status=True) as response:
            return await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""
