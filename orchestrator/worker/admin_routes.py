"""Takes Dynamo's admin routes off a worker's system port, which asks for no credentials. The changed parts are private.

Left alone, whoever can read a worker's metrics can also put it to sleep, or have it load other weights.
"""

from collections.abc import AsyncIterator
from typing import Any

from dynamo.vllm.handlers import BaseWorkerHandler
from dynamo.vllm.worker_factory import WorkerFactory

from .adapters import awaited_loads

_REFUSAL = {"status": "error", "message": "Only the spec changes a worker's adapters."}


def close() -> None:
    load = BaseWorkerHandler.load_lora

    async def load_our_own(handler: Any, request: Any = None) -> AsyncIterator[Any]:
        async for answer in load(handler, request) if request in awaited_loads else refuse(handler):
            yield answer

    async def refuse(_handler: Any, _request: Any = None) -> AsyncIterator[Any]:
        yield _REFUSAL

    WorkerFactory.register_engine_routes = lambda *_, **__: None
    BaseWorkerHandler.load_lora, BaseWorkerHandler.unload_lora = load_our_own, refuse
