"""Real Envoy, configured by the real discovery service, before one live and one dead stand-in for a frontend."""

import asyncio
import json
import socket
import subprocess
from contextlib import ExitStack

import aiohttp
import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from envoy.service.discovery.v3 import ads_pb2_grpc

from orchestrator.backends.local.engine_env import envoy_program
from orchestrator.backends.local.host import claim_free_port
from orchestrator.backends.probes import Probes
from orchestrator.control import xds
from router import gateway
from router.routes import Access, routes

pytestmark = pytest.mark.slow


async def test_a_dead_frontend_that_is_still_listed_fails_no_request(tmp_path):
    async def answer(_):
        await asyncio.sleep(0.05)  # so that the dead one has the fewest requests
        return web.json_response({})

    async def status(session, url):
        async with session.post(f"{url}/v1/completions", json={"model": "m"}) as response:
            return response.status

    application, discovery, server = web.Application(), xds.Discovery(), grpc.aio.server()
    application.router.add_post("/v1/completions", answer)
    ads_pb2_grpc.add_AggregatedDiscoveryServiceServicer_to_server(discovery, server)
    address = gateway.socket_address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))
    command = [
        envoy_program(print),
        *gateway.ENVOY_FLAGS,
        "--config-yaml",
        json.dumps(gateway.bootstrap(address, None, None)),
    ]
    await server.start()
    async with Server(application) as live, aiohttp.ClientSession() as session:
        with ExitStack() as stack, socket.socket() as dead:
            dead.bind(("127.0.0.1", 0))
            port, frontends = (
                claim_free_port(stack),
                [f"http://127.0.0.1:{at}" for at in (live.port, dead.getsockname()[1])],
            )
            discovery.publish(
                {
                    xds.CLUSTERS: [gateway.cluster("m")],
                    xds.ENDPOINTS: gateway.endpoints({"m": frontends}),
                    xds.LISTENERS: [gateway.listener("127.0.0.1", port)],
                    xds.ROUTES: [routes({"m": {"m": 1}}, {}, Access(None, {}, 1000, False))],
                }
            )
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
            async with asyncio.timeout(60):
                while not await Probes(session).healthy(url := f"http://127.0.0.1:{port}"):
                    await asyncio.sleep(0.1)
            assert set(await asyncio.gather(*(status(session, url) for _ in range(200)))) == {200}
    await server.stop(0)
