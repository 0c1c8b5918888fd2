"""The autoscaler: one pure step, and a `Policy` that carries its state from one to the next."""

from collections.abc import Mapping

from orchestrator.pools import PoolKey
from orchestrator.scaling.budget import with_ratios, within_budget
from orchestrator.scaling.decision import Decision, PoolDecision
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.model import step_model
from orchestrator.scaling.observation import Observation
from orchestrator.scaling.state import ModelState
from orchestrator.scaling.tuning import Tuning

State = Mapping[str, ModelState]


def step(observation: Observation, goal: Goal, state: State, tuning: Tuning) -> tuple[Decision, State]:
    wishes: dict[PoolKey, PoolDecision] = {}
    states = {}
    for name in goal.targets:
        pools, states[name] = step_model(
            name, observation.models[name], observation.time_s, goal, state.get(name), tuning
        )
        wishes |= {PoolKey(name, role): wish for role, wish in pools.items()}
    workers = {key: observation.models[key.model].pools[key.role].workers for key in wishes}
    rates = {name: max(known.estimates.usual_rate.mean, 0.01) for name, known in states.items()}
    return within_budget(with_ratios(wishes, goal), workers, rates, goal, tuning), states


class Policy:
    def __init__(self, goal: Goal, tuning: Tuning | None = None, state: State | None = None) -> None:
        self.goal, self.tuning, self.state = goal, tuning or Tuning(), state or {}

    def retarget(self, goal: Goal) -> None:
        """What it has learned of a model is kept, unless that model's pools are others now."""
        self.goal = goal

    def expected_load(self, key: PoolKey) -> float:
        """In workers: the last minute's, which is steadier than a forecast."""
        pool = self.state[key.model].pools.get(key.role) if key.model in self.state else None
        return float(pool.fine.values()[-pool.fine.bins(60) :].mean()) if pool and pool.fine.samples else 0

    def decide(self, observation: Observation) -> Decision:
        decision, self.state = step(observation, self.goal, self.state, self.tuning)
        return decision
