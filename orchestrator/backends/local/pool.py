"""One pool of worker processes, kept at its desired size."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from orchestrator.backends.local.child import Child, Program, State, SupervisorContext
from orchestrator.backends.local.host import LOOPBACK, Host, Needs, claim_port
from orchestrator.backends.probes import Probes
from orchestrator.errors import TrimtabError
from orchestrator.launch.command import PORTS_PER_WORKER, WorkerPorts
from orchestrator.pools import Move, Role, Worker, WorkerCounts

_RETRY_ROOM_S = 0.5
_PORT_RUNS = range(10_000, 20_000 - PORTS_PER_WORKER, PORTS_PER_WORKER)  # below those that are claimed one by one


def claim_worker_ports(claims: ExitStack) -> WorkerPorts:
    """Runs never overlap, so a claim on the first port stands for them all, and saves a socket for each."""
    for first in random.sample(_PORT_RUNS, len(_PORT_RUNS)):
        with suppress(TrimtabError), ExitStack() as probes:
            for port in range(first + 1, first + PORTS_PER_WORKER):
                claim_port("0.0.0.0", port, probes)
            claim_port("0.0.0.0", first, claims)
            return WorkerPorts(*range(first, first + len(fields(WorkerPorts))))
    raise TrimtabError(f"No {PORTS_PER_WORKER} ports in a row are free from {_PORT_RUNS.start} to {_PORT_RUNS.stop}")


class WorkerProcess(Child):
    ports: WorkerPorts | None = None
    pool: "Pool"

    @property
    def url(self) -> str:
        assert self.ports
        return f"http://{LOOPBACK}:{self.ports.system}"


@dataclass(frozen=True)
class WorkerTemplate:
    name: str
    role: Role
    role_files: Path | None  # the folder from which workers read their roles, if those can change
    needs: Needs
    has_cache: bool
    loses_cache: bool  # when a worker leaves
    program: Callable[[WorkerProcess, list[str]], Program]  # for a worker that has its ports, and its devices


class Pool:
    def __init__(
        self, template: WorkerTemplate, host: Host, probes: Probes, context: SupervisorContext, tasks: asyncio.TaskGroup
    ) -> None:
        self.template = template
        self.workers: list[WorkerProcess] = []
        self._host, self._probes, self._context, self._tasks = host, probes, context, tasks

    def counts(self) -> WorkerCounts:
        states = Counter(worker.state for worker in self.workers)
        return WorkerCounts(states[State.READY], states[State.STARTING], states[State.PENDING], states[State.DRAINING])

    def ready(self) -> list[Worker]:
        return [
            Worker(
                worker.name,
                worker.url,
                f"http://{LOOPBACK}:{worker.ports.cache_stats}" if self.template.has_cache else None,
            )
            for worker in self.workers
            if worker.state is State.READY and worker.ports
        ]

    async def resize(self, desired: int) -> None:
        for _ in range(desired - self.counts().desired):
            name = self._context.free_name(f"{self.template.name}-{slot}" for slot in itertools.count())
            self._take_in(worker := WorkerProcess(name, self._context))
            self._tasks.create_task(self._run(worker))
        if (surplus := self.counts().desired - desired) > 0:
            for worker in (await self._cheapest_to_lose_first())[:surplus]:
                worker.drain()

    async def hand_over(self, move: Move, target: "Pool") -> None:
        workers = await self._cheapest_to_lose_first()
        ready = [worker for worker in workers if worker.state is State.READY]
        unready = [worker for worker in workers if worker.state in (State.PENDING, State.STARTING)]
        for worker in (*ready[: move.ready], *unready[: move.unready]):
            target._take_in(worker)
            self.workers.remove(worker)
            self._context.say(f"{worker.name} changes from {move.source} to {move.target}")
        self._context.changed()

    def _take_in(self, worker: WorkerProcess) -> None:
        if self.template.role_files:
            (draft := self.template.role_files / "role.draft").write_text(self.template.role)
            draft.replace(self.template.role_files / f"{worker.name}.role")
        worker.pool = self
        self.workers.append(worker)

    async def _cheapest_to_lose_first(self) -> list[WorkerProcess]:
        pending, starting, ready = (
            [worker for worker in reversed(self.workers) if worker.state is state]
            for state in (State.PENDING, State.STARTING, State.READY)
        )
        cost = partial(self._probes.cost_of_losing, loses_cache=self.template.loses_cache)
        losses = await asyncio.gather(*(cost(worker.url) for worker in ready))
        return [*pending, *starting, *sorted(ready, key=dict(zip(ready, losses, strict=True)).__getitem__)]

    async def _run(self, worker: WorkerProcess) -> None:
        with ExitStack() as claims:
            claims.callback(self._context.changed)
            claims.callback(lambda: worker.pool.workers.remove(worker))
            if (devices := await self._wait_for_room(worker, claims)) is not None:
                worker.ports = claim_worker_ports(claims)
                self._context.say(f"{worker.name} is starting")
                await worker.run(self.template.program(worker, devices))
                self._context.say(f"{worker.name} has left")

    async def _wait_for_room(self, worker: WorkerProcess, claims: ExitStack) -> list[str] | None:
        claim = partial(self._host.claim, self.template.needs, claims)
        if (devices := claim()) is None:
            lacks = f"{worker.name} lacks free {'GPUs or ' if self.template.needs.gpus else ''}memory on this machine"
            if not self._context.serving.is_set():
                raise TrimtabError(f"{lacks}; is another deployment running?")
            self._context.say(f"{lacks}, and waits")
        while devices is None and await worker.wait_unless_leaving(_RETRY_ROOM_S):
            devices = claim()
        return devices
