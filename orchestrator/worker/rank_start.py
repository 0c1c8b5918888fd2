"""Keeps a worker of several data-parallel ranks from deadlocking at start. The parts that it changes are private.

Dynamo makes its relays of engine steps with the GIL held, waiting for its runtime's threads. Meanwhile each rank's
metrics publisher registers on one of those threads, and then waits there for the GIL.
"""

import asyncio
from typing import Any


def install() -> None:
    from dynamo.vllm.worker_factory import WorkerFactory

    set_up_routing = WorkerFactory._setup_kv_routing  # the last thing that is awaited before the relays are made

    async def once_registered(*arguments: Any, **options: Any) -> Any:
        await asyncio.gather(*filter(_registers_a_publisher, asyncio.all_tasks()))
        return await set_up_routing(*arguments, **options)

    WorkerFactory._setup_kv_routing = once_registered


def _registers_a_publisher(task: "asyncio.Task[Any]") -> bool:
    """Dynamo's own, or that of a worker with several roles."""
    return str(getattr(task.get_coro(), "__qualname__", "")).endswith("._create_endpoint")
