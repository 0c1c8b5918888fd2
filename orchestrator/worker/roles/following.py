"""Keeps a worker in the role that a file names, which its backend writes.

The file is the only record of the role, so a worker that dies in the middle of a change comes back in one role. A
worker never leaves off serving a role's endpoint. It only leaves the routers' lists, and so finishes what it has.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynamo.llm import unregister_model

COMPONENTS = {"prefill": "prefill", "decode": "backend"}  # Dynamo's name for each role
_POLL_S = 0.05


@dataclass
class Role:
    generate: Any  # its endpoint for requests
    serve: Callable[[], Awaitable[None]]  # registers the model and serves, until the runtime is shut down
    register_model: Callable[[], Awaitable[None]]  # as `serve` did
    endpoints: list[Any] = field(default_factory=list)  # all that `serve` has registered
    serving: "asyncio.Future[None] | None" = None

    async def join(self) -> None:
        if self.serving:
            await self.register_model()
            await asyncio.gather(*(endpoint.register_endpoint_instance() for endpoint in self.endpoints))
            return
        self.serving = asyncio.ensure_future(self.serve())
        # Or the next change could overtake this registration, and leave it behind.
        routers_view = await self.generate.client()
        while not (self.serving.done() or self.generate.connection_id() in routers_view.instance_ids()):
            await asyncio.sleep(_POLL_S)

    async def leave(self) -> None:
        await asyncio.gather(*(endpoint.unregister_endpoint_instance() for endpoint in self.endpoints))
        await unregister_model(self.generate)


async def follow(file: Path, roles: Mapping[str, Role], held: list[Any], is_leaving: Callable[[], bool]) -> None:
    """Returns when serving has ended. `held` is kept to the endpoints that a shutdown must unregister."""
    current = None
    while not any(role.serving and role.serving.done() for role in roles.values()):
        if (wanted := _named_in(file)) in roles and wanted != current and not is_leaving():
            if current:  # first, since a worker in both roles would be handed its own prompts
                await roles[current].leave()
            await roles[wanted].join()
            current, held[:] = wanted, roles[wanted].endpoints
            logging.info("This worker's role is now %s", current)
            if is_leaving():  # the shutdown began meanwhile, and did not know of these endpoints
                await roles[current].leave()
        if is_leaving() and not current:
            return
        await asyncio.sleep(_POLL_S)
    await asyncio.gather(*(role.serving for role in roles.values() if role.serving))


def _named_in(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
