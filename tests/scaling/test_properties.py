import itertools
import math
import random
from dataclasses import fields, replace

import pytest

from orchestrator.scaling.observation import Step, Traffic
from tests.support.fleet import Fleet

# numpy's warnings only. Others may come from collecting what an earlier test left behind.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]
BROKEN = (math.nan, math.inf, -math.inf, -5)


@pytest.mark.parametrize("seed", range(12))
def test_bounds_and_budget_always_hold(seed):
    rng = random.Random(seed)
    most, budget = rng.randint(2, 30), rng.randint(8, 40)
    fleet = Fleet(2, 2, most=most, gpu_budget=budget, models="ab", startup_s=rng.choice([0, 5, 90]), seed=seed)
    for _ in range(12):
        rates = {model: rng.choice([0, 1, 20, 300]) for model in "ab"}
        for _ in range(rng.randint(5, 120)):
            fleet.run(1, rates, lambda seen: replace(seen, traffic=None) if rng.random() < 0.05 else seen)
            counts = [pool.counts() for pool in fleet.pools.values()]
            assert all(1 <= pool.desired <= most for pool in counts)
            assert sum(pool.running for pool in counts) <= budget


@pytest.mark.parametrize("seed", range(10))
def test_steady_load_settles(seed):
    rng = random.Random(seed)
    rate = rng.uniform(1, 100)
    fleet = Fleet(rng.randint(1, 30), rng.randint(1, 30), startup_s=rng.choice([30, 90]), seed=seed)
    fleet.run(3000, rate)
    sizes = fleet.run(1200, rate)
    assert sum(before != after for before, after in itertools.pairwise(sizes)) <= 8  # arrivals are random
    assert all(max(pool) - min(pool) <= 1 for pool in zip(*sizes, strict=True))
    assert all(rate / 5 <= size <= rate / 5 * 1.4 + 2 for size in sizes[-1])


@pytest.mark.parametrize("seed", range(10))
def test_broken_metrics_never_crash_it_or_shrink_a_pool(seed):
    rng = random.Random(seed)

    def broken(seen):
        role, value = rng.choice(list(seen.pools)), rng.choice(BROKEN)
        pool = seen.pools[role]
        steps = [pool.steps[0]._replace(**{rng.choice(Step._fields): value}), *pool.steps[1:]]
        return rng.choice(
            [
                replace(seen, traffic=None),
                replace(seen, traffic=replace(seen.traffic, duration_s=0)),
                replace(seen, traffic=replace(seen.traffic, **{rng.choice(fields(Traffic)).name: value})),
                replace(seen, pools={**seen.pools, role: replace(pool, steps=steps)}),
                replace(seen, pools={**seen.pools, role: replace(pool, router_backlog=value)}),
            ]
        )

    fleet = Fleet(6, 6, seed=seed)
    before = fleet.run(900, rate=24)[-1]
    assert set(fleet.run(1500, 0, broken)) == {before}
    assert all(5 <= size <= 8 for sizes in fleet.run(300, rate=24) for size in sizes)
