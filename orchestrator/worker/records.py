"""Passes a frontend's request trace on to the controller. The trace holds none of a request's text."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from orchestrator.shared.outbox import FRONTEND, INTERVAL_S, Outbox

_FLUSH_MS = 100
_LEAVING_S = 5


@contextmanager
def forwarded_records(address: str, identity: Sequence[str] = ()) -> Iterator[None]:
    """Over a network, `identity` has the paths of the authority, our certificate and its key."""
    reading, writing = os.pipe()
    settings = {
        "RECORDS": "request_end",
        "SINKS": "file",
        "FILE_FORMAT": "jsonl",
        "FILE_PATH": f"/proc/self/fd/{writing}",
        "FILE_FLUSH_INTERVAL_MS": str(_FLUSH_MS),
        "CAPACITY": "16384",
    }
    os.environ.update({f"DYN_REQUEST_TRACE_{name}": value for name, value in settings.items()}, DYN_REQUEST_TRACE="1")
    outbox, ending = Outbox(address, FRONTEND, identity), threading.Event()

    def collect() -> None:
        """In a thread of its own, since Dynamo drops lines while the pipe is full."""
        with os.fdopen(reading, "rb") as lines:
            for line in lines:
                outbox.add(line)

    def deliver() -> None:
        while not ending.wait(0 if outbox.has_backlog else INTERVAL_S):
            if len(outbox):
                outbox.deliver()
        if len(outbox):
            outbox.flush(_LEAVING_S)

    threading.Thread(target=collect, daemon=True).start()
    delivering = threading.Thread(target=deliver, daemon=True)
    delivering.start()
    try:
        yield
    finally:
        ending.set()
        delivering.join(_LEAVING_S)
