"""`batch` on mock pools: python -m benchmarks.batch_jobs [throughput] [memory] [beside-live] [long-rows]"""

import asyncio
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import aiohttp
import psutil

from orchestrator.control.api.client import ControlClient
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import attainment, percentile_ms
from orchestrator.traffic.workloads import arrivals, independent
from tests.support.deployment import running, trimtab
from tests.support.jobs import batch_arguments, batch_job, ids_in, row, write_rows
from tests.support.specs import linear_profile, write_spec
from tests.support.waiting import wait_for

ROWS, MOCK = 100_000, {"kind": "mock", "blockSize": 32}
FLEET_RATE = 775  # requests a second that a daily job needs of about 100 GPUs
LIVE_S = 120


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
    """The two take turns on the same number of rows. `batch` is timed as a whole command, its search included."""
    write_rows(folder, ROWS, max_tokens=8)
    keys = {"pools": {"aggregated": {"max": 1}}, "simulated": {"profile": linear_profile(folder, 0.005, 10)}}
    with running(write_spec(folder, engine=MOCK, router={"queue": "none"}, **keys)) as up:
        rates = {size: asyncio.run(bare_rate(up.url, size, 4000)) for size in (128, 256, 384, 512, 1024)}
        best, bare, ours = max(rates, key=rates.get), [], []
        for _ in range(4):
            bare.append(asyncio.run(bare_rate(up.url, best, ROWS)))
            began_s = time.monotonic()
            assert trimtab(*batch_arguments(up.url, folder)).returncode == 0
            ours.append(ROWS / (time.monotonic() - began_s))
            (folder / "out.jsonl").unlink()
    turns = ", ".join(f"{mine / theirs:.2f}" for mine, theirs in zip(ours, bare, strict=True))
    print(
        f"mock: batch {fmean(ours):.0f} rows/s, {fmean(ours) / fmean(bare):.2f}x a bare loop ({turns} by turn) "
        f"at its best concurrency of {best}, and {fmean(ours) / FLEET_RATE:.2f}x {FLEET_RATE} a second"
    )


def memory(folder):
    """A job's memory peaks when it checks its input, and again when it resumes near the end."""
    ids, peaks = write_rows(folder, 1_000_000, max_tokens=1), []
    with running(write_spec(folder, engine=MOCK, pools={"aggregated": {"max": 1}})) as up:
        with batch_job(up.url, folder) as process:
            wait_for(lambda: (folder / "out.jsonl").exists() and (folder / "out.jsonl").stat().st_size > 100_000, 300)
            peaks.append(psutil.Process(process.pid).memory_info().rss)
        (folder / "out.jsonl").write_text("".join(f'{{"custom_id": "{name}"}}\n' for name in ids[:-3000]))
        with batch_job(up.url, folder) as process:
            status = Path(f"/proc/{process.pid}/status")
            while process.poll() is None:
                peaks += [
                    1024 * int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM")
                ]
                time.sleep(0.1)
            assert process.returncode == 0
    print(f"mock: a million rows, begun and then resumed at the last 3,000: at most {max(peaks) / 1e6:.0f} MB")


def beside_live(folder, row_tokens=500):
    write_rows(folder, 5_000_000 // row_tokens, " time" * row_tokens, max_tokens=40)
    simulated, targets = {"profile": linear_profile(folder, 0.1, 20, 0.0015)}, LatencyTargets(2, 0.05, 0.95)
    pools = {"prefill": {"initial": 2}, "decode": {"initial": 2}}

    def live_run(up):
        rng, outcomes = random.Random(0), []
        asyncio.run(drive(up.url, "m", independent(arrivals(lambda _: 4, LIVE_S, rng), 1500, 60, rng), outcomes.append))
        pools = ControlClient(up.controller).call("GetStatus")["models"]["m"]["pools"]
        sizes = ":".join(str(pools[role]["desired"]) for role in ("prefill", "decode"))
        itl_ms = percentile_ms((outcome.itl_s for outcome in outcomes), 95)
        ttft_ms = percentile_ms((outcome.ttft_s for outcome in outcomes), 95)
        return (
            f"live attainment {attainment(outcomes, targets):.1%}, p95 TTFT {ttft_ms:.0f} of 2,000 ms, "
            f"p95 ITL {itl_ms:.0f} of 50 ms, pools at {sizes} after {up.output().count('→')} changes"
        )

    spec = write_spec(folder, engine=MOCK, batch={}, pools=pools, simulated=simulated)
    if row_tokens == 500:  # the live traffic is the same beside any batch
        with running(spec) as up:
            print(f"mock, alone: {live_run(up)}")
    with running(spec) as up, batch_job(up.url, folder):
        print(f"beside a batch: {live_run(up)}")
    print(f"the batch did {len(ids_in(folder / 'out.jsonl')) / LIVE_S:.1f} rows/s")


if __name__ == "__main__":
    parts = {"throughput": throughput, "memory": memory, "beside-live": beside_live}
    parts["long-rows"] = lambda folder: beside_live(folder, 7000)
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as name:
            parts[part](Path(name))
