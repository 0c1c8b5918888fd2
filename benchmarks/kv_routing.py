"""Median TTFT of multi-turn traffic over four mock prefill workers: KV routing against round-robin."""

import asyncio
import random
import tempfile
from pathlib import Path
from statistics import median

from orchestrator.traffic.driver import drive
from orchestrator.traffic.workloads import arrivals, conversations
from tests.support.deployment import running
from tests.support.specs import linear_profile, write_spec

USERS, TURNS, RATE, DURATION_S = 24, 8, 3.0, 60


def median_ttft_s(mode):
    rng, outcomes = random.Random(0), []
    requests = conversations(arrivals(lambda _: RATE, DURATION_S, rng), USERS, TURNS, 6, 20, rng)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec = write_spec(
            folder,
            engine={"kind": "mock"},
            pools={"prefill": {"min": 4, "max": 4}, "decode": {"min": 2, "max": 2}},
            router={"mode": mode},
            simulated={"profile": linear_profile(folder, ms_per_prompt_token=0.1), "kvBlocks": 598},
        )
        with running(spec) as up:
            asyncio.run(drive(up.url, "m", requests, outcomes.append))
    assert not any(outcome.error for outcome in outcomes)
    return median(outcome.ttft_s for outcome in outcomes)


if __name__ == "__main__":
    kv_s, round_robin_s = median_ttft_s("kv"), median_ttft_s("round-robin")
    print(f"mock, {USERS} conversations of {TURNS} turns, {RATE} requests/s for {DURATION_S} s")
    print(f"kv {kv_s * 1000:.0f} ms, round-robin {round_robin_s * 1000:.0f} ms: {round_robin_s / kv_s:.1f}x lower")
