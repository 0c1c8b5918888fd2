"""One model's revisions: the newest, and those that it is taking over from."""

import itertools
from collections.abc import Mapping

from orchestrator.backends.local.revision import BATCH, LIVE, Blueprint, Machine, Revision
from orchestrator.backends.upgrade import STUCK, ReplicaPlan, as_one_pool, next_step, retire
from orchestrator.pools import Role, Serving


class Revisions:
    def __init__(self, index: int, prefix: str, machine: Machine) -> None:
        self.all: list[Revision] = []
        self.newest: Revision | None = None  # None once the model has left the spec
        self.first_startup_s: float | None = None
        self._prefix, self._machine, self._is_stuck = prefix, machine, False
        self._namespaces = (f"trimtab{index}{f'r{number}' if number else ''}" for number in itertools.count())
        self._wanted: dict[Role, int] = {}

    def adopt(self, blueprint: Blueprint) -> None:
        """Going back to workers that still run keeps them."""
        self.newest = next((one for one in self.all if one.blueprint.workers() == blueprint.workers()), None)
        if not self.newest:
            self.all.append(Revision(blueprint, next(self._namespaces), self._prefix, self._machine))
            self.newest = self.all[-1]
        self.newest.adopt(blueprint)
        pools = blueprint.site.model.pools.by_role()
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
        blueprint = self.newest.blueprint
        context = blueprint.shape.context_tokens if blueprint.shape else None
        return Serving(
            namespaces, live, counts, workers, names, batch, self.first_startup_s, blueprint.versions, context
        )

    def problem(self) -> str | None:
        if self.newest and len(self.all) > 1:
            failures = (child.failure for child in [*self.newest.workers(), *self.newest.frontends])
            return STUCK if self._is_stuck else next(filter(None, failures), None)
        return None

    async def resize(self, wanted: Mapping[Role, int], free_gpus: float) -> float:
        """Returns the GPUs that are still free."""
        self._wanted = {role: wanted.get(role, size) for role, size in self._wanted.items()}
        self.all = [one for one in self.all if one is self.newest or one.workers() or one.frontends]
        olds = [one for one in self.all if one is not self.newest]
        states = [old.state(self._wanted) for old in olds]
        plans = [retire(state) for state in states]
        if self.newest and olds:
            step = next_step(self.newest.state(self._wanted), states, 1, free_gpus)
            await self.newest.follow(step.new)
            plans, free_gpus, self._is_stuck = step.old, step.free_gpus, step.is_stuck
        elif self.newest:
            await self.newest.follow(ReplicaPlan(1, {role.value: size for role, size in self._wanted.items()}))
        for old, plan in zip(olds, plans, strict=True):
            await old.follow(plan)
        return free_gpus
