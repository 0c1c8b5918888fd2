"""A fluid model of serving pools, in virtual time, for driving the policy through what the simulator cannot stage."""

import math
import time
from collections import defaultdict

import numpy as np

from orchestrator.pools import PoolKey, Role, WorkerCounts
from orchestrator.scaling.goal import Bounds, Goal, LatencyTargets
from orchestrator.scaling.observation import ModelObservation, Observation, Outcomes, PoolObservation, Step, Traffic
from orchestrator.scaling.policy import Policy

PROMPT, ANSWER, KV_CAPACITY = 2000, 200, 150_000
TOKENS_PER_S = 10_000  # so a prefill worker serves 5 requests a second
IDLE_STEP_S, STEP_S_PER_TOKEN = 0.02, 0.3e-6  # so a decode worker serves 4.8 at an ITL of 50 ms
DRAIN_S = 5


class Pool:
    def __init__(self, ready):
        self.ready, self.starting, self.draining, self.pending = ready, [], [], 0
        self.room = 10**6

    def counts(self):
        return WorkerCounts(self.ready, len(self.starting), self.pending, len(self.draining))

    def resize(self, desired, now_s, startup_s):
        wanted = min(desired, max(self.room, self.ready + len(self.starting)))
        self.pending = desired - wanted
        self.starting += [now_s + startup_s] * (wanted - self.ready - len(self.starting))
        del self.starting[max(wanted - self.ready, 0) :]
        self.draining += [now_s + DRAIN_S] * (self.ready - wanted)
        self.ready = min(self.ready, wanted) + sum(due_s <= now_s for due_s in self.starting)
        self.starting = [due_s for due_s in self.starting if due_s > now_s]
        self.draining = [due_s for due_s in self.draining if due_s > now_s]


class Fleet:
    def __init__(
        self, prefill=1, decode=1, *, most=40, gpu_budget=None, models="m", ttft_s=2, itl_s=0.05, startup_s=30, seed=0
    ):
        sizes = {Role.PREFILL: prefill, Role.DECODE: decode}
        self.pools = {PoolKey(model, role): Pool(size) for model in models for role, size in sizes.items()}
        targets = dict.fromkeys(models, LatencyTargets(ttft_s, itl_s, 0.95))
        self.goal = Goal(targets, dict.fromkeys(self.pools, Bounds(1, most)), gpu_budget)
        self.policy, self.startup_s, self.now_s = Policy(self.goal), startup_s, 0
        self.rng, self.backlog = np.random.default_rng(seed), defaultdict(float)
        self.hidden_slowdown = 1  # time that prefill loses outside its steps
        self.decision, self.decision_times_s = None, []

    def sizes(self, model="m"):
        return tuple(self.pools[PoolKey(model, role)].counts().desired for role in (Role.PREFILL, Role.DECODE))

    def reason(self, role, model="m"):
        return self.decision[PoolKey(model, role)].reason

    def run(self, seconds, rate, distort=lambda seen: seen):
        """The first model's sizes after each second. `rate` is a number, or a mapping by model."""
        sizes = []
        for _ in range(seconds):
            self.now_s += 1
            rates = rate if isinstance(rate, dict) else dict.fromkeys(self.goal.targets, rate)
            seen = {model: distort(self.serve(model, rates[model])) for model in self.goal.targets}
            began_s = time.thread_time()
            self.decision = self.policy.decide(Observation(self.now_s, seen))
            self.decision_times_s.append(time.thread_time() - began_s)
            for key, pool in self.pools.items():
                pool.resize(self.decision[key].desired, self.now_s, self.startup_s)
            sizes.append(self.sizes(next(iter(seen))))
        return sizes

    def serve(self, model, rate):
        prefill, decode = (self.pools[PoolKey(model, role)] for role in (Role.PREFILL, Role.DECODE))
        if not (prefill.ready and decode.ready):
            pools = {Role.PREFILL: PoolObservation(prefill.counts()), Role.DECODE: PoolObservation(decode.counts())}
            return ModelObservation(pools, Traffic(1, 0), held=math.ceil(rate))
        arrivals, context = int(self.rng.poisson(rate)), PROMPT + ANSWER / 2
        most_decoded = decode.ready * KV_CAPACITY / (IDLE_STEP_S + STEP_S_PER_TOKEN * KV_CAPACITY) / context / ANSWER
        capacity = min(prefill.ready * TOKENS_PER_S / PROMPT / self.hidden_slowdown, most_decoded)
        served = min(self.backlog[model] + arrivals, capacity)
        self.backlog[model] += arrivals - served
        reads = (capacity if self.backlog[model] > capacity else min(rate, capacity)) * ANSWER * context / decode.ready
        step_s = IDLE_STEP_S / (1 - STEP_S_PER_TOKEN * reads)
        running = round(reads * step_s / context)
        decoding = Step(step_s, 0, running, round(reads * step_s)) if running else Step()
        reading = Step(PROMPT / TOKENS_PER_S, PROMPT) if served else Step()
        pools = {
            Role.PREFILL: PoolObservation(
                prefill.counts(), [reading] * prefill.ready, KV_CAPACITY, 256, int(self.backlog[model])
            ),
            Role.DECODE: PoolObservation(decode.counts(), [decoding] * decode.ready, KV_CAPACITY, 256),
        }
        if not served:
            return ModelObservation(pools, Traffic(1, arrivals))
        ttft_s = PROMPT / TOKENS_PER_S + self.backlog[model] / capacity
        targets = self.goal.targets[model]
        late, slow = served * (ttft_s > targets.ttft_s), served * (step_s > targets.itl_s)
        outcomes = Outcomes(served, 0, served, max(late, slow), late, slow, served, served * ttft_s)
        return ModelObservation(
            pools, Traffic(1, arrivals, served, PROMPT, ANSWER, 0, ttft_s, step_s), outcomes=outcomes
        )
