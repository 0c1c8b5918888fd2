"""Runs a deployment on this machine for the length of an `async with`, with a private broker for Dynamo's events.

Without a broker, each of them publishes on every network interface, and KV events hold the prompts' tokens.
"""

import asyncio
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import aiohttp
import zmq

from orchestrator.backends import certificates
from orchestrator.backends.local.api import expose
from orchestrator.backends.local.programs import Programs
from orchestrator.backends.local.reaper import reaper
from orchestrator.backends.local.setup import Setup
from orchestrator.backends.local.supervisor import Supervisor
from orchestrator.backends.probes import Probes

_MAX_WAITING = 100_000  # events for each reader, beyond which they are dropped


@contextmanager
def event_broker(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the environment that points Dynamo to it."""
    context = zmq.Context()
    context.setsockopt(zmq.SNDHWM, _MAX_WAITING)
    context.setsockopt(zmq.RCVHWM, _MAX_WAITING)
    context.setsockopt(zmq.LINGER, 0)
    inward, outward = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
    inward.bind(xsub := f"ipc://{folder}/events-in")
    outward.bind(xpub := f"ipc://{folder}/events-out")

    def forward() -> None:
        with inward, outward, suppress(zmq.ContextTerminated):
            zmq.proxy(inward, outward)

    threading.Thread(target=forward, daemon=True).start()
    try:
        yield {"DYN_ZMQ_BROKER_URL": f"xsub={xsub} , xpub={xpub}"}
    finally:
        context.term()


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
