"""The controller of `trimtab up`, a child of the supervisor: `python -m orchestrator.control.local SPEC SOCKET`."""

import asyncio
import sys
from pathlib import Path

from orchestrator.backends.local.api import connect
from orchestrator.control.loop import control
from orchestrator.spec.goal import goal_of
from orchestrator.spec.model import Spec


async def main(spec_file: Path, socket: Path) -> None:
    async with connect(socket) as backend:
        await control(goal_of(Spec.model_validate_json(spec_file.read_bytes())), backend)


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
