"""Workers of several data-parallel ranks, of which each reports its own steps."""

from dataclasses import replace

from orchestrator.scaling.observation import Step
from tests.support.fleet import Fleet


def as_workers_of_four(silent_ranks):
    def regroup(seen):
        idle = {role: [Step()] * (3 * len(pool.steps) - silent_ranks) for role, pool in seen.pools.items()}
        pools = {role: replace(pool, steps=[*pool.steps, *idle[role]], ranks=4) for role, pool in seen.pools.items()}
        return replace(seen, pools=pools)

    return regroup


def test_a_pool_does_not_shrink_while_one_rank_has_not_reported():
    fleet = Fleet(prefill=6, decode=6)
    assert fleet.run(600, 1, as_workers_of_four(silent_ranks=1))[-1] == (6, 6)
    assert fleet.run(600, 1, as_workers_of_four(silent_ranks=0))[-1] == (1, 1)
