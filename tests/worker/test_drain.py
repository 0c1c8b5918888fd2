import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from orchestrator.worker.lifecycle import Drain

BUSY = 'dynamo_component_inflight_requests{dynamo_endpoint="generate"} 1'
HOLDS_KV = "dynamo_component_inflight_requests 0\nvllm:kv_cache_usage_perc 0.2"
IDLE = "dynamo_component_inflight_requests 0\nvllm:kv_cache_usage_perc 0"


@pytest.mark.parametrize(("hands_over_kv", "pages_left"), [(False, [IDLE]), (True, [])])
async def test_a_worker_outlives_its_requests_and_a_prefill_worker_its_transfers(hands_over_kv, pages_left):
    pages = [BUSY, None, HOLDS_KV, IDLE]

    async def metrics(_):
        page = pages.pop(0)
        return web.Response(text=page, status=200 if page else 500)

    application = web.Application()
    application.router.add_get("/metrics", metrics)
    async with TestServer(application) as server:
        await Drain(str(server.make_url("")), lambda: 60, hands_over_kv).wait()
    assert pages == pages_left
