"""The start of Dynamo's vLLM worker for several ranks, without an engine."""

import os
import subprocess
from pathlib import Path

import pytest

import orchestrator.worker
from orchestrator.launch.command import dynamo_environment

pytestmark = pytest.mark.cpu_engine

START = """
import asyncio, os, runpy, sys
from unittest.mock import Mock, patch
from dynamo.llm import FpmEventRelay
from dynamo.runtime import DistributedRuntime
from dynamo.vllm import worker_factory
from dynamo.vllm.publisher import DynamoStatLoggerPublisher

async def main():
    endpoint = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp").endpoint("a.b.c")
    kept = []
    for _ in range(20):
        publishers = [DynamoStatLoggerPublisher(endpoint, rank, Mock()) for rank in range(8)]
        await asyncio.sleep(0)
        await worker_factory.WorkerFactory._setup_kv_routing(
            Mock(), None, endpoint, None, consolidator_enabled=False, consolidator_port=None
        )
        assert all(publisher._endpoint_task.done() for publisher in publishers)
        kept += [publishers, [FpmEventRelay(endpoint=endpoint, zmq_endpoint="ipc://steps") for _ in range(8)]]
    print("started", flush=True)
    os._exit(0)

runpy.run_path(sys.argv[1])["install"]()
with patch.object(worker_factory, "state_agent_settings", return_value=None):
    asyncio.run(main())
"""


def test_the_relays_are_made_only_once_every_ranks_publisher_has_registered(tmp_path, cpu_python):
    hook = Path(orchestrator.worker.__file__).with_name("rank_start.py")
    environment = os.environ | dynamo_environment("127.0.0.1", {"DYN_FILE_KV": str(tmp_path / "discovery")})
    command = [cpu_python, "-P", "-c", START, hook]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.stdout.endswith("started\n"), run.stderr
