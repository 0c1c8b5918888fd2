"""A cache hit is the KV that was stored, whatever pages the attention backend has."""

import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest

from cache.lmcache import CachePorts, server_arguments
from cache.tiers import Tiers
from orchestrator.backends.local.host import claim_free_port
from orchestrator.sources.resolve import fetch
from tests.support.engine import engine_settings, run_in_engine
from tests.support.specs import SMALL_MODEL
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cpu_engine, pytest.mark.cpu_only]

RIGHT = {"is_same": True, "spares_others": True}
# The connector as it would be on a layout that it does not understand.
BLIND = """
from trimtab_worker import cache_connector
from trimtab_worker.cache_connector import LMCacheMPConnector
cache_connector.whole_blocks = lambda pages, blocks: pages
"""


def is_healthy(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/healthcheck").is_success


@pytest.fixture(scope="module")
def round_trips(tmp_path_factory, cpu_python):
    folder = tmp_path_factory.mktemp("tier")
    environment, model = engine_settings(cpu_python, folder), str(fetch(SMALL_MODEL, with_weights=False))
    (folder / "path/blind.py").write_text(BLIND)
    with ExitStack() as stack:
        ports = CachePorts(*(claim_free_port(stack) for _ in range(3)), "@")
        arguments = server_arguments(Tiers(256, 2**28), ports, on_gpu=False)
        command = [cpu_python, "-P", "-m", "trimtab_worker.cache_main", "server", *arguments]
        stack.callback(stack.enter_context(subprocess.Popen(command, env=environment, cwd=folder)).kill)
        wait_for(lambda: is_healthy(ports.http), 120)
        script = "tests/support/tier_round_trip.py"
        yield lambda module: run_in_engine(cpu_python, folder, script, model, ports.requests, module)


def test_whole_blocks_go_out_and_come_back_and_no_other_block_changes(round_trips):
    outcomes = round_trips("trimtab_worker.cache_connector")
    assert len(outcomes) == 12 and outcomes == dict.fromkeys(outcomes, RIGHT)


def test_a_worker_whose_tier_would_copy_the_wrong_bytes_refuses_to_start(round_trips):
    outcomes = round_trips("blind")
    split = [outcome for case, outcome in outcomes.items() if case.endswith(" 64")]
    assert len(split) == 6 and all("a hit would give wrong answers" in outcome for outcome in split), outcomes
    assert [outcome for case, outcome in outcomes.items() if case.endswith(" 256")] == [RIGHT] * 6
