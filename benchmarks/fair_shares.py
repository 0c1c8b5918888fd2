"""One client floods pools at their max, beside another, on mock: python -m benchmarks.fair_shares [CASE ...]"""

import asyncio
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import attainment, percentile_ms
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import running
from tests.support.specs import linear_profile, write_spec

DURATION_S, TARGETS = 50, LatencyTargets(2, 0.05, 0.95)


class Load(NamedTuple):
    rate: float
    prompt_tokens: int
    priority: str = "normal"
    answer_tokens: int = 20
    burst: int = 0  # requests that come at once, before those of the rate


CASES = {
    "short-beside-long": {"flood": Load(5, 7000), "other": Load(2, 800)},
    "like-lengths": {"flood": Load(16, 2000), "other": Load(2, 2000)},
    "high-beside-short": {"flood": Load(30, 800), "other": Load(1, 7000, "high")},
    "beside-low": {"flood": Load(30, 800, "low"), "other": Load(1, 7000)},
    "decode-high-beside-low": {"flood": Load(0.5, 100, "low", 1000, 90), "other": Load(1, 100, "high")},
    "decode-high": {"flood": Load(0.5, 100, "normal", 1000, 90), "other": Load(1, 100, "high")},
    "decode-equal": {"flood": Load(0.5, 100, "normal", 1000, 90), "other": Load(1, 100)},
}


async def send(url, clients):
    async def one(seed, name, load):
        rng, outcomes = random.Random(seed), []
        times_s = [0] * load.burst + list(arrivals(lambda _: load.rate, DURATION_S, rng))
        requests = independent(times_s, load.prompt_tokens, load.answer_tokens, rng)
        headers = {"x-api-key": f"sk-{name}-0123456789abcdef", "content-type": "application/json"}
        await drive(url, "m", requests, outcomes.append, headers=headers, silence_s=400)
        return outcomes

    return await asyncio.gather(*(one(seed, name, load) for seed, (name, load) in enumerate(clients.items())))


def run(case, folder):
    clients = CASES[case]
    (folder / "keys").write_text("".join(f"{name}: sk-{name}-0123456789abcdef\n" for name in clients))
    gateway = {"keysFile": "keys", "clients": {name: {"priority": load.priority} for name, load in clients.items()}}
    keys = {"engine": {"kind": "mock", "maxModelLen": 16_384}, "simulated": {"profile": linear_profile(folder, 0.1)}}
    if case.startswith("decode"):  # one worker, whose KV holds about a dozen of the flood's answers
        keys["pools"], keys["simulated"]["kvBlocks"] = {role: {"max": 1} for role in ("prefill", "decode")}, 64
    else:
        keys |= {"pools": {role: {"min": 2, "max": 2} for role in ("prefill", "decode")}, "router": {"maxWaiting": 8}}
    with running(write_spec(folder, {"gateway": gateway}, **keys)) as up:
        for (name, load), outcomes in zip(clients.items(), asyncio.run(send(up.url, clients)), strict=True):
            lost, attained = sum(bool(one.error) for one in outcomes), attainment(outcomes, TARGETS)
            ttft_ms = percentile_ms((one.ttft_s for one in outcomes), 95)
            client = f"{name}, {load.priority}: {load.rate} a second of {load.prompt_tokens:,}"
            print(f"| {case} | {client} | {lost} of {len(outcomes)} | {attained:.1%} | {ttft_ms:,.0f} ms |", flush=True)


if __name__ == "__main__":
    print("mock, behind real Envoy\n\n| case | client | lost | attainment | p95 TTFT |\n" + "|---" * 5 + "|")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as name:
            run(case, Path(name))
