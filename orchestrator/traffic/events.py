"""The server-sent events of a streamed answer."""

from collections.abc import AsyncIterator

import aiohttp
import msgspec

_MAX_EVENT = 10_000_000


async def event_payloads(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Each event's JSON. aiohttp's own line reader is slower, and refuses lines of a few hundred kilobytes."""
    unfinished_line = b""
    async for data in response.content.iter_any():
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        if len(unfinished_line) > _MAX_EVENT:
            raise msgspec.DecodeError(f"an event has more than {_MAX_EVENT:,} bytes")
        for line in lines:
            if line.startswith(b"data:") and b"[DONE]" not in line[:14]:
                yield line[5:]
