"""The parent of a deployment's processes. It decides nothing: its child, the controller, tells it the sizes."""

import asyncio
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict

import aiohttp

from orchestrator.backends.base import ObservedState
from orchestrator.backends.key_text import KeyFile
from orchestrator.backends.local.child import Child, State, SupervisorContext
from orchestrator.backends.local.pool import WorkerProcess
from orchestrator.backends.local.programs import Programs
from orchestrator.backends.local.reaper import Reaper
from orchestrator.backends.local.revisions import Frontend, Machine, Revisions, RevisionSpec
from orchestrator.backends.local.setup import ReadySpec, Setup
from orchestrator.backends.local.shared_cache import Shards
from orchestrator.backends.upgrade import Deadline
from orchestrator.errors import TrimtabError
from orchestrator.launch.identity import digest_of
from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.scaling.decision import Decision
from orchestrator.scaling.timeline import EventRecorder
from orchestrator.shared.addresses import http_url, reachable

_POLL_S = 0.1
_LAST_REPORTS_S = 300  # for a backlog that is being stored


class Supervisor:
    def __init__(self, setup: Setup, programs: Programs, reaper: Reaper, tasks: asyncio.TaskGroup) -> None:
        self.setup, self.programs, self.spec = setup, programs, setup.first.spec
        self.spec_problem: str | None = None
        self.models: dict[str, Revisions] = {}
        context = SupervisorContext(
            setup.logs, reaper, setup.say, self._record_change, self._free_name, asyncio.Event()
        )
        self._machine = Machine(setup, programs, context, tasks)
        self._controller = Child("controller", context)
        self._gateway, self._sidecar = Child("gateway", context), Child("sidecar", context)
        self._keys, self._shards = KeyFile(), Shards(programs.scratch, setup.host, context, tasks)
        self.recorder = EventRecorder({key: pool.initial_size for key, pool in self.spec.pools()})  # monotonic clock
        self._stopping = False
        self._gpu_seconds, self._gpus, self._counted_s = 0.0, 0, time.monotonic()
        self.adopt(setup.first)

    def adopt(self, ready: ReadySpec) -> None:
        """The processes follow at the controller's next tick."""
        self.spec, self._spec_digest = ready.spec, digest_of(ready.spec.to_json(), 16)
        self._keys.follow(self.spec.gateway.keys_file)
        for name in self.models.keys() - self.spec.models.keys():
            self.models[name].newest = None
        for name in self.spec.models:
            if name not in self.models:
                index = len(self.models)
                prefix = f"{re.sub(r'[^A-Za-z0-9.-]', '_', name)}-{index}-" if len(self.spec.models) > 1 else ""
                self.models[name] = Revisions(index, prefix, self._machine)
            self.models[name].adopt(RevisionSpec.of(ready, name, self.programs))

    @property
    def url(self) -> str:
        return http_url(self.setup.options.host, self.setup.options.port)

    @property
    def _own_url(self) -> str:
        return http_url(reachable(self.setup.options.host), self.setup.options.port)

    def workers(self) -> list[WorkerProcess]:
        return [worker for model in self.models.values() for revision in model.all for worker in revision.workers()]

    def counts(self) -> dict[PoolKey, WorkerCounts]:
        pools = {name: self.models[name].serving().pools for name in self.spec.models}
        return {key: pools[key.model][key.role] for key, _ in self.spec.pools()}

    def gpu_hours(self) -> float:
        return (self._gpu_seconds + self._gpus * (time.monotonic() - self._counted_s)) / 3600

    async def start(self) -> None:
        """Returns once every model answers."""
        began_s, tasks = time.monotonic(), self._machine.tasks
        controller = self.programs.controller(self.setup.options, self.setup.logs, time.time())
        await self._resize({})
        first = [*self._shards.children(), *self._frontends(), *self.workers()]
        await _until(lambda: all(child.state is State.READY for child in first))
        for model in self.models.values():
            model.first_startup_s = max((worker.since_s - began_s for worker in model.all[0].workers()), default=None)
        self.recorder.begin(time.monotonic())
        tasks.create_task(self._controller.run(controller))
        tasks.create_task(self._sidecar.run(self.programs.sidecar()))
        tasks.create_task(self._gateway.run(self.programs.gateway(self.setup.envoy, self._own_url)))
        await _until(lambda: self._controller.state is self._sidecar.state is self._gateway.state is State.READY)
        self._machine.context.serving.set()

    async def stop(self) -> None:
        """Frontends go first: the requests that they still hold need the others, and are yet to be counted."""
        self._stopping = True
        await _drain(self._frontends())
        await _drain(self.workers())
        await _drain([self._gateway, *self._shards.children()])
        loss = ""
        with suppress(aiohttp.ClientError, TimeoutError):  # it never started, or the next start shows its loss as a gap
            _, loss = await self.programs.ask_sidecar("/loss", _LAST_REPORTS_S)
        await _drain([self._sidecar, self._controller] if loss else [self._sidecar])
        await _drain([self._controller])
        if loss:
            raise TrimtabError(loss)

    async def look(self) -> ObservedState:
        fleet = {name: self.models[name].serving() for name in self.spec.models}
        self._keys.follow(self.spec.gateway.keys_file)
        found = {"spec": self.spec_problem, "keys": self._keys.problem}
        problems = {about: problem for about, problem in found.items() if problem}
        for name in fleet:
            if problem := self.models[name].problem(name):
                problems[f"upgrade of {name}"] = problem
        gateways = {self._gateway.name: self._own_url} if self._gateway.state is State.READY else {}
        return ObservedState(self.spec, fleet, problems, gateways=gateways, keys=self._keys.text)

    async def resize(self, decision: Decision) -> None:
        self.recorder.counted(time.monotonic(), {key: counts.ready for key, counts in self.counts().items()})
        if not self._stopping:
            changing_roles = [name for name, model in self.spec.models.items() if model.role_change]
            self.recorder.decided(time.monotonic(), decision, changing_roles)
            await self._resize(decision)

    async def announce(self, text: str, *, is_warning: bool) -> None:
        if not self._stopping:
            self.setup.say(text)

    async def _resize(self, decision: Decision) -> None:
        self._shards.follow(self.spec)
        free_gpus = (self.spec.gpu_budget or math.inf) - sum(model.gpus() for model in self.models.values())
        deadline = Deadline(self._spec_digest, self.spec.kubernetes.time_to_serve, time.monotonic())
        for name, model in list(self.models.items()):
            wanted = {key.role: pool.desired for key, pool in decision.items() if key.model == name}
            free_gpus = await model.resize(wanted, free_gpus, deadline)

    def _frontends(self) -> list[Frontend]:
        return [one for model in self.models.values() for revision in model.all for one in revision.frontends]

    def _children(self) -> list[Child]:
        singles = [self._controller, self._gateway, self._sidecar]
        return [*singles, *self._shards.children(), *self._frontends(), *self.workers()]

    def _free_name(self, names: Iterable[str]) -> str:
        taken = {child.name for child in self._children()}
        return next(name for name in names if name not in taken)

    def _record_change(self) -> None:
        self._gpu_seconds, self._counted_s = self.gpu_hours() * 3600, time.monotonic()
        self._gpus = sum(model.gpus() for model in self.models.values())
        ports = {worker.name: asdict(worker.ports) for worker in self.workers() if worker.ports}
        processes: dict[str, dict[str, object]] = {
            child.name: {"state": child.state, "pid": child.pid, "ports": ports.get(child.name, {})}
            for child in self._children()
        }
        for worker in self.workers():
            processes[worker.name]["role"] = worker.pool.template.role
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
