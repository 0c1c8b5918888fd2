"""The gpu engine's command lines, given to Dynamo's, vLLM's and LMCache's own parsers."""

import json
import os
import subprocess

import pytest

from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from tests.support.launch import PORTS, flags, site_for

pytestmark = pytest.mark.cpu_engine

PARSE = """
import argparse, json, sys
from dynamo.vllm.args import parse_args
from lmcache.cli.commands.server import ServerCommand

workers, server = json.load(sys.stdin)
parser = argparse.ArgumentParser()
ServerCommand().add_arguments(parser)
seen = [parser.parse_args(server).chunk_size]
for arguments in workers:
    try:
        engine = parse_args(arguments).engine_args
    except (SystemExit, ValueError):
        seen.append("refused")
    else:
        seen.append([engine.tensor_parallel_size, engine.block_size, engine.kv_transfer_config.kv_connector])
print(json.dumps(seen))
"""


def test_upstream_accepts_the_gpu_command_lines(tmp_path, cpu_python):
    cache = {"cpu": "400Gi", "disk": {"size": "1Ti", "path": "/mnt/nvme", "compression": "fp8"}}
    split = site_for(tmp_path, cache=cache, pools={"prefill": {"gpus": 4}, "decode": {"gpus": 2}})
    whole = site_for(tmp_path, cache=cache, pools={"aggregated": {}}, engine={"kvCacheSize": "20Gi"})
    commands = [
        worker_command(site, role, PORTS)
        for site, role in [(split, Role.PREFILL), (split, Role.DECODE), (whole, Role.AGGREGATED)]
    ]
    workers = [command.arguments[command.arguments.index("--") + 1 :] for command in commands]
    given = [[*workers, [*workers[1], "--no-such-flag"]], json.loads(flags(commands[0])["cache-server"])]

    run = subprocess.run(
        [cpu_python, "-P", "-c", PARSE],
        input=json.dumps(given),
        capture_output=True,
        text=True,
        env=os.environ | commands[0].environment,
    )

    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == [
        256,
        [4, 256, "MultiConnector"],
        [2, 256, "NixlConnector"],
        [1, 256, "LMCacheMPConnector"],
        "refused",
    ]
