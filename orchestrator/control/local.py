"""The controller of `trimtab up`, a child of the supervisor: `python -m orchestrator.control.local SETTINGS`."""

import asyncio
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

from orchestrator.backends.local.api import connect
from orchestrator.control.api.server import Door
from orchestrator.control.assembly import controller_of
from orchestrator.spec.model import Spec


async def main(settings: dict[str, Any]) -> None:
    door = Door(
        settings["host"], settings["port"], os.environ.get("TRIMTAB_TOKEN"), settings["tls"] and Path(settings["tls"])
    )
    async with (
        connect(Path(settings["socket"]), Spec.model_validate_json(settings["spec"])) as backend,
        controller_of(backend, door) as controller,
    ):
        await controller.run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_bytes())))
