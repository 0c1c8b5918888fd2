"""The controller of `trimtab up`, a child of the supervisor: `python -m orchestrator.control.local SETTINGS`."""

import asyncio
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.backends.certificates import CONTROLLER, GATEWAY, client_context, identity_in
from orchestrator.backends.local.api import connect
from orchestrator.backends.local.state import DATABASE, FileStateStore
from orchestrator.control.api.server import Listener
from orchestrator.control.assembly import controller_of
from orchestrator.control.metrics import serve_metrics
from orchestrator.gateway.feed import GatewayPlace
from orchestrator.usage.database import SqliteFile
from orchestrator.usage.receiver import Receiver
from orchestrator.usage.store import UsageStore


async def main(settings: dict[str, Any]) -> None:
    listener = Listener(
        settings["host"], settings["port"], os.environ.get("TRIMTAB_TOKEN"), settings["tls"] and Path(settings["tls"])
    )
    place, certificates = settings["gateway"], Path(settings["certificates"])
    gateway = GatewayPlace(
        f"unix:{place['xds']}", None, place["host"], place["port"], identity_in(certificates, GATEWAY)
    )
    frontends = client_context(identity_in(certificates, CONTROLLER))
    folder = Path(settings["state_folder"])
    state, database = FileStateStore(folder), SqliteFile(folder / DATABASE)
    receiver, store = Receiver(Path(settings["records"])), UsageStore(lambda: database, "local")
    async with (
        connect(Path(settings["socket"])) as backend,
        controller_of(backend, state, listener, gateway, receiver, store, frontends, settings["began_s"]) as controller,
        serve_metrics(controller, settings["host"], settings["metrics_port"]),
    ):
        running = asyncio.create_task(controller.run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        with suppress(asyncio.CancelledError):
            await running


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_bytes())))
