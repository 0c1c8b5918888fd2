"""`bench` against NVIDIA's AIPerf on the same mock endpoint, and `bench` alone with 500 streams open on one core."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from orchestrator.sources.resolve import fetch
from tests.support.deployment import TRIMTAB, marked_processes, running
from tests.support.specs import SMALL_MODEL, linear_profile, write_spec

RATE, DURATION_S, PROMPT, ANSWER = 3, 40, 1000, 50
POOLS = {"prefill": {"min": 2, "max": 2}, "decode": {"min": 3, "max": 3}}


def bench(url, folder, *arguments, prefix=()):
    command = [*prefix, *TRIMTAB, "bench", url, "--model=m", "--json", f"--out={folder}", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def aiperf(url, folder):
    settings = {
        "url": url,
        "model": "m",
        "tokenizer": str(fetch(SMALL_MODEL, with_weights=False)),
        "endpoint-type": "chat",
        "request-rate": RATE,
        "request-count": RATE * DURATION_S,
        "isl": PROMPT,
        "osl": ANSWER,
        "extra-inputs": "ignore_eos:true",
        "artifact-dir": folder,
        "ui": "none",
    }
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    tool = [find_uv_bin(), "tool", "run", f"--python={sys.executable}", "aiperf==0.13.0", "profile"]
    switches = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
    subprocess.run([*tool, *switches, *flags], check=True, stdout=subprocess.DEVNULL)
    export = json.loads((folder / "profile_export_aiperf.json").read_text())
    return export["time_to_first_token"]["p50"], export["inter_token_latency"]["p50"]


def agreement(up, folder):
    lengths = (f"--input-tokens={PROMPT}", f"--output-tokens={ANSWER}")
    ours = bench(up.url, folder, "--workload=steady", f"--rate={RATE}", f"--duration={DURATION_S}s", *lengths)
    for name, theirs in zip(("ttft", "itl"), aiperf(up.url, folder), strict=True):
        median = ours[f"{name}_p50_ms"]
        print(f"mock, median {name.upper()}: bench {median:.1f} ms, AIPerf {theirs:.1f} ms, {median / theirs:.3f}x")


def streams(up, folder):
    core, *others = os.sched_getaffinity(0)
    for thread in (thread for process in marked_processes(up.mark) for thread in process.threads()):
        os.sched_setaffinity(thread.id, others)
    one_core = ("taskset", "-c", str(core))
    many = ("--workload=steady", "--rate=30", "--duration=45s", "--input-tokens=20", "--output-tokens=450")
    result = bench(up.url, folder, *many, prefix=one_core)
    count = 30 * 450 * result["itl_p50_ms"] / 1000
    print(f"about {count:.0f} streams open: p99 lateness {result['lateness_p99_ms']} ms, {result['failed']} failed")


def main(folder):
    simulated = {"profile": linear_profile(folder, 0.2, 40, 0), "kvBlocks": 4000}
    with running(write_spec(folder, engine={"kind": "mock"}, pools=POOLS, simulated=simulated)) as up:
        for part in sys.argv[1:] or ["agreement", "streams"]:
            {"agreement": agreement, "streams": streams}[part](up, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
