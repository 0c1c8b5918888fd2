"""`batch` on mock pools: python -m benchmarks.batch_jobs [throughput] [memory] [beside-live]"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil

from orchestrator.control.api.client import ControlClient
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.driver import drive
from orchestrator.traffic.score import attainment
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import TRIMTAB, running, trimtab
from tests.support.jobs import ids_in, row, write_rows
from tests.support.specs import linear_profile, write_spec
from tests.support.waiting import wait_for

ROWS, MOCK = 12_000, {"kind": "mock", "blockSize": 32}


def files(folder):
    return "--input", folder / "in.jsonl", "--output", folder / "out.jsonl"


@contextmanager
def job(url, folder):
    with subprocess.Popen(
        [*TRIMTAB, "batch", url, *files(folder)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


async def bare_rate(url, concurrency, count):
    bodies = (json.loads(row(f"{concurrency}-{index}", max_tokens=8))["body"] for index in range(count))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:

        async def loop():
            for body in bodies:
                await (await session.post(f"{url}/v1/chat/completions", json=body)).json()

        began_s = time.monotonic()
        await asyncio.gather(*(loop() for _ in range(concurrency)))
        return count / (time.monotonic() - began_s)


def throughput(folder):
    write_rows(folder, ROWS, max_tokens=8)
    simulated = {"profile": linear_profile(folder, 0.005, 10)}
    with running(
        write_spec(folder, engine=MOCK, pools={"aggregated": {"max": 1}}, simulated=simulated, router={"queue": "none"})
    ) as up:
        rates = {concurrency: asyncio.run(bare_rate(up.url, concurrency, 2000)) for concurrency in (64, 128, 256, 512)}
        ours = json.loads(trimtab("batch", up.url, *files(folder), "--json").stdout)["rows_per_s"]
    best = max(rates, key=rates.get)
    print(f"mock: batch {ours:.0f} rows/s, {ours / rates[best]:.2f}x a bare loop at its best concurrency of {best}")


def memory(folder):
    """A job's memory peaks when it checks its input, and again when it resumes near the end."""
    ids, peaks = write_rows(folder, 1_000_000, max_tokens=1), []
    with running(write_spec(folder, engine=MOCK, pools={"aggregated": {"max": 1}})) as up:
        with job(up.url, folder) as process:
            wait_for(lambda: (folder / "out.jsonl").exists() and (folder / "out.jsonl").stat().st_size > 100_000, 300)
            peaks.append(psutil.Process(process.pid).memory_info().rss)
        (folder / "out.jsonl").write_text("".join(f'{{"custom_id": "{name}"}}\n' for name in ids[:-3000]))
        with job(up.url, folder) as process:
            status = Path(f"/proc/{process.pid}/status")
            while process.poll() is None:
                peaks += [
                    1024 * int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM")
                ]
                time.sleep(0.1)
            assert process.returncode == 0
    print(f"mock: a million rows, begun and then resumed at the last 3,000: at most {max(peaks) / 1e6:.0f} MB")


def beside_live(folder):
    write_rows(folder, 50_000, " word" * 500, max_tokens=40)
    simulated, targets = {"profile": linear_profile(folder, 0.1, 20, 0.0015)}, LatencyTargets(2, 0.05, 0.95)
    pools = {"prefill": {"initial": 2}, "decode": {"initial": 2}}

    def live_run(up):
        rng, outcomes = random.Random(0), []
        asyncio.run(drive(up.url, "m", independent(arrivals(lambda _: 4, 60, rng), 1500, 60, rng), outcomes.append))
        pools = ControlClient(up.controller).call("GetStatus")["models"]["m"]["pools"]
        sizes = ":".join(str(pools[role]["desired"]) for role in ("prefill", "decode"))
        return f"live attainment {attainment(outcomes, targets):.1%}, pools {sizes}"

    with running(write_spec(folder, engine=MOCK, batch={}, pools=pools, simulated=simulated)) as up:
        print(f"mock, alone: {live_run(up)}")
        with job(up.url, folder):
            print(f"beside a batch: {live_run(up)}")
    print(f"the batch did {len(ids_in(folder / 'out.jsonl')) / 60:.1f} rows/s")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["throughput", "memory", "beside-live"]:
        with tempfile.TemporaryDirectory() as name:
            {"throughput": throughput, "memory": memory, "beside-live": beside_live}[part](Path(name))
