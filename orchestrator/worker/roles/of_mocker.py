"""Runs a mocker for each role in one process, as one worker. The parts that it uses and changes are private."""

import copy
from pathlib import Path
from typing import Any

from dynamo.common.utils import graceful_shutdown
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.mocker import main as program

from .following import COMPONENTS, Role, follow


def install(role_file: Path, namespace: str, held: list[Any]) -> None:
    launch = program.launch_workers

    def role(name: str, runtime: Any, options: Any, engine: dict[str, Any]) -> Role:
        options, engine, prefills = copy.copy(options), copy.deepcopy(engine), name == "prefill"
        path = f"{namespace}.{COMPONENTS[name]}.generate"
        options.endpoint, options.is_prefill_worker, options.is_decode_worker = f"dyn://{path}", prefills, not prefills
        engine["engine"]["worker_type"] = name
        generate = runtime.endpoint(path)

        async def register_again() -> None:
            block_size, config = program.build_runtime_config(engine)
            await register_model(
                ModelInput.Tokens,
                ModelType.Empty if prefills else ModelType.Chat | ModelType.Completions,
                generate,
                options.model_path,
                options.model_name,
                kv_cache_block_size=block_size,
                runtime_config=config,
                worker_type=WorkerType.Prefill if prefills else WorkerType.Decode,
                needs=[[WorkerType.Decode if prefills else WorkerType.Prefill]],
            )

        return Role(generate, lambda: launch(options, engine), register_again, [generate])

    async def launch_both(options: Any, engine: dict[str, Any]) -> None:
        planes = options.discovery_backend, options.request_plane, options.event_plane
        runtime, loop = program.create_runtime(*planes, response_plane=options.response_plane)
        program.create_runtime = lambda *_, **__: (runtime, loop)
        roles = {name: role(name, runtime, options, engine) for name in COMPONENTS}
        await follow(role_file, roles, held, graceful_shutdown._shutdown_started.is_set)

    program.launch_workers = launch_both
