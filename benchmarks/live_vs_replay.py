"""The same short trace on live mock pools and in the simulator."""

import json
import math
import random
import tempfile
from pathlib import Path

from orchestrator.backends.local.setup import Options
from orchestrator.cli.serving import serve
from orchestrator.signals.goal import targets_of
from orchestrator.simulator.dynamo import write_requests
from orchestrator.spec.load import load_spec
from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import attainment
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import trimtab
from tests.support.specs import linear_profile, write_spec

DURATION_S = 240
MOCKER_START_S = 2  # its process takes about this long, beyond the simulated start-up


def spec_in(folder, startup_s):
    simulated = {"profile": linear_profile(folder, 0.25, 25, 0.002), "kvBlocks": 400, "startup": f"{startup_s}s"}
    targets, engine = {"ttft": "3s", "itl": "60ms"}, {"kind": "mock", "blockSize": 64}
    return write_spec(folder, engine=engine, targets=targets, simulated=simulated)


def live(spec, requests):
    checked, outcomes, gpu_hours = load_spec(spec), [], []

    async def play(supervisor):
        before = supervisor.gpu_hours()
        await drive(supervisor.url, "m", requests, outcomes.append)
        gpu_hours.append(supervisor.gpu_hours() - before)

    serve(checked, spec, Options(logs=spec.parent / "logs"), play)
    return attainment(outcomes, targets_of(checked.spec.models["m"])), gpu_hours[0]


def main(folder):
    rng = random.Random(0)
    times = arrivals(lambda t: 0.7 + 6 * math.sin(math.pi * min(t / 200, 1)) ** 2, DURATION_S, rng)
    requests = list(independent(times, 1500, 80, rng))
    write_requests(requests, folder / "trace.jsonl")
    live_attainment, live_hours = live(spec_in(folder, 10 - MOCKER_START_S), requests)
    run = trimtab("simulate", spec_in(folder, 10), "--trace", folder / "trace.jsonl", "--out", folder, "--json")
    replayed = json.loads(run.stdout)
    print(f"{len(requests)} requests in {DURATION_S} s")
    print(f"mock:      attainment {live_attainment:.1%}, {live_hours:.3f} GPU-hours")
    print(f"simulated: attainment {replayed['attainment']:.1%}, {replayed['gpu_hours']:.3f} GPU-hours")
    points, ratio = 100 * abs(live_attainment - replayed["attainment"]), live_hours / replayed["gpu_hours"]
    print(f"apart by {points:.1f} points and {abs(ratio - 1):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
