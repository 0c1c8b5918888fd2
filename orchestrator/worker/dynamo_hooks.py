"""Runs Dynamo's programs with a shutdown that drains. Every use of their private parts is here."""

import asyncio
import functools
import sys
from typing import Any

from .drain import Drain


def run_frontend() -> None:
    from dynamo.frontend.main import main

    main()


def run_vllm(drain: Drain) -> None:
    """Left alone, Dynamo aborts running requests five seconds after SIGTERM."""
    from dynamo.common.utils import graceful_shutdown
    from dynamo.vllm import main as program

    graceful_shutdown._DEFAULT_DRAIN_TIMEOUT_SECS = drain.timeout_s
    program.install_signal_handlers = functools.partial(program.install_signal_handlers, drain_callback=drain.wait)
    program.main()


def run_mocker(drain: Drain) -> None:
    """Left alone, the mocker refuses requests before the routers know that it is leaving."""
    from dynamo.common.utils import graceful_shutdown
    from dynamo.mocker import main as program

    path = next(word for word in sys.argv if word.startswith("--endpoint=")).partition("=")[2]

    async def leave(runtimes: list[Any]) -> None:
        await asyncio.gather(
            *(
                graceful_shutdown.graceful_shutdown_with_discovery(
                    runtime, [runtime.endpoint(path)], drain_callback=drain.wait
                )
                for runtime in runtimes
            )
        )

    graceful_shutdown._DEFAULT_DRAIN_TIMEOUT_SECS = drain.timeout_s
    program.graceful_shutdown = leave
    program.main()
