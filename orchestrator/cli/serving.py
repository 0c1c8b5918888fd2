"""A local deployment under a terminal: progress while it starts, and a drain on Ctrl-C."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from rich.console import RenderableType

from orchestrator.backends.local.child import State
from orchestrator.backends.local.deployment import supervise
from orchestrator.backends.local.setup import Options, prepare
from orchestrator.backends.local.supervisor import Supervisor
from orchestrator.cli.terminal import Interruption, live_view, say
from orchestrator.spec.load import CheckedSpec


def _workers_on_their_way(supervisor: Supervisor) -> str:
    return "\n".join(
        f"{child.name}: {child.state} for {time.monotonic() - child.since_s:.0f} s"
        for child in supervisor.workers()
        if child.state not in (State.READY, State.GONE)
    )


def serve(
    checked: CheckedSpec,
    spec_file: Path,
    options: Options,
    work: Callable[[Supervisor], Awaitable[None]],
    view: Callable[[Supervisor], RenderableType] = _workers_on_their_way,
) -> None:
    """Start the deployment, do the work unless Ctrl-C comes first, and drain."""
    for remark in checked.remarks:
        say(remark)
    interruption = Interruption("Draining.")

    async def run() -> None:
        async with supervise(setup) as supervisor, live_view(lambda: view(supervisor)):
            if await interruption.unless_asked_to_stop(supervisor.start()):
                await interruption.unless_asked_to_stop(work(supervisor))

    with prepare(checked, spec_file, options, say) as setup:
        say(f"State and logs are in {setup.logs}")
        interruption.run(run)
