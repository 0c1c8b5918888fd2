"""One decision for 1,000 workers, `simulate` against the bare simulator, and a trace ten times as long."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

from orchestrator.simulator.dynamo import write_requests
from orchestrator.simulator.replay import cluster_of
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import TRIMTAB
from tests.support.fleet import Fleet
from tests.support.specs import linear_profile, offline_model, write_spec

BARE = """
import json, os, sys
os.environ["DYN_LOG"] = "error"
from dynamo._core import KvRouterConfig, run_mocker_trace_replay
trace, prefill, decode, router = json.loads(sys.argv[1])
run_mocker_trace_replay([trace], prefill_engine_args=prefill, decode_engine_args=decode, num_prefill_workers=5,
    num_decode_workers=6, router_mode="kv_router", router_config=KvRouterConfig(**router), trace_block_size=512,
    capture_per_request=True, capture_planner_details=False).per_request
"""


def decision():
    fleet = Fleet(prefill=500, decode=500, most=2000, gpu_budget=1000)
    fleet.run(1500, rate=2500)
    times_ms = [seconds * 1000 for seconds in fleet.decision_times_s]
    spread = f"median {median(times_ms):.1f} ms, p99 {quantiles(times_ms, n=100)[-1]:.1f}, worst {max(times_ms):.1f}"
    print(f"one decision, {sum(fleet.sizes()):,} workers: {spread}")


def seconds_of(*command):
    """Of CPU, which other work on the machine disturbs less."""
    before = os.times()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def replays(folder):
    pools = {"prefill": {"initial": 5, "max": 20}, "decode": {"initial": 6, "max": 20}}
    simulated = {"profile": linear_profile(folder, 0.08), "kvBlocks": 598}
    spec = write_spec(folder, source=offline_model(folder), pools=pools, simulated=simulated)
    took_s = {}
    for duration_s in (360, 3600):
        rng, trace = random.Random(0), folder / f"{duration_s}.jsonl"
        write_requests(independent(arrivals(lambda _: 10, duration_s, rng), 4000, 300, rng), trace)
        took_s[duration_s] = seconds_of(*TRIMTAB, "simulate", spec, "--trace", trace, "--out", folder)
    cluster = cluster_of(load_subject(spec, None), folder)
    engines = [json.dumps({"engine": engine}) for engine in cluster.engines.values()]
    bare_s = seconds_of(sys.executable, "-c", BARE, json.dumps([str(trace), *engines, cluster.router]))
    print(f"simulate, 36,000 requests: {took_s[3600]:.1f} s, {took_s[3600] / bare_s:.2f}x the bare simulator")
    print(f"ten times the trace: {took_s[3600] / took_s[360]:.1f}x the time")


if __name__ == "__main__":
    decision()
    with tempfile.TemporaryDirectory() as name:
        replays(Path(name))
