"""Passes Dynamo's events between a deployment's processes, over sockets that only we can open.

Without a broker, each of them publishes on every network interface, and KV events hold the prompts' tokens.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import zmq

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
