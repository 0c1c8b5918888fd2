"""Floods, with the router's queue and without: python -m benchmarks.short_prompts [simulated] [mock]"""

import asyncio
import random
import sys
import tempfile
from pathlib import Path

from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import percentile_ms
from tests.support.deployment import running
from tests.support.floods import FLOODS, flood, prompts_per_s, replayed
from tests.support.specs import linear_profile, write_spec

REQUESTS = 3000
# With room for all, since the simulator cannot refuse a request.
QUEUES = {"default": {"maxWaiting": REQUESTS}, "none": {"queue": "none"}}


def show(label, runs):
    cells = (
        f"{name} {prompts_per_s(outcomes):.0f}/s, p99 TTFT {percentile_ms((o.ttft_s for o in outcomes), 99):.0f} ms"
        for name, outcomes in runs.items()
    )
    print(f"{label}: {'; '.join(cells)}; {prompts_per_s(runs['default']) / prompts_per_s(runs['none']):.2f}x")


def simulated(folder):
    for label, shape in FLOODS.items():
        show(
            f"simulated, {label}", {name: replayed(folder, shape, router, REQUESTS) for name, router in QUEUES.items()}
        )


def mock(folder):
    """Hardware that is slow enough for two cores: one prompt a step would be 20 a second."""
    runs = {name: [] for name in QUEUES}
    pools, hardware = {"prefill": {"max": 1}, "decode": {"max": 1}}, {"profile": linear_profile(folder, 0.05, 40)}
    for name, router in QUEUES.items():
        with running(write_spec(folder, engine={"kind": "mock"}, pools=pools, router=router, simulated=hardware)) as up:
            asyncio.run(drive(up.url, "m", flood(50, 200, 750, random.Random(0)), runs[name].append))
    show("mock, 50 a second of 200 tokens", runs)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["simulated", "mock"]:
        with tempfile.TemporaryDirectory() as name:
            {"simulated": simulated, "mock": mock}[part](Path(name))
