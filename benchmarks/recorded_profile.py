"""Records one load on the real `cpu` engine, predicts another from that profile, and then runs it."""

import json
import random
import tempfile
from pathlib import Path

from orchestrator.simulator.dynamo import write_requests
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import running, trimtab
from tests.support.specs import QUICK_CPU, write_spec

LOADS = {"recorded": (0.5, 200, 40, 110), "predicted": (0.35, 320, 24, 130)}  # a second, prompt, answer, seconds
FIXED = {"max": 1}
KEYS = {
    "engine": QUICK_CPU | {"kvCacheSize": "512Mi"},
    "targets": {"ttft": "20s", "itl": "1s"},
    "pools": {"prefill": FIXED, "decode": FIXED},
}


def result_of(*arguments):
    run = trimtab(*arguments, timeout_s=900)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def main(folder):
    for seed, (name, (rate, prompt, answer, seconds)) in enumerate(LOADS.items()):
        rng = random.Random(seed)
        requests = independent(arrivals(lambda _, rate=rate: rate, seconds, rng), prompt, answer, rng)
        write_requests(requests, folder / f"{name}.jsonl")

    def bench(up, name):
        return result_of("bench", up.url, "--model=m", "--trace", folder / f"{name}.jsonl", "--out", folder, "--json")

    with running(write_spec(folder, **KEYS)) as up:
        up.wait_until_answered("hello")
        bench(up, "recorded")
        print(trimtab("record", "--profile", folder / "cpu.npz", "--controller", up.controller).stdout)
        (folder / "replay").mkdir()
        spec = write_spec(folder / "replay", simulated={"profile": str(folder / "cpu.npz")}, **KEYS)
        foretold = result_of("simulate", spec, "--trace", folder / "predicted.jsonl", "--out", folder, "--json")
        real = bench(up, "predicted")
    for key in ("ttft_p50_ms", "itl_p50_ms"):
        print(f"{key}: simulated {foretold[key]:.0f}, real {real[key]:.0f}, error {foretold[key] / real[key] - 1:+.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
