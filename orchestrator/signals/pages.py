"""Fetches the Prometheus pages that an observation can do without."""

import aiohttp


async def fetch(session: aiohttp.ClientSession, url: str | None) -> str:
    """Empty if it cannot be had."""
    if not url:
        return ""
    try:
        async with session.get(f"{url}/metrics", raise_for_status=True) as response:
            return await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""
