"""Runs a model's revisions as processes: the newest, and those that it is taking over from.

A revision is pools of workers that may pair with each other, and the frontends before them.
"""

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

from orchestrator.backends.local.child import Child, Program, State, SupervisorContext
from orchestrator.backends.local.host import LOOPBACK, Needs, claim_free_port
from orchestrator.backends.local.pool import Pool, WorkerProcess, WorkerTemplate
from orchestrator.backends.local.programs import Programs
from orchestrator.backends.local.setup import ReadySpec, Setup, worker_needs
from orchestrator.backends.local.shared_cache import shard_sockets
from orchestrator.backends.upgrade import (
    STUCK,
    Deadline,
    Plan,
    ReplicaPlan,
    RevisionState,
    as_one_pool,
    given_up_message,
    plan_revisions,
    retire,
)
from orchestrator.launch.command import Command, Site
from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.identity import RevisionIdentity, live_settings, revision_identity, without_live_settings
from orchestrator.launch.worker import worker_command
from orchestrator.pools import PoolKey, Role, Serving, WorkerCounts, move_towards
from orchestrator.sizing.shape import ModelShape

LIVE, BATCH = "frontend", "batch-frontend"
_LEAVE_GATEWAY_S = 3  # for the controller to tell Envoy, before a frontend closes its port


@dataclass(frozen=True)
class Machine:
    setup: Setup
    programs: Programs
    context: SupervisorContext
    tasks: asyncio.TaskGroup


@dataclass(frozen=True)
class RevisionSpec:
    """What a spec asks of one model's processes."""

    site: Site
    python: Path
    shape: ModelShape | None
    needs: Mapping[Role, Needs]
    versions: dict[str, str]
    identity: RevisionIdentity

    @classmethod
    def of(cls, ready: ReadySpec, name: str, programs: Programs) -> "RevisionSpec":
        spec, model, records = ready.spec, ready.spec.models[name], str(programs.records_socket)
        path = str(ready.folders[name])
        site = Site(name, model, "", path, LOOPBACK, programs.discovery, spec.gateway, spec.tracing, records)
        shards = [f"unix://{socket}" for socket in shard_sockets(name, model, programs.scratch)]
        site = replace(site, sockets=f"{programs.scratch}/", shards=shards)
        needs = {role: worker_needs(ready.checked, PoolKey(name, role)) for role in model.pools.by_role()}
        python, shape = ready.pythons[model.engine.kind], ready.checked.shapes[name]
        identity = revision_identity(spec, name, {"python": python, "memory": needs, "files": path})
        return cls(site, python, shape, needs, ready.versions[name], identity)

    def frontend(self) -> Command:
        return frontend_command(replace(self.site, model=without_live_settings(self.site.model)), "", 0)


class Frontend(Child):
    def __init__(self, name: str, context: SupervisorContext, kind: str, command: Command, url: str) -> None:
        super().__init__(name, context)
        self.kind, self.command, self.url = kind, command, url
        self.has_served = False
        self.dismissed_s: float | None = None


class Revision:
    def __init__(self, revision_spec: RevisionSpec, namespace: str, prefix: str, machine: Machine) -> None:
        self.revision_spec, self.namespace, self._prefix, self._machine = revision_spec, namespace, prefix, machine
        self.frontends: list[Frontend] = []
        self.pools: dict[Role, Pool] = {}
        model = revision_spec.site.model
        for role, needs in revision_spec.needs.items():
            template = WorkerTemplate(
                name=f"{prefix}{'worker' if model.role_change else role}",
                role=role,
                role_files=machine.programs.scratch if model.role_change else None,
                needs=needs,
                has_cache=bool(model.cache_of(role)),
                loses_cache=role.prefills and not model.shared_cache,
                program=partial(self._worker, role),
            )
            self.pools[role] = Pool(
                template, machine.setup.host, machine.programs.probes, machine.context, machine.tasks
            )

    @property
    def site(self) -> Site:
        settings = self._machine.programs.scratch / f"{self.namespace}.json"
        return replace(self.revision_spec.site, namespace=self.namespace, settings=str(settings))

    def adopt(self, revision_spec: RevisionSpec) -> None:
        """One that asks for the same workers, which take up its live settings."""
        self.revision_spec = revision_spec
        Path(str(self.site.settings)).write_text(json.dumps(live_settings(revision_spec.site.model)))

    def workers(self) -> list[WorkerProcess]:
        return [worker for pool in self.pools.values() for worker in pool.workers]

    def gpus(self) -> dict[str, int]:
        """For each worker."""
        return {role: pool.gpus for role, pool in self.revision_spec.site.model.pools.by_role().items()}

    def urls(self, kind: str) -> list[str]:
        return [one.url for one in self.frontends if one.kind == kind and one.has_served and not one.dismissed_s]

    def state(self, wanted: Mapping[Role, int]) -> RevisionState:
        seen = Counter(
            State.DRAINING if one.dismissed_s else State.READY if one.has_served else State.STARTING
            for one in self.frontends
        )
        is_up = bool(seen[State.READY] and not seen[State.STARTING])
        frontends = WorkerCounts(int(is_up), int(bool(seen[State.STARTING])), 0, seen[State.DRAINING])
        pools = self.revision_spec.site.model.pools.by_role()
        return RevisionState(
            frontends,
            {role: pool.counts() for role, pool in self.pools.items()},
            self.gpus(),
            {role: wanted.get(role, self.pools[role].counts().desired or 1) for role in pools},
            {role: pool.min for role, pool in pools.items()},
        )

    async def follow(self, plan: ReplicaPlan) -> None:
        for kind in (LIVE, BATCH):
            self._keep_frontend(kind, bool(plan.frontends and (kind == LIVE or self.revision_spec.site.model.batch)))
        counts = {role: pool.counts() for role, pool in self.pools.items()}
        sizes = {role: plan.pools[role] for role in self.pools}
        if self.site.model.role_change and (move := move_towards(sizes, counts)):
            await self.pools[move.source].hand_over(move, self.pools[move.target])
        for role, pool in self.pools.items():
            await pool.resize(plan.pools[role])

    def _keep_frontend(self, kind: str, is_wanted: bool) -> None:
        """One that is out of date leaves once its successor serves."""
        command, found = self.revision_spec.frontend(), [one for one in self.frontends if one.kind == kind]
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
        context = self._machine.context
        frontend = Frontend(context.free_name(names), context, kind, command, f"https://{LOOPBACK}:{port}")
        placed = frontend_command(site, LOOPBACK, port, tls=programs.frontend_identity)
        program = programs.in_engine(self.revision_spec.python, lambda: self.site, placed, frontend.url)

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
                claims.callback(context.changed)
                claims.callback(self.frontends.remove, frontend)
                await frontend.run(replace(program, is_ready=is_ready))

        self.frontends.append(frontend)
        self._machine.tasks.create_task(run())

    def _worker(self, role: Role, worker: WorkerProcess, devices: list[str]) -> Program:
        assert worker.ports
        role_file = str(self._machine.programs.scratch / f"{worker.name}.role")
        command = worker_command(self.site, role, worker.ports, self.revision_spec.shape, role_file)
        return self._machine.programs.in_engine(
            self.revision_spec.python, lambda: self.site, command, worker.url, devices
        )


