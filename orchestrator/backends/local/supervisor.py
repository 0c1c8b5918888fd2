"""The parent of a deployment's processes. It decides nothing: its child, the controller, tells it the sizes."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from orchestrator.backends.base import ObservedState
from orchestrator.backends.local.child import Child, State, Surroundings
from orchestrator.backends.local.host import LOOPBACK
from orchestrator.backends.local.memory import Memory
from orchestrator.backends.local.pool import Pool, Recipe, WorkerProcess
from orchestrator.backends.local.preflight import worker_needs
from orchestrator.backends.local.programs import Programs
from orchestrator.backends.local.reaper import Reaper
from orchestrator.backends.local.setup import Setup
from orchestrator.backends.probes import Probes
from orchestrator.launch.command import Site
from orchestrator.pools import PoolKey, Serving
from orchestrator.scaling.decision import Decision
from orchestrator.timeline import EventRecorder
from orchestrator.worker.addresses import http_url

_POLL_S = 0.1


class _Frontend(Child):
    def __init__(self, name: str, surroundings: Surroundings, site: Site, host: str, port: int) -> None:
        super().__init__(name, surroundings)
        self.site, self.host, self.port, self.url = site, host, port, http_url(host, port)


class Supervisor:
    def __init__(
        self, setup: Setup, programs: Programs, probes: Probes, reaper: Reaper, tasks: asyncio.TaskGroup
    ) -> None:
        self.setup = setup
        self.pools: dict[PoolKey, Pool] = {}
        self._programs, self._probes, self._tasks = programs, probes, tasks
        self._surroundings = Surroundings(setup.logs, reaper, setup.say, self._record_change, asyncio.Event())
        self._sites: dict[str, Site] = {}
        self._frontends: list[_Frontend] = []
        self._controller = Child("controller", self._surroundings)
        self._gateways = [Child("gateway", self._surroundings)] if setup.envoy else []
        self.recorder = EventRecorder({key: pool.initial_size for key, pool in setup.spec.pools()})  # monotonic clock
        self._stopping = False
        self._stored: str | None = None
        self._memory, self._first_startup_s = Memory(setup.logs), dict[str, float]()
        self._gpu_seconds, self._gpus, self._counted_s = 0.0, 0, time.monotonic()
        for index, name in enumerate(setup.spec.models):
            self._add_model(index, name)

    def _add_model(self, index: int, name: str) -> None:
        setup, model = self.setup, self.setup.spec.models[name]
        path, discovery = str(setup.folders[name]), self._programs.discovery
        site = self._sites[name] = Site(name, model, f"trimtab{index}", path, LOOPBACK, discovery, setup.spec.gateway)
        prefix = f"{re.sub(r'[^A-Za-z0-9.-]', '_', name)}-{index}-" if len(setup.spec.models) > 1 else ""
        host = LOOPBACK if setup.envoy else setup.listen_host
        for label, ports in (("frontend", setup.ports), ("batch-frontend", setup.batch_ports)):
            if name in ports:
                self._frontends.append(_Frontend(f"{prefix}{label}", self._surroundings, site, host, ports[name]))
        for role in model.pools.by_role():
            key = PoolKey(name, role)
            program = partial(self._programs.worker, site, role, setup.checked.shapes[name])
            recipe = Recipe(f"{prefix}{role}", worker_needs(setup.checked, key), bool(model.cache_of(role)), program)
            self.pools[key] = Pool(recipe, setup.host, self._probes, self._surroundings, self._tasks)

    @property
    def url(self) -> str:
        return http_url(self.setup.listen_host, self.setup.port)

    def children(self) -> list[Child]:
        return [self._controller, *self._gateways, *self._frontends, *self._workers()]

    def gpu_hours(self) -> float:
        return (self._gpu_seconds + self._gpus * (time.monotonic() - self._counted_s)) / 3600

    async def start(self) -> None:
        """Returns once every model answers."""
        for frontend in self._frontends:
            self._tasks.create_task(
                frontend.run(self._programs.frontend(frontend.site, frontend.host, frontend.port, frontend.url))
            )
        began_s = time.monotonic()
        for key, pool in self.setup.spec.pools():
            await self.pools[key].resize(pool.initial_size)
        await _until(lambda: all(child.state is State.READY for child in [*self._frontends, *self._workers()]))
        self._first_startup_s = {
            key.model: max(worker.since_s for worker in pool.workers) - began_s
            for key, pool in self.pools.items()
            if pool.workers
        }
        for frontend in self._frontends:
            is_awake = all(pool.initial_size for pool in frontend.site.model.pools.by_role().values())
            while is_awake and not await self._probes.lists_models(frontend.url, frontend.site.served_names):
                await asyncio.sleep(_POLL_S)
        self.recorder.begin(time.monotonic())
        self._tasks.create_task(self._controller.run(self._programs.controller(self.setup)))
        for gateway in self._gateways:
            assert self.setup.envoy
            self._tasks.create_task(gateway.run(self._programs.gateway(self.setup.envoy, self.url)))
        await _until(lambda: all(child.state is State.READY for child in [self._controller, *self._gateways]))
        self._surroundings.serving.set()

    async def stop(self) -> None:
        """Frontends go first: the requests that they still hold need workers, and the gateway."""
        self._stopping = True
        await _drain([self._controller, *self._frontends])
        await _drain([*self._gateways, *self._workers()])

    async def look(self) -> ObservedState:
        fleet = {}
        for name, site in self._sites.items():
            pools = {key.role: pool for key, pool in self.pools.items() if key.model == name}
            counts = {role: pool.counts() for role, pool in pools.items()}
            live, *batch = (frontend.url for frontend in self._frontends if frontend.site is site)
            workers = {role: pool.ready() for role, pool in pools.items()}
            fleet[name] = Serving(
                [site.namespace], [live], counts, workers, site.served_names, batch, self._first_startup_s.get(name)
            )
        return ObservedState(self.setup.spec, fleet, self._stored)

    async def resize(self, decision: Decision) -> None:
        if self._stopping:
            return
        self.recorder.counted(time.monotonic(), {key: pool.counts().ready for key, pool in self.pools.items()})
        self.recorder.decided(time.monotonic(), decision)
        for key, pool in decision.items():
            await self.pools[key].resize(pool.desired)

    async def store(self, state: str) -> None:
        self._stored = state

    async def remember(self, name: str, text: str) -> None:
        self._memory.remember(name, text)

    async def recall(self, name: str) -> str | None:
        return self._memory.recall(name)

    async def announce(self, text: str, *, is_warning: bool) -> None:
        self.setup.say(text)

    def _workers(self) -> list[WorkerProcess]:
        return [worker for pool in self.pools.values() for worker in pool.workers]

    def _record_change(self) -> None:
        self._gpu_seconds, self._counted_s = self.gpu_hours() * 3600, time.monotonic()
        self._gpus = sum(self.pools[key].counts().running * pool.gpus for key, pool in self.setup.spec.pools())
        ports = {worker.name: asdict(worker.ports) for worker in self._workers() if worker.ports}
        processes = {
            child.name: {"state": child.state, "pid": child.pid, "ports": ports.get(child.name, {})}
            for child in self.children()
        }
        draft = self.setup.logs / ".processes.json"
        with suppress(OSError):  # a full disk must not end the serving
            draft.write_text(json.dumps({"processes": processes}, indent=1))
            draft.replace(self.setup.logs / "processes.json")


async def _drain(children: Sequence[Child]) -> None:
    for child in children:
        child.drain()
    await _until(lambda: all(child.state is State.GONE for child in children))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_S)
