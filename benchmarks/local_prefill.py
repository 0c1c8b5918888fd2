"""Whether decode workers should read prompts too, on mock pools: python -m benchmarks.local_prefill [LOAD ...]"""

import asyncio
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.scaling.goal import LatencyTargets
from orchestrator.spec.choices import LocalPrefill
from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import attainment, percentile_ms
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import running
from tests.support.specs import linear_profile, write_spec

DURATION_S, TARGETS = 60, LatencyTargets(2, 0.05, 0.95)


def mixed(rng):
    short = independent(arrivals(lambda _: 3, DURATION_S, rng), 250, 60, rng)
    return sorted([*short, *independent(arrivals(lambda _: 1.2, DURATION_S, rng), 4000, 60, rng)])


def bursts(rng):
    return list(independent(arrivals(lambda t: 4.5 if t % 20 < 6 else 0.5, DURATION_S, rng), 3000, 60, rng))


def busy_decode(rng):
    return list(independent(arrivals(lambda _: 5, DURATION_S, rng), 1300, 160, rng))


LOADS = {"mixed": mixed, "bursts": bursts, "busy-decode": busy_decode}


def row(load, choice):
    outcomes = []
    with tempfile.TemporaryDirectory() as name:
        keys = {
            "pools": {"prefill": {"max": 1}, "decode": {"min": 2, "max": 2}},
            "simulated": {"profile": linear_profile(Path(name), 0.1, 20, 0.0008)},
        }
        with running(write_spec(Path(name), engine={"kind": "mock"}, router={"localPrefill": choice}, **keys)) as up:
            asyncio.run(drive(up.url, "m", LOADS[load](random.Random(0)), outcomes.append))
    ttfts, itls = [outcome.ttft_s for outcome in outcomes], [outcome.itl_s for outcome in outcomes]
    times = (f"{ms:.0f} ms" for ms in (percentile_ms(ttfts, 50), percentile_ms(ttfts, 95), percentile_ms(itls, 95)))
    return f"| {load} | {choice} | {attainment(outcomes, TARGETS):.1%} | {' | '.join(times)} |"


if __name__ == "__main__":
    print("mock, one prefill and two decode workers\n")
    print("| load | localPrefill | attainment | median TTFT | p95 TTFT | p95 ITL |\n" + "|---" * 6 + "|")
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(row, load, choice.value) for load in sys.argv[1:] or LOADS for choice in LocalPrefill]
        for run in runs:
            print(run.result(), flush=True)
