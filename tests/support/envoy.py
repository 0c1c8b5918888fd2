"""Real Envoy, configured by the real discovery service, before whatever a test gives it for frontends."""

import asyncio
import json
import subprocess
from contextlib import ExitStack, asynccontextmanager

import aiohttp
import grpc
from envoy.service.discovery.v3 import ads_pb2_grpc

from orchestrator.backends.local.engine_env import envoy_program
from orchestrator.backends.local.host import claim_free_port
from orchestrator.backends.probes import Probes
from orchestrator.gateway import xds
from router import gateway
from router.routes import Access, routes


@asynccontextmanager
async def gateway_before(frontends, traits=None):
    """Its URL. `frontends` are URLs by model."""
    discovery, server = xds.Discovery(), grpc.aio.server()
    ads_pb2_grpc.add_AggregatedDiscoveryServiceServicer_to_server(discovery, server)
    address = gateway.socket_address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))
    bootstrap = json.dumps(gateway.bootstrap(address, None, None))
    await server.start()
    with ExitStack() as stack:
        port, shares = claim_free_port(stack), {name: {name: 1} for name in frontends}
        discovery.publish(
            {
                xds.CLUSTERS: [gateway.cluster(name) for name in frontends],
                xds.ENDPOINTS: gateway.endpoints(frontends),
                xds.LISTENERS: [gateway.listener("127.0.0.1", port)],
                xds.ROUTES: [routes(shares, {}, Access(None, {}, 10**7, False), traits=traits)],
            }
        )
        command = [envoy_program(print), *gateway.ENVOY_FLAGS, "--config-yaml", bootstrap]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        async with aiohttp.ClientSession() as session, asyncio.timeout(60):
            while not await Probes(session).healthy(url := f"http://127.0.0.1:{port}"):
                await asyncio.sleep(0.1)
        yield url
    await server.stop(0)
