"""`trimtab up`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Engine, EnginePython, SpecFile


def up(
    spec: SpecFile,
    engine: Engine = None,
    port: Annotated[int, typer.Option(min=0, max=65_000, help="The first model's port. 0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Address to listen on. The API asks for no key.")] = "127.0.0.1",
    logs: Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for the processes' logs.")] = None,
    engine_python: EnginePython = None,
) -> None:
    """Serve on this machine until Ctrl-C."""
    import asyncio

    from orchestrator.backends.local.setup import Options
    from orchestrator.backends.local.supervisor import Supervisor
    from orchestrator.cli.serving import serve
    from orchestrator.cli.terminal import results
    from orchestrator.spec.load import load_spec

    async def announce_and_wait(supervisor: Supervisor) -> None:
        for name, model in supervisor.setup.spec.models.items():
            kind = model.engine.kind
            note = "; timing is simulated and the text is meaningless" if kind == "mock" else ""
            results.print(f"Serving {name} at {supervisor.url(name)}/v1 ({kind} engine{note})", soft_wrap=True)
        await asyncio.Event().wait()

    serve(load_spec(spec, engine), Options(host, port, logs, engine_python), announce_and_wait)
