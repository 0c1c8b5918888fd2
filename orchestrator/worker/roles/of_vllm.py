"""Serves both of Dynamo's roles from one vLLM engine. The parts that it uses and changes are private."""

import asyncio
import copy
from pathlib import Path
from typing import Any

from dynamo.common.constants import DisaggregationMode
from dynamo.common.utils import graceful_shutdown
from dynamo.llm import WorkerMetricsPublisher
from dynamo.vllm import worker_factory
from dynamo.vllm.publisher import StatLoggerFactory

from .following import COMPONENTS, Role, follow


def install(role_file: Path) -> None:
    async def create(factory: Any, runtime: Any, config: Any, ending: Any, held: list[Any], **_: Any) -> None:
        endpoint, loggers = runtime.endpoint(f"{config.namespace}.{config.component}.generate"), _Loggers(None)
        engine = factory.setup_vllm_engine(config, loggers, fpm_worker_id=str(endpoint.connection_id()))
        client, vllm_config, *_rest = engine
        with worker_factory._WorkerLifecycle(client, vllm_config, shutdown_event=ending) as lifecycle:
            await worker_factory.configure_kv_event_block_size(client, vllm_config)
            factory.setup_metrics_collection(config, endpoint, worker_factory.logger)
            factory.setup_metrics_collection = lambda *_: None  # each role would show vLLM's metrics once more
            roles = {name: _role(name, factory, runtime, config, (engine, loggers), lifecycle) for name in COMPONENTS}
            await follow(role_file, roles, held, graceful_shutdown._shutdown_started.is_set)

    worker_factory.WorkerFactory.create = create


def _role(name: str, factory: Any, runtime: Any, config: Any, engine: Any, lifecycle: Any) -> Role:
    factory, config = copy.copy(factory), copy.copy(config)
    config.disaggregation_mode, config.component = DisaggregationMode(name), COMPONENTS[name]
    generate = runtime.endpoint(f"{config.namespace}.{config.component}.generate")

    # Each role follows the engine's cache from the start, so that a router finds all of it there when the worker joins.
    publishers = factory.setup_kv_event_publisher(config, generate, lifecycle.vllm_config)
    factory.setup_kv_event_publisher = lambda *_, **__: publishers

    register, calls = factory.register_vllm_model, []

    async def register_and_remember(*arguments: Any, **options: Any) -> None:
        calls.append(lambda: register(*arguments, **options))
        await calls[0]()

    async def serve() -> None:
        run = factory._run_prefill_worker if name == "prefill" else factory._run_decode_worker
        await run(runtime, config, lifecycle.shutdown_event, role.endpoints, engine, lifecycle)

    factory.register_vllm_model = register_and_remember
    role = Role(generate, serve, lambda: calls[0]())
    return role


class _Loggers(StatLoggerFactory):  # type: ignore[misc]
    """Tells the routers of every role how full the KV is. Dynamo's own can be bound to one endpoint only."""

    def create_stat_logger(self, dp_rank: int) -> Any:
        logger = super().create_stat_logger(dp_rank)
        logger.inner = _Publishers()
        return logger

    def bind_endpoint(self, endpoint: Any) -> None:
        for logger in self.created_loggers.values():
            logger.inner.add(endpoint)


class _Publishers:
    def __init__(self) -> None:
        self._binding: dict[Any, asyncio.Future[None]] = {}

    def add(self, endpoint: Any) -> None:
        publisher = WorkerMetricsPublisher()
        self._binding[publisher] = asyncio.ensure_future(self._create_endpoint(publisher, endpoint))

    async def _create_endpoint(self, publisher: Any, endpoint: Any) -> None:
        """By this name, `rank_start` knows to wait for it."""
        await publisher.create_endpoint(endpoint)

    def publish(self, *arguments: Any, **options: Any) -> None:
        for publisher in self._binding:
            publisher.publish(*arguments, **options)
