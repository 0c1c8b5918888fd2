import asyncio

import aiohttp

from orchestrator.backends.probes import Probes, loss_of


async def test_a_gateway_that_sheds_connections_is_not_taken_for_a_frozen_one():
    async def hang_up_as_envoy_does(_, writer):
        await asyncio.sleep(1.05)
        writer.close()

    server = await asyncio.start_server(hang_up_as_envoy_does, "127.0.0.1")
    async with server, aiohttp.ClientSession() as session:
        assert await Probes(session).answers(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")


def test_the_worker_whose_cache_saves_least_is_the_cheapest_to_lose_unless_the_cache_is_shared():
    def page(hits, uptime_s, running):
        return (
            f'vllm:prompt_tokens_by_source_total{{source="local_cache_hit"}} {hits}\n'
            'vllm:prompt_tokens_by_source_total{source="local_compute"} 900000\n'
            f"dynamo_component_uptime_seconds {uptime_s}\ndynamo_component_inflight_requests {running}\n"
        )

    pages = {"warm": page(50_000, 100, 0), "old and cold": page(90_000, 9000, 2)}
    assert min(pages, key=lambda name: loss_of(pages[name], loses_cache=True)) == "old and cold"
    assert min(pages, key=lambda name: loss_of(pages[name], loses_cache=False)) == "warm"
