"""Observe, decide, resize: once a second, for as long as the deployment lives."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from orchestrator.backends.base import Backend, Situation
from orchestrator.control.overrides import Overrides
from orchestrator.control.rollout.progress import Progress
from orchestrator.control.rollout.shares import shares_of, still_valid
from orchestrator.control.rollout.steps import with_floors
from orchestrator.control.vitals import Vitals
from orchestrator.errors import TrimtabError
from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.scaling.decision import Decision, PoolDecision, Reason
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import TICK_S, Observation
from orchestrator.scaling.policy import Policy
from orchestrator.scaling.timeline import Narrator
from orchestrator.signals.live import LiveSignals
from orchestrator.spec.goal import goal_of

FeedGateway = Callable[[Situation, Mapping[str, Mapping[str, float]]], str | None]


class Controller:
    def __init__(self, backend: Backend, signals: LiveSignals, feed_gateway: FeedGateway | None = None) -> None:
        self.situation: Situation | None = None
        self.observation = Observation(0, {})
        self.advice: Decision = {}  # what the policy wants
        self.decision: Decision = {}  # what is done, after overrides
        self.overrides = Overrides()
        self.vitals: dict[str, Vitals] = {}
        self.narrator = Narrator({})  # on the wall clock
        self.failure: str | None = None
        self.ticked_s = time.monotonic()
        self._backend, self._signals = backend, signals
        self._policy = Policy(Goal({}, {}))
        self._feed_gateway, self._progress = feed_gateway, Progress(self._policy.expected_load)
        self._told: Mapping[str, str] = {}
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        while True:
            try:
                async with self._turn:
                    await self.tick()
                self.failure = None
            except TrimtabError as error:  # serving goes on, at the sizes that it has
                if self.failure != str(error):
                    logging.warning(error)
                self.failure = str(error)
            self.ticked_s = time.monotonic()
            await asyncio.sleep(TICK_S - time.monotonic() % TICK_S)

    async def tick(self) -> None:
        situation = await self._backend.look()
        self.overrides = _overrides_of(situation)
        if self._feed_gateway and (problem := self._feed_gateway(situation, self.shares(situation))):
            situation = replace(situation, problems={**situation.problems, "gateway": problem})
        goal = self._goal(situation)
        self._policy.retarget(goal)
        observation = await self._signals.observe(situation.fleet, situation.spec, time.monotonic())
        self.situation, self.observation = situation, observation
        self.advice = self._policy.decide(observation)
        self.decision = self.overrides.enforce(self.advice, self.workers(), is_advisory=situation.spec.advisory)
        if not situation.may_shrink:
            self.decision = _without_shrinking(self.decision, self.workers())
        self.vitals = {name: self.vitals.get(name) or Vitals() for name in observation.models}
        for name, seen in observation.models.items():
            self.vitals[name].add(seen, goal.targets[name])
        if situation.is_leader:
            await self._backend.resize(self.decision)
            await self._narrate(situation)
            await self._advance_rollouts(situation, goal)

    async def override(self, change: Callable[[Overrides, Situation], Overrides], news: str) -> None:
        async with self._turn:
            situation = await self._backend.look()
            await self._backend.store(change(_overrides_of(situation), situation).to_json())
            await self._backend.announce(news, is_warning=False)
            await self.tick()

    def workers(self) -> dict[PoolKey, WorkerCounts]:
        models = self.observation.models
        return {PoolKey(name, role): pool.workers for name, seen in models.items() for role, pool in seen.pools.items()}

    def shares(self, situation: Situation) -> dict[str, dict[str, float]]:
        return shares_of(situation.spec, self.overrides.rollouts)

    def _goal(self, situation: Situation) -> Goal:
        goal = self.overrides.applied_to(goal_of(situation.spec))
        workers = {key: situation.fleet[key.model].pools[key.role] for key in goal.bounds}
        for rollout in self.overrides.rollouts:
            if rollout.is_running:
                goal = with_floors(goal, self._progress.floors(rollout, situation.spec, goal), workers)
        return goal

    async def _advance_rollouts(self, situation: Situation, goal: Goal) -> None:
        earlier = self.overrides.rollouts
        later = tuple(
            self._progress.advance(r, time.time(), situation.spec, goal, situation.fleet[r.variant], self.vitals)
            if r.is_running
            else r
            for r in earlier
        )
        if news := [rollout for rollout in later if rollout not in earlier]:
            await self._backend.store(replace(self.overrides, rollouts=later).to_json())
        for rollout in news:
            await self._backend.announce(str(rollout), is_warning=bool(rollout.reason))

    async def _narrate(self, situation: Situation) -> None:
        self.narrator.found({key: counts.desired for key, counts in self.workers().items()})
        changes, alerts = self.narrator.decided(time.time(), self.decision)
        alerts += [problem for about, problem in situation.problems.items() if self._told.get(about) != problem]
        self._told = situation.problems
        for text in (*changes, *alerts):
            logging.info(text)
            await self._backend.announce(text, is_warning=text in alerts)


def _overrides_of(situation: Situation) -> Overrides:
    overrides = Overrides.from_json(situation.stored).in_force(goal_of(situation.spec), time.time())
    return replace(overrides, rollouts=still_valid(overrides.rollouts, situation.spec))


def _without_shrinking(decision: Decision, workers: Mapping[PoolKey, WorkerCounts]) -> Decision:
    detail = "the routers may not have caught up with the API server"
    return {
        key: PoolDecision(workers[key].desired, Reason.NO_METRICS, detail)
        if pool.desired < workers[key].desired
        else pool
        for key, pool in decision.items()
    }
