"""One client floods pools at their max, beside another, on mock: python -m benchmarks.fair_shares [CASE ...]"""

import asyncio
import random
import sys
import tempfile
from pathlib import Path

from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.driver import drive
from orchestrator.traffic.score import attainment, percentile_ms
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import running
from tests.support.specs import linear_profile, write_spec

DURATION_S, TARGETS = 50, LatencyTargets(2, 0.05, 0.95)
CASES = {  # each client's rate, prompt tokens and priority
    "short-beside-long": {"flood": (5, 7000, "normal"), "other": (2, 800, "normal")},
    "like-lengths": {"flood": (16, 2000, "normal"), "other": (2, 2000, "normal")},
    "high-beside-short": {"flood": (30, 800, "normal"), "other": (1, 7000, "high")},
    "beside-low": {"flood": (30, 800, "low"), "other": (1, 7000, "normal")},
}


async def send(url, clients):
    async def one(seed, name, rate, tokens):
        rng, outcomes = random.Random(seed), []
        requests = independent(arrivals(lambda _: rate, DURATION_S, rng), tokens, 20, rng)
        await drive(
            url,
            "m",
            requests,
            outcomes.append,
            headers={"x-api-key": f"sk-{name}-0123456789abcdef", "content-type": "application/json"},
        )
        return outcomes

    return await asyncio.gather(*(one(seed, name, *load[:2]) for seed, (name, load) in enumerate(clients.items())))


def run(case, folder):
    clients = CASES[case]
    (folder / "keys").write_text("".join(f"{name}: sk-{name}-0123456789abcdef\n" for name in clients))
    gateway = {"keysFile": "keys", "clients": {name: {"priority": load[2]} for name, load in clients.items()}}
    keys = {
        "pools": {role: {"min": 2, "max": 2} for role in ("prefill", "decode")},
        "router": {"maxWaiting": 8},
        "simulated": {"profile": linear_profile(folder, 0.1)},
    }
    with running(
        write_spec(folder, {"gateway": gateway}, engine={"kind": "mock", "maxModelLen": 16_384}, **keys)
    ) as up:
        for (name, (rate, tokens, priority)), outcomes in zip(
            clients.items(), asyncio.run(send(up.url, clients)), strict=True
        ):
            lost, ttft_ms = (
                sum(bool(one.error) for one in outcomes),
                percentile_ms((one.ttft_s for one in outcomes), 95),
            )
            load = f"{name}, {priority}: {rate} a second of {tokens:,}"
            attained = attainment(outcomes, TARGETS)
            print(f"| {case} | {load} | {lost} of {len(outcomes)} | {attained:.1%} | {ttft_ms:,.0f} ms |", flush=True)


if __name__ == "__main__":
    print("mock, behind real Envoy\n\n| case | client | lost | attainment | p95 TTFT |\n" + "|---" * 5 + "|")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as name:
            run(case, Path(name))
