"""The controller of `trimtab up`, a child of the supervisor: `python -m orchestrator.control.local SETTINGS`."""

import asyncio
import json
import logging
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from orchestrator.backends.local.api import connect
from orchestrator.control.api.server import Listener
from orchestrator.control.assembly import controller_of
from orchestrator.spec.model import Spec


async def main(settings: dict[str, Any]) -> None:
    listener = Listener(
        settings["host"], settings["port"], os.environ.get("TRIMTAB_TOKEN"), settings["tls"] and Path(settings["tls"])
    )
    spec, feed = Spec.model_validate_json(settings["spec"]), None
    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(connect(Path(settings["socket"]), spec))
        if spec.gateway:
            from orchestrator.control.gateway import GatewayFeed  # Envoy's types take a second to load
            from orchestrator.control.xds import serve_discovery

            place = settings["gateway"]
            discovery = await stack.enter_async_context(serve_discovery(f"unix:{place['xds']}", None))
            feed = GatewayFeed(discovery, place["host"], place["port"], spec.gateway.keys_file).update
        controller = await stack.enter_async_context(controller_of(backend, listener, feed))
        await controller.run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_bytes())))
