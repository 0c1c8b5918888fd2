"""Runs LMCache's server on a Unix socket. Left alone it takes only a TCP port, where anyone could read or write KV.

The part that this changes is private.
"""

import runpy
from typing import Any

from lmcache.v1.multiprocess.transport.zmq_impl import server

_queue_server = server.MessageQueueServer


def _on_the_given_host(bind_url: str, **options: Any) -> Any:
    return _queue_server(bind_url=bind_url.removeprefix("tcp://"), **options)


if __name__ == "__main__":
    server.MessageQueueServer = _on_the_given_host
    runpy.run_module("lmcache.cli.main", run_name="__main__")
