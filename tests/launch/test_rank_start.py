"""Dynamo's start-up for several ranks, without an engine: it can deadlock if it has too few threads."""

import os
import subprocess
import sys

from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from tests.support.launch import PORTS, site_for

# As in Dynamo's vLLM worker, the relays are made while each rank's publisher is still registering.
START = """
import asyncio, os
from dynamo.llm import FpmEventRelay, WorkerMetricsPublisher
from dynamo.runtime import DistributedRuntime

async def main():
    endpoint = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp").endpoint("a.b.c")
    kept = []
    for _ in range(12):
        publishers = [WorkerMetricsPublisher() for _ in range(8)]
        registered = asyncio.gather(*(publisher.create_endpoint(endpoint) for publisher in publishers))
        kept += [publishers, [FpmEventRelay(endpoint=endpoint, zmq_endpoint="ipc://steps") for _ in range(8)]]
        await registered
    print("started", flush=True)
    os._exit(0)

asyncio.run(main())
"""


def test_a_worker_of_eight_ranks_starts_on_two_cores(tmp_path):
    site = site_for(tmp_path, pools={"decode": {"gpus": 8, "dataParallel": 8}})
    environment = {**os.environ, **worker_command(site, Role.DECODE, PORTS).environment, "DYN_FILE_KV": "discovery"}
    del environment["DYN_SYSTEM_PORT"]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = ["taskset", "-c", cores, sys.executable, "-c", START]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.stdout.endswith("started\n"), run.stderr
