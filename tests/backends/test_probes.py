import asyncio

import aiohttp

from orchestrator.backends.probes import Probes


async def test_a_gateway_that_sheds_connections_is_not_taken_for_a_frozen_one():
    async def hang_up_as_envoy_does(_, writer):
        await asyncio.sleep(1.05)
        writer.close()

    server = await asyncio.start_server(hang_up_as_envoy_does, "127.0.0.1")
    async with server, aiohttp.ClientSession() as session:
        assert await Probes(session).answers(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
