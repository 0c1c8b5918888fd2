"""One revision of a model: pools of workers that may pair with each other, and the frontends before them."""

import asyncio
import itertools
import json
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.backends.local.child import Child, Program, State, Surroundings
from orchestrator.backends.local.host import LOOPBACK, Needs, claim_free_port
from orchestrator.backends.local.pool import Pool, Recipe, WorkerProcess
from orchestrator.backends.local.preflight import worker_needs
from orchestrator.backends.local.programs import Programs
from orchestrator.backends.local.setup import ReadySpec, Setup
from orchestrator.backends.upgrade import ReplicaPlan, RevisionState
from orchestrator.launch.command import Command, Site
from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.identity import Values, live_settings, revision_values, without_live_settings
from orchestrator.launch.worker import worker_command
from orchestrator.pools import PoolKey, Role, WorkerCounts
from orchestrator.spec.shape import ModelShape

LIVE, BATCH = "frontend", "batch-frontend"
_LEAVE_GATEWAY_S = 3  # for the controller to tell Envoy, before a frontend closes its port


@dataclass(frozen=True)
class Machine:
    setup: Setup
    programs: Programs
    surroundings: Surroundings
    tasks: asyncio.TaskGroup


@dataclass(frozen=True)
class Blueprint:
    """What a spec asks of one model's processes."""

    site: Site
    python: Path
    shape: ModelShape | None
    needs: Mapping[Role, Needs]
    versions: dict[str, str]
    values: Values  # that make a revision

    @classmethod
    def of(cls, ready: ReadySpec, name: str, programs: Programs) -> "Blueprint":
        spec, model, records = ready.spec, ready.spec.models[name], str(programs.records_socket)
        path = str(ready.folders[name])
        site = Site(name, model, "", path, LOOPBACK, programs.discovery, spec.gateway, spec.tracing, records)
        site = replace(site, sockets=f"{programs.scratch}/")
        needs = {role: worker_needs(ready.checked, PoolKey(name, role)) for role in model.pools.by_role()}
        python, shape = ready.pythons[model.engine.kind], ready.checked.shapes[name]
        return cls(site, python, shape, needs, ready.versions[name], revision_values(spec, name))

    def workers(self) -> object:
        """Equal for two blueprints whose workers can stand in for each other."""
        return self.python, self.needs, self.site.model_path, self.values

    def frontend(self) -> Command:
        return frontend_command(replace(self.site, model=without_live_settings(self.site.model)), "", 0)


class Frontend(Child):
    def __init__(self, name: str, surroundings: Surroundings, kind: str, command: Command, url: str) -> None:
        super().__init__(name, surroundings)
        self.kind, self.command, self.url = kind, command, url
        self.has_served = False
        self.dismissed_s: float | None = None


class Revision:
    def __init__(self, blueprint: Blueprint, namespace: str, prefix: str, machine: Machine) -> None:
        self.blueprint, self.namespace, self._prefix, self._machine = blueprint, namespace, prefix, machine
        self.frontends: list[Frontend] = []
        self.pools: dict[Role, Pool] = {}
        for role, needs in blueprint.needs.items():
            has_cache = bool(blueprint.site.model.cache_of(role))
            recipe = Recipe(f"{prefix}{role}", needs, has_cache, partial(self._worker, role))
            self.pools[role] = Pool(
                recipe, machine.setup.host, machine.programs.probes, machine.surroundings, machine.tasks
            )

    @property
    def site(self) -> Site:
        settings = self._machine.programs.scratch / f"{self.namespace}.json"
        return replace(self.blueprint.site, namespace=self.namespace, settings=str(settings))

    def adopt(self, blueprint: Blueprint) -> None:
        """One that asks for the same workers, which take up its live settings."""
        self.blueprint = blueprint
        Path(str(self.site.settings)).write_text(json.dumps(live_settings(blueprint.site.model)))

    def workers(self) -> list[WorkerProcess]:
        return [worker for pool in self.pools.values() for worker in pool.workers]

    def gpus(self) -> dict[str, int]:
        """For each worker."""
        return {role: pool.gpus for role, pool in self.blueprint.site.model.pools.by_role().items()}

    def urls(self, kind: str) -> list[str]:
        return [one.url for one in self.frontends if one.kind == kind and one.has_served and not one.dismissed_s]

    def state(self, wanted: Mapping[Role, int]) -> RevisionState:
        seen = Counter(
            State.DRAINING if one.dismissed_s else State.READY if one.has_served else State.STARTING
            for one in self.frontends
        )
        is_up = bool(seen[State.READY] and not seen[State.STARTING])
        frontends = WorkerCounts(int(is_up), int(bool(seen[State.STARTING])), 0, seen[State.DRAINING])
        pools = self.blueprint.site.model.pools.by_role()
        return RevisionState(
            frontends,
            {role: pool.counts() for role, pool in self.pools.items()},
            self.gpus(),
            {role: max(wanted.get(role, self.pools[role].counts().desired), 1) for role in pools},
            {role: pool.min for role, pool in pools.items()},
        )

    async def follow(self, plan: ReplicaPlan) -> None:
        for kind in (LIVE, BATCH):
            self._keep_frontend(kind, bool(plan.frontends and (kind == LIVE or self.blueprint.site.model.batch)))
        for role, pool in self.pools.items():
            await pool.resize(plan.pools[role])

    def _keep_frontend(self, kind: str, is_wanted: bool) -> None:
        """One that is out of date leaves once its successor serves."""
        command, found = self.blueprint.frontend(), [one for one in self.frontends if one.kind == kind]
        staying = [one for one in found if not one.dismissed_s and is_wanted]
        current = [one for one in staying if one.command == command]
        if is_wanted and not current:
            self._start_frontend(kind, command)
        elif any(one.has_served for one in current):
            staying = current
        for one in (one for one in found if one not in staying):
            one.dismissed_s = one.dismissed_s or time.monotonic()
            if time.monotonic() - one.dismissed_s > _LEAVE_GATEWAY_S:
                one.drain()

    def _start_frontend(self, kind: str, command: Command) -> None:
        programs, site, claims = self._machine.programs, self.site, ExitStack()
        port = claim_free_port(claims)
        names = (f"{self._prefix}{kind}{f'-{slot}' if slot else ''}" for slot in itertools.count())
        surroundings = self._machine.surroundings
        frontend = Frontend(surroundings.free_name(names), surroundings, kind, command, f"https://{LOOPBACK}:{port}")
        placed = frontend_command(site, LOOPBACK, port, tls=programs.frontend_identity)
        program = programs.in_engine(self.blueprint.python, lambda: self.site, placed, frontend.url)

        async def is_ready() -> bool:
            """A frontend is healthy before it has found the workers."""
            has_workers = all(pool.counts().ready for pool in self.pools.values())
            may_be_empty = frontend.has_served or (site.model.scales_to_zero and not has_workers)
            if not await program.is_ready():
                return False
            if may_be_empty or await programs.probes.serves(frontend.url, site.served_names):
                frontend.has_served = True
            return frontend.has_served

        async def run() -> None:
            with claims:
                claims.callback(surroundings.changed)
                claims.callback(self.frontends.remove, frontend)
                await frontend.run(replace(program, is_ready=is_ready))

        self.frontends.append(frontend)
        self._machine.tasks.create_task(run())

    def _worker(self, role: Role, worker: WorkerProcess, devices: list[str]) -> Program:
        assert worker.ports
        command = worker_command(self.site, role, worker.ports, self.blueprint.shape)
        return self._machine.programs.in_engine(self.blueprint.python, lambda: self.site, command, worker.url, devices)
