"""Observe, decide, resize: once a second, for as long as the deployment lives."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from orchestrator.backends.base import OVERRIDES, Backend, ObservedState, StateStore
from orchestrator.control.checkpoints import Checkpoints
from orchestrator.control.overrides import Overrides
from orchestrator.control.rollouts import Progress, shares_of, still_valid, with_floors
from orchestrator.control.slis import Slis, StepSample
from orchestrator.control.usage_collector import UsageCollector
from orchestrator.errors import TrimtabError
from orchestrator.gateway.tenants import Tenants
from orchestrator.gateway.waking import Waker
from orchestrator.pools import PoolKey, Serving, Worker, WorkerCounts
from orchestrator.scaling.decision import Decision, Reason
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import TICK_S, Observation
from orchestrator.scaling.policy import Policy
from orchestrator.scaling.timeline import EventRecorder
from orchestrator.signals.goal import goal_of
from orchestrator.spec.model import Spec

_SAVES_PER_TICK = 3
FeedGateway = Callable[[ObservedState, Mapping[str, Mapping[str, float]], Tenants], Mapping[str, str | None] | None]


class Signals(Protocol):
    async def observe(self, fleet: Mapping[str, Serving], spec: Spec, now_s: float) -> Observation: ...


class Clock(Protocol):
    def time(self) -> float:
        """The wall clock, for what is stored or shown."""

    def monotonic(self) -> float: ...


class Controller:
    def __init__(
        self,
        backend: Backend,
        state: StateStore,
        signals: Signals,
        waker: Waker,
        usage_collector: UsageCollector,
        feed_gateway: FeedGateway | None = None,
        clock: Clock = time,
    ) -> None:
        self.clock, self.usage_collector = clock, usage_collector
        self.observed: ObservedState | None = None
        self.observation = Observation(0, {})
        self.advice: Decision = {}  # what the policy wants
        self.decision: Decision = {}  # what is done, after overrides
        self.overrides = Overrides()
        self.slis: dict[str, Slis] = {}
        self.steps: dict[str, StepSample] = {}
        self.recorder = EventRecorder({})  # on the wall clock
        self.role_changes = Counter[PoolKey]()  # ready workers that have joined each pool from the other
        self._pools: dict[Worker, PoolKey] = {}  # of the workers that can change their role, at the last tick
        self.failure: str | None = None
        self.watched: Mapping[str, str] = {}  # problems that are looked for beside the ticks
        self.gateway_faults: list[str] = []  # likewise
        self.ticked_s = self.clock.monotonic()
        self._backend, self._state, self._signals, self._waker = backend, state, signals, waker
        self._policy = Policy(Goal({}, {}))
        self._checkpoints = Checkpoints(state, self._policy, self.recorder.history)
        self._feed_gateway, self._progress = feed_gateway, Progress(self._policy.expected_load)
        self._told: Mapping[str, str] = {}
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        try:
            while True:
                await self.reconcile()
                await asyncio.sleep(TICK_S - self.clock.monotonic() % TICK_S)
        finally:
            self._checkpoints.hurry(self._policy.state)
            await self._checkpoints.save(self.clock.monotonic())

    async def reconcile(self) -> None:
        try:
            async with self._turn:
                await self.tick()
            self.failure = None
        except TrimtabError as error:  # serving goes on, at the sizes that it has
            if self.failure != str(error):
                logging.warning(error)
            self.failure = str(error)
        self.ticked_s = self.clock.monotonic()

    async def tick(self) -> None:
        observed = await self._backend.look()
        try:
            self.overrides = await self._read_overrides(observed)
        except TrimtabError as error:  # the gateway must go on hearing of keys and frontends
            self.overrides = Overrides(is_paused=True)
            observed = replace(observed, problems={**observed.problems, "state": str(error)})
        self.usage_collector.tick(observed)
        tenants, shares = self.usage_collector.tenants, self.shares(observed)
        unfed = self._feed_gateway and self._feed_gateway(observed, shares, tenants)
        if observed.is_leader:
            await self._checkpoints.restore(observed.spec.models, self.clock.monotonic())
        else:
            self._checkpoints.forget()
        problems = {**(unfed or {}), "memory": self._checkpoints.problem, **self.usage_collector.problems}
        problems |= {**self.watched, **{fault: fault for fault in self.gateway_problems()}}
        observed = replace(observed, problems={**observed.problems, **{k: v for k, v in problems.items() if v}})
        goal = self._goal(observed)
        self._policy.retarget(goal)
        observation = await self._signals.observe(observed.fleet, observed.spec, self.clock.monotonic())
        # Rates are by the monotonic clock, but schedules and the next controller need the wall clock.
        observation = self._waker.added_to(replace(observation, time_s=self.clock.time()))
        if observed.is_leader:
            tenants.measure_rooms(observation, shares)
            observation = tenants.with_outcomes(tenants.with_waiting(observation, shares))
        self.observed, self.observation = observed, observation
        self.advice = _with_causes(self._policy.decide(observation), observed.fleet)
        self.decision = self.overrides.enforce(self.advice, self.workers(), is_advisory=observed.spec.advisory)
        if not observed.may_shrink:
            self.decision = _without_shrinking(self.decision, self.workers())
        self._waker.close_emptied(self.decision, observed)
        self.slis = {name: self.slis.get(name) or Slis() for name in observation.models}
        kept = {name: it for name, it in self.steps.items() if name in observed.fleet}
        self.steps = {name: it for name, it in kept.items() if it.revisions == observed.fleet[name].namespaces}
        for name, seen in observation.models.items():
            self.slis[name].add(seen)
            self.steps.setdefault(name, StepSample(observed.fleet[name].namespaces)).add(seen)
        if observed.is_leader:
            await self._backend.resize(self.decision)
            await self._record_events(observed)
            await self._advance_rollouts(observed, goal)
            await self._waker.open_ready(self.decision, observed, self._policy.state)
            await self._checkpoints.save(self.clock.monotonic(), _SAVES_PER_TICK)

    async def override(self, change: Callable[[Overrides, ObservedState], Overrides], news: str) -> None:
        async with self._turn:
            observed = await self._backend.look()
            await self._state.write(OVERRIDES, change(await self._read_overrides(observed), observed).to_json())
            await self._backend.announce(news, is_warning=False)
            await self.tick()

    def failing_models(self) -> set[str]:
        tenants = self.usage_collector.tenants
        return tenants.failures.failing(self.clock.time()) & set(tenants.spec.models if tenants.spec else ())

    def gateway_problems(self) -> list[str]:
        """What keeps clients from being served, however well the pools look."""
        advice = "`trimtab requests` shows how they end"
        failing = [f"Most requests for {name} fail at present; {advice}" for name in sorted(self.failing_models())]
        return [*self.gateway_faults, *failing]

    def workers(self) -> dict[PoolKey, WorkerCounts]:
        models = self.observation.models
        return {PoolKey(name, role): pool.workers for name, seen in models.items() for role, pool in seen.pools.items()}

    def startup_s(self, model: str) -> float | None:
        """As timed, of the pool that is slowest to start."""
        known, seen = self._policy.state.get(model), self.observation.models[model]
        timed = [pool.startup.learned_s for pool in known.pools.values()] if known else []
        first = [pool.first_startup_s for pool in seen.pools.values()]
        return max(filter(None, timed if any(timed) else first), default=None)

    def shares(self, observed: ObservedState) -> dict[str, dict[str, float]]:
        return shares_of(observed.spec, self.overrides.rollouts)

    def _goal(self, observed: ObservedState) -> Goal:
        goal = self.overrides.applied_to(goal_of(observed.spec))
        workers = {key: observed.fleet[key.model].pools[key.role] for key in goal.bounds}
        for rollout in self.overrides.rollouts:
            if rollout.is_running:
                goal = with_floors(goal, self._progress.floors(rollout, observed.spec, goal), workers)
        return goal

    async def _advance_rollouts(self, observed: ObservedState, goal: Goal) -> None:
        earlier = self.overrides.rollouts
        later = tuple(
            self._progress.advance(r, self.clock.time(), observed.spec, goal, observed.fleet[r.variant], self.slis)
            if r.is_running
            else r
            for r in earlier
        )
        if news := [rollout for rollout in later if rollout not in earlier]:
            await self._state.write(OVERRIDES, replace(self.overrides, rollouts=later).to_json())
        for rollout in news:
            await self._backend.announce(str(rollout), is_warning=bool(rollout.reason))

    async def _record_events(self, observed: ObservedState) -> None:
        found = {key: counts.desired for key, counts in self.workers().items()}
        ready = {key: counts.ready for key, counts in self.workers().items()}
        self.recorder.found(found)
        self.recorder.counted(self.clock.time(), ready)
        self._count_role_changes(observed)
        changes, alerts = self.recorder.decided(self.clock.time(), self.decision, self._policy.goal.changing_roles)
        if changes or alerts:
            self._checkpoints.hurry({key.model for key, pool in self.decision.items() if pool.desired != found[key]})
        alerts += [problem for about, problem in observed.problems.items() if self._told.get(about) != problem]
        self._told = observed.problems
        desired = {key: pool.desired for key, pool in self.decision.items()}
        self.usage_collector.note_pools(desired, ready, changes, alerts)
        for text in (*changes, *alerts):
            logging.info(text)
            await self._backend.announce(text, is_warning=text in alerts)

    def _count_role_changes(self, observed: ObservedState) -> None:
        pools = {
            worker: PoolKey(name, role)
            for name in self._policy.goal.changing_roles
            for role, workers in observed.fleet[name].workers.items()
            for worker in workers
        }
        self.role_changes.update(key for worker, key in pools.items() if self._pools.get(worker, key) != key)
        self._pools = pools

    async def _read_overrides(self, observed: ObservedState) -> Overrides:
        stored = Overrides.from_json(await self._state.read(OVERRIDES), self._state.locate(OVERRIDES))
        overrides = stored.in_force(goal_of(observed.spec), self.clock.time())
        return replace(overrides, rollouts=still_valid(overrides.rollouts, observed.spec))


def _without_shrinking(decision: Decision, workers: Mapping[PoolKey, WorkerCounts]) -> Decision:
    detail = "the routers may not have caught up with the API server"
    return {
        key: replace(pool, desired=workers[key].desired, reason=Reason.NO_METRICS, detail=detail)
        if pool.desired < workers[key].desired
        else pool
        for key, pool in decision.items()
    }


def _with_causes(decision: Decision, fleet: Mapping[str, Serving]) -> Decision:
    """The policy knows only that workers are pending. The backend may know what they wait for."""
    told = dict(decision)
    for key, pool in decision.items():
        if pool.reason is Reason.NO_ROOM and (cause := fleet[key.model].waits_for.get(key.role)):
            told[key] = replace(pool, detail=f"{fleet[key.model].pools[key.role].pending} pending: {cause}")
    return told
