"""Runs the Valkey servers of the models' shared caches. They outlive workers and revisions."""

import asyncio
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

from cache.shared import server_memory, valkey_arguments
from orchestrator.backends.local.child import Child, Program, SupervisorContext
from orchestrator.backends.local.host import Host, Needs
from orchestrator.errors import TrimtabError
from orchestrator.launch.identity import digest_of
from orchestrator.spec.model import Model, Spec

_PROGRAM = "valkey-server"
_ANSWER_S = _EXIT_S = 5


def shard_sockets(name: str, model: Model, scratch: Path) -> list[Path]:
    """Only this user can open `scratch`, so they need no password."""
    return [scratch / f"valkey-{digest_of(name, 8)}-{index}.sock" for index in range(len(model.shard_sizes))]


def shards_memory(spec: Spec) -> int:
    return sum(server_memory(size) for model in spec.models.values() for size in model.shard_sizes)


def check_valkey(name: str, model: Model) -> None:
    if model.shard_sizes and not shutil.which(_PROGRAM):
        raise TrimtabError(
            f"models.{name}.cache.shared: `{_PROGRAM}` is not on PATH. Install it with `apt install {_PROGRAM}` or "
            f"`conda install -c conda-forge {_PROGRAM}`, or give a `url` or a `path`."
        )


class Shards:
    def __init__(self, scratch: Path, host: Host, context: SupervisorContext, tasks: asyncio.TaskGroup) -> None:
        self._scratch, self._host, self._context, self._tasks = scratch, host, context, tasks
        self._running: dict[Path, tuple[Child, int]] = {}  # by socket, with its size

    def children(self) -> list[Child]:
        return [child for child, _ in self._running.values()]

    def follow(self, spec: Spec) -> None:
        """One whose size has changed starts again, empty."""
        wanted = {
            socket: size
            for name, model in spec.models.items()
            for socket, size in zip(shard_sockets(name, model, self._scratch), model.shard_sizes, strict=True)
        }
        for socket, (child, size) in self._running.items():
            if wanted.get(socket) != size:
                child.drain()
        for socket in sorted(wanted.keys() - self._running.keys()):
            names = (f"shared-cache-{slot}" for slot in range(len(self._running) + 1))
            self._running[socket] = Child(self._context.free_name(names), self._context), wanted[socket]
            self._tasks.create_task(self._run(socket, *self._running[socket]))

    async def _run(self, socket: Path, child: Child, size: int) -> None:
        async def answers() -> bool:
            try:
                async with asyncio.timeout(_ANSWER_S):
                    reader, writer = await asyncio.open_unix_connection(socket)
                    with closing(writer):
                        writer.write(b"PING\r\n")
                        return bool(await reader.readline())
            except OSError:
                return False

        argv = [_PROGRAM, "--port", "0", "--unixsocket", str(socket), "--dir", str(self._scratch)]
        with ExitStack() as claims:
            claims.callback(self._context.changed)
            claims.callback(self._running.pop, socket)
            while self._host.claim(Needs(server_memory(size), 0), claims) is None:
                if not await child.wait_unless_leaving(1):
                    return
            await child.run(Program([*argv, *valkey_arguments(size)], os.environ, answers, lambda: _EXIT_S, answers))
