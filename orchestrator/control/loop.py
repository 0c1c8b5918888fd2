"""Observe, decide, resize: once a second, for as long as the deployment lives."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from orchestrator.backends.base import Backend, Situation
from orchestrator.backends.timeline import Narrator
from orchestrator.control.overrides import Overrides
from orchestrator.control.vitals import Vitals
from orchestrator.errors import TrimtabError
from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.scaling.decision import Decision, PoolDecision, Reason
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.observation import TICK_S, Observation
from orchestrator.scaling.policy import Policy
from orchestrator.signals.live import LiveSignals
from orchestrator.spec.goal import goal_of


class Controller:
    def __init__(self, backend: Backend, signals: LiveSignals) -> None:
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
        self.overrides = Overrides.from_json(situation.stored).in_force(goal_of(situation.spec), time.time())
        goal = self.overrides.applied_to(goal_of(situation.spec))
        self._policy.retarget(goal)
        observation = await self._signals.observe(situation.fleet, goal.targets, time.monotonic())
        is_first, self.situation, self.observation = self.situation is None, situation, observation
        self.advice = self._policy.decide(observation)
        self.decision = self.overrides.enforce(self.advice, self.workers(), is_advisory=situation.spec.advisory)
        if not situation.may_shrink:
            self.decision = _without_shrinking(self.decision, self.workers())
        self.vitals = {name: self.vitals.get(name) or Vitals() for name in observation.models}
        for name, seen in observation.models.items():
            self.vitals[name].add(seen, goal.targets[name])
        if situation.is_leader:
            await self._backend.resize(self.decision)
            if not is_first:  # rates come from the difference between two scrapes, so the first has none
                await self._narrate(situation)

    async def override(self, change: Callable[[Overrides, Situation], Overrides], news: str) -> None:
        async with self._turn:
            situation = await self._backend.look()
            current = Overrides.from_json(situation.stored).in_force(goal_of(situation.spec), time.time())
            await self._backend.store(change(current, situation).to_json())
            await self._backend.announce(news, is_warning=False)
            await self.tick()

    def workers(self) -> dict[PoolKey, WorkerCounts]:
        models = self.observation.models
        return {PoolKey(name, role): pool.workers for name, seen in models.items() for role, pool in seen.pools.items()}

    async def _narrate(self, situation: Situation) -> None:
        self.narrator.found({key: counts.desired for key, counts in self.workers().items()})
        changes, alerts = self.narrator.decided(time.time(), self.decision)
        alerts += [problem for about, problem in situation.problems.items() if self._told.get(about) != problem]
        self._told = situation.problems
        for text in (*changes, *alerts):
            logging.info(text)
            await self._backend.announce(text, is_warning=text in alerts)


def _without_shrinking(decision: Decision, workers: Mapping[PoolKey, WorkerCounts]) -> Decision:
    detail = "the routers may not have caught up with the API server"
    return {
        key: PoolDecision(workers[key].desired, Reason.NO_METRICS, detail)
        if pool.desired < workers[key].desired
        else pool
        for key, pool in decision.items()
    }
