"""Twenty minutes of waves on mock pools, so that they never stop scaling: python -m benchmarks.soak [MINUTES]"""

import asyncio
import math
import random
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from orchestrator.traffic.driver import drive
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import marked_processes, running
from tests.support.specs import linear_profile, write_spec

WAVE_S = 120


def main(folder, duration_s):
    rng, outcomes, troughs = random.Random(0), [], defaultdict(list)
    times = arrivals(lambda t: 0.2 + 6 * math.sin(math.pi * t / WAVE_S) ** 4, duration_s, rng)
    simulated = {"profile": linear_profile(folder, 0.25, 25, 0.002), "kvBlocks": 400, "startup": "2s"}
    keys = {
        "engine": {"kind": "mock", "blockSize": 64},
        "targets": {"ttft": "4s", "itl": "70ms"},
        "simulated": simulated,
    }
    with running(write_spec(folder, **keys)) as up, ThreadPoolExecutor() as threads:
        watched = {"controller": up.processes()["controller"]["pid"], "supervisor": up.process.pid}
        sending = threads.submit(asyncio.run, drive(up.url, "m", independent(times, 1500, 80, rng), outcomes.append))
        while not wait([sending], WAVE_S).done:
            for name, pid in watched.items():
                troughs[f"{name} MiB"].append(psutil.Process(pid).memory_info().rss / 2**20)
                troughs[f"{name} descriptors"].append(psutil.Process(pid).num_fds())
            known = {seen["pid"] for seen in up.processes().values()}
            troughs["workers"].append(len(up.workers("prefill", None) + up.workers("decode", None)))
            troughs["processes that are not listed (the supervisor and its reaper)"].append(
                sum(process.pid not in known for process in marked_processes(up.mark))
            )
        sending.result()
        changes = up.output().count("→")
    print(f"mock: {len(outcomes):,} requests, {sum(bool(o.error) for o in outcomes)} failed, {changes} changes of size")
    for name, values in troughs.items():
        print(f"{name}, after each wave: {' '.join(f'{value:.4g}' for value in values)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), 60 * float(sys.argv[1] if sys.argv[1:] else 20))
