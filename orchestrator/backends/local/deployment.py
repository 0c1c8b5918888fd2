"""Runs a deployment on this machine for the length of an `async with`."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from orchestrator.backends import certificates
from orchestrator.backends.local.api import expose
from orchestrator.backends.local.event_broker import event_broker
from orchestrator.backends.local.programs import Programs
from orchestrator.backends.local.reaper import reaper
from orchestrator.backends.local.setup import Setup
from orchestrator.backends.local.supervisor import Supervisor
from orchestrator.backends.probes import Probes


@asynccontextmanager
async def supervise(setup: Setup) -> AsyncIterator[Supervisor]:
    """A supervisor that has yet to be started. Leaving the block drains; an error or a cancellation kills."""
    scratch = Path(tempfile.mkdtemp(prefix="trimtab-"))
    try:
        certificates.write_into(scratch, certificates.issue())
        tls = certificates.client_context(certificates.identity_in(scratch, certificates.CONTROLLER))
        with reaper(scratch) as watcher, event_broker(scratch) as events:
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls)) as session,
                asyncio.TaskGroup() as tasks,
            ):
                programs = Programs(scratch, Probes(session), events)
                supervisor = Supervisor(setup, programs, watcher, tasks)
                async with expose(supervisor, programs.socket):
                    yield supervisor
                    await supervisor.stop()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None  # workers tend to fail alike, and one message is enough
