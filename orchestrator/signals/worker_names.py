"""The names of the workers that Dynamo knows by number."""

import asyncio
import re
from collections.abc import Iterable

import aiohttp

from orchestrator.pools import Worker
from orchestrator.signals.pages import fetch


async def worker_names(session: aiohttp.ClientSession, workers: Iterable[Worker]) -> dict[int, str]:
    async def numbered(worker: Worker) -> tuple[int, str] | None:
        found = re.search(r'worker_id="([0-9a-f]+)"', await fetch(session, worker.url))
        return (int(found[1], 16), worker.name) if found else None

    return dict(filter(None, await asyncio.gather(*map(numbered, workers))))