class Revisions:
    def __init__(self, index: int, prefix: str, machine: Machine) -> None:
        self.all: list[Revision] = []
        self.newest: Revision | None = None  # None once the model has left the spec
        self.first_startup_s: float | None = None
        self._prefix, self._machine = prefix, machine
        self._plan: Plan | None = None  # of the last pass
        self._namespaces = (f"trimtab{index}{f'r{number}' if number else ''}" for number in itertools.count())
        self._wanted: dict[Role, int] = {}

    def adopt(self, revision_spec: RevisionSpec) -> None:
        """Going back to workers that still run keeps them."""
        self.newest = next((one for one in self.all if one.revision_spec.identity == revision_spec.identity), None)
        if not self.newest:
            self.all.append(Revision(revision_spec, next(self._namespaces), self._prefix, self._machine))
            self.newest = self.all[-1]
        self.newest.adopt(revision_spec)
        pools = revision_spec.site.model.pools.by_role()
        self._wanted = {role: self._wanted.get(role, pool.initial_size) for role, pool in pools.items()}

    def gpus(self) -> int:
        return sum(pool.counts().running * one.gpus()[role] for one in self.all for role, pool in one.pools.items())

    def serving(self) -> Serving:
        assert self.newest
        groups = {role: [one.pools[role] for one in self.all if role in one.pools] for role in self.newest.pools}
        counts = {role: pool.counts() for role, pool in self.newest.pools.items()}
        if len(self.all) > 1 or any(counts[role].desired != size for role, size in self._wanted.items()):
            counts = {role: as_one_pool([p.counts() for p in groups[role]], self._wanted[role]) for role in groups}
        workers = {role: [worker for pool in pools for worker in pool.ready()] for role, pools in groups.items()}
        live, batch = ([url for one in self.all for url in one.urls(kind)] for kind in (LIVE, BATCH))
        namespaces, names = [one.namespace for one in self.all], self.newest.site.served_names
        revision_spec = self.newest.revision_spec
        context = revision_spec.shape.context_tokens if revision_spec.shape else None
        return Serving(
            namespaces, live, counts, workers, names, batch, self.first_startup_s, revision_spec.versions, context
        )

    def problem(self, name: str) -> str | None:
        if self._plan and self._plan.attempt and self._plan.attempt.given_up_for:
            return given_up_message(name, self._plan.attempt.given_up_for)
        cause = len(self.all) > 1 and (STUCK if self._plan and self._plan.is_stuck else self._failure())
        return f"The old pools of {name} go on serving: {cause}" if cause else None

    async def resize(self, wanted: Mapping[Role, int], free_gpus: float, deadline: Deadline) -> float:
        """Returns the GPUs that are still free."""
        self._wanted = {role: wanted.get(role, size) for role, size in self._wanted.items()}
        self.all = [one for one in self.all if one is self.newest or one.workers() or one.frontends]
        olds = [one for one in self.all if one is not self.newest]
        states = [old.state(self._wanted) for old in olds]
        old_plans = [retire(state) for state in states]
        if self.newest:
            deadline = replace(deadline, attempt=self._plan.attempt if self._plan else None, failure=self._failure())
            self._plan = plan_revisions(self.newest.state(self._wanted), states, 1, free_gpus, deadline)
            old_plans, free_gpus = self._plan.old, self._plan.free_gpus
            await self.newest.follow(self._plan.new)
        for old, plan in zip(olds, old_plans, strict=True):
            await old.follow(plan)
        return free_gpus

    def _failure(self) -> str | None:
        children = [*self.newest.workers(), *self.newest.frontends] if self.newest else []
        return next(filter(None, (child.failure for child in children)), None)
