"""The controller's pod: `python -m orchestrator.control.in_cluster RELEASE`."""

import asyncio
import logging
import os
import signal
import sys
from functools import lru_cache
from pathlib import Path

import aiohttp
from aiohttp import web
from kubernetes import client, config

from orchestrator.backends.certificates import server_context
from orchestrator.backends.kubernetes.api import Api
from orchestrator.backends.kubernetes.backend import KubernetesBackend
from orchestrator.backends.kubernetes.gateway import XDS_PORT
from orchestrator.backends.kubernetes.lease import RENEW_S, Lease
from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.pods import HTTP_PORT, METRICS_PORT, RECORDS_PORT
from orchestrator.backends.probes import Probes
from orchestrator.control.api.server import Listener, own_credentials
from orchestrator.control.assembly import controller_of
from orchestrator.control.metrics import serve_metrics
from orchestrator.gateway.feed import GatewayPlace
from orchestrator.usage.database import Postgres
from orchestrator.usage.receiver import Receiver
from orchestrator.usage.store import UsageStore

CONTROL_PORT, VERIFY_PORT = 9000, 9003


async def contend(lease: Lease) -> None:
    while True:
        await asyncio.to_thread(lease.contend)
        await asyncio.sleep(RENEW_S)


def _release_routes(backend: KubernetesBackend) -> list[web.RouteDef]:
    async def ready(_: web.Request) -> web.Response:
        cause = backend.why_unready()
        return web.Response(status=503 if cause else 200, text=cause)

    async def release(_: web.Request) -> web.Response:
        return web.json_response(backend.published())

    return [web.get("/ready", ready), web.get("/release", release)]


async def main(release: Release) -> None:
    settings = client.Configuration()
    config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
    settings.retries, settings.connection_pool_maxsize = 0, 16
    api = Api(client.ApiClient(settings), release.namespace)
    token, tls = os.environ["TRIMTAB_TOKEN"].strip(), os.environ.get("TRIMTAB_TLS")
    ending = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ending.set)
    async with aiohttp.ClientSession() as session:
        backend = KubernetesBackend(api, release, os.environ["POD_NAME"], Probes(session))
        for_verify = own_credentials(backend.certificates, checks_clients=False)
        for_gateways = own_credentials(backend.certificates, checks_clients=True)
        listener = Listener("::", CONTROL_PORT, token, Path(tls) if tls else None, (VERIFY_PORT, for_verify))
        gateway = GatewayPlace(f"[::]:{XDS_PORT}", for_gateways, "0.0.0.0", HTTP_PORT)
        # Each gives the same object again until its Secret changes.
        tls_of, database_at = lru_cache(1)(lambda files: server_context(dict(files))), lru_cache(1)(Postgres)
        receiver = Receiver(RECORDS_PORT, lambda: tls_of(tuple(backend.certificates().items())))
        store = UsageStore(lambda: database_at(backend.database_url()), f"{release.namespace}/{release.name}")
        async with (
            controller_of(backend, backend.state_store, listener, gateway, receiver, store) as controller,
            serve_metrics(controller, None, METRICS_PORT, _release_routes(backend)),
            asyncio.TaskGroup() as tasks,
        ):
            backend.gateway_problems = controller.gateway_problems
            running = [tasks.create_task(controller.run()), tasks.create_task(contend(backend.lease))]
            await ending.wait()
            for task in running:
                task.cancel()
        backend.close()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)
    asyncio.run(main(Release(sys.argv[1], os.environ["POD_NAMESPACE"])))
