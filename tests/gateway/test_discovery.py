import asyncio

from envoy.service.discovery.v3.discovery_pb2 import DiscoveryRequest

from orchestrator.gateway import xds
from router import gateway


async def test_a_refusal_outlasts_other_changes_and_ends_when_envoy_accepts():
    discovery, said = xds.Discovery(), asyncio.Queue()

    async def requests():
        while True:
            yield await said.get()
            said.task_done()

    async def envoy_says(**fields):
        await said.put(DiscoveryRequest(type_url=xds.CLUSTERS, **fields))
        await said.join()

    discovery.publish({xds.CLUSTERS: [gateway.cluster("a")]})
    responses = discovery.StreamAggregatedResources(requests(), None)
    first, _ = await asyncio.gather(anext(responses), envoy_says())
    await envoy_says(response_nonce=first.nonce, error_detail={"code": 3, "message": "secret"})
    discovery.publish({xds.ENDPOINTS: gateway.endpoints({"a": ["http://127.0.0.1:1"]})})
    assert "Cluster" in discovery.refusal and "secret" not in discovery.refusal
    discovery.publish({xds.CLUSTERS: [gateway.cluster("b")]})
    second = await anext(responses)
    assert discovery.refusal
    await envoy_says(response_nonce=second.nonce, version_info=second.version_info)
    assert not discovery.refusal
    discovery.hang_up()
    assert [response async for response in responses] == []
