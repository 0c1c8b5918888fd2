"""Runs Dynamo's programs so that they drain, and end if they hang. The parts that it changes are private."""

import argparse
import asyncio
import functools
import os
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from orchestrator.shared.addresses import http_url

from .lifecycle import Heartbeat, first_tokens_sent

Drain = Callable[[], Awaitable[None]]
_NEVER_S = 10.0**8  # Dynamo's limit on a drain, which has a limit of its own


def run_frontend(drain_timeout_s: Callable[[], float]) -> None:
    """Left alone, Dynamo fails the requests that have no first token yet when SIGTERM comes."""
    from dynamo.frontend import main as program

    async def leave(runtime: Any) -> None:
        url, tls = http_url(argument("http-host"), argument("http-port")), None
        if authority := argument("tls-client-ca-cert-path"):
            url, tls = url.replace("http", "https", 1), ssl.create_default_context(cafile=authority)
            tls.load_cert_chain(argument("tls-cert-path"), argument("tls-key-path"))
        await first_tokens_sent(url, drain_timeout_s(), tls)
        runtime.shutdown()

    program.graceful_shutdown = leave
    program.main()


def run_vllm(drain: Drain, heartbeat: Heartbeat, role_file: Path | None) -> None:
    """Left alone, Dynamo aborts running requests five seconds after SIGTERM, and takes a hung engine for healthy."""
    from dynamo.common.utils import graceful_shutdown
    from dynamo.runtime.logging import VllmColorFormatter
    from dynamo.vllm import main as program
    from dynamo.vllm.engine_monitor import VllmEngineMonitor

    from . import admin_routes, handlers, rank_start
    from .roles import of_vllm

    async def check_health(monitor: Any) -> None:
        await monitor.engine_client.check_health()
        heartbeat.check(monitor.engine_client.is_paused)  # the engine's own loop answers this, between two steps

    handlers.install()
    admin_routes.close()
    rank_start.install()
    if role_file:
        of_vllm.install(role_file)
    VllmColorFormatter._COLORS, VllmColorFormatter._DIM, VllmColorFormatter._RESET = {}, "", ""  # no setting does this
    VllmEngineMonitor._run_health_check = check_health
    graceful_shutdown._DEFAULT_DRAIN_TIMEOUT_SECS = _NEVER_S
    program.install_signal_handlers = functools.partial(program.install_signal_handlers, drain_callback=drain)
    program.main()


def run_headless_vllm() -> None:
    """Only the processes that compute, for a leader on another node."""
    from dynamo.vllm import main as program

    program.main()


def run_mocker(drain: Drain, role_file: Path | None) -> None:
    """Left alone, the mocker refuses requests before the routers know that it is leaving, and fails long ones."""
    from dynamo.common.token_budget import TokenBudget, publish_token_budget
    from dynamo.common.utils import graceful_shutdown
    from dynamo.mocker import main as program

    from .roles import of_mocker

    path, build_runtime_config = argument("endpoint"), program.build_runtime_config
    of_its_role: list[Any] = []  # the endpoints, if that role can change
    if role_file:
        of_mocker.install(role_file, os.environ["DYN_NAMESPACE"], of_its_role)

    def with_context_limit(engine: Any) -> Any:
        block_size, config = build_runtime_config(engine)
        if config.context_length:
            publish_token_budget(config, TokenBudget(config.context_length, True, True))
        return block_size, config

    async def leave(runtimes: list[Any]) -> None:
        await asyncio.gather(
            *(
                graceful_shutdown.graceful_shutdown_with_discovery(
                    runtime, of_its_role or [runtime.endpoint(path)], drain_callback=drain
                )
                for runtime in runtimes
            )
        )

    graceful_shutdown._DEFAULT_DRAIN_TIMEOUT_SECS = _NEVER_S
    program.graceful_shutdown, program.build_runtime_config = leave, with_context_limit
    program.main()


def argument(flag: str) -> str:
    """Empty if it is not given. The last one counts, as it does for the program."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{flag}", dest="value", default="")
    return str(parser.parse_known_args()[0].value)
