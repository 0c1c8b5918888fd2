import asyncio
import csv
import itertools
import json
import signal
import socket
import subprocess

import pytest
from aiohttp import web

from orchestrator.report.result import Run, client_warnings
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.timeline import History
from orchestrator.traffic.request import Outcome
from orchestrator.traffic.workloads import WORKLOADS, Shape, requests_of
from tests.support.deployment import TRIMTAB, trimtab
from tests.support.fake_server import serving, stream
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SHORT = ("--model=m", "--workload=steady", "--rate=20", "--duration=1s", "--itl=1s")


def bench(url, folder, *arguments):
    run = trimtab("bench", url, *SHORT, "--out", folder, *arguments)
    assert "<svg" in (folder / "report.html").read_text(), run.stderr
    return run.returncode, json.loads((folder / "result.json").read_text())


def test_errors_are_counted_by_kind_and_the_gate_fails(tmp_path):
    kinds = itertools.cycle(["fine", "refused", "cut", "silent"])

    async def answer(request):
        kind = next(kinds)
        if kind == "silent":
            await asyncio.Event().wait()
        return (
            web.Response(status=503) if kind == "refused" else await stream(request, finish=kind == "fine" and "stop")
        )

    with serving(answer) as url:
        status, result = bench(f"{url}/v1/", tmp_path, "--timeout=1s", "--min-attainment=0.9")
    assert status == 1 and result["errors"].keys() == {"HTTP 503", "cut stream", "timeout"}
    rows = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))
    assert len(rows) == result["requests"] and sum(bool(row["error"]) for row in rows) == result["failed"] < len(rows)


def test_an_endpoint_that_is_down_gets_a_report(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, result = bench(f"127.0.0.1:{closed.getsockname()[1]}", tmp_path)
    assert (status, result["errors"], result["engine"]) == (1, {"cannot connect": result["requests"]}, "unknown")


def test_ctrl_c_keeps_the_results_so_far(tmp_path):
    seen = []

    async def answer(request):
        seen.append(request)
        return await stream(request)

    with (
        serving(answer) as url,
        subprocess.Popen([*TRIMTAB, "bench", url, *SHORT, "--duration=60s", "--out", tmp_path]) as run,
    ):
        wait_for(lambda: len(seen) > 10)
        run.send_signal(signal.SIGINT)
    result = json.loads((tmp_path / "result.json").read_text())
    assert 5 < result["requests"] < 1000 and "stopped early" in result["notes"][0]


def test_the_highest_rate_that_holds_is_found(tmp_path):
    async def answer(request):  # each run begins with the same request, so its length tells where a run begins
        length = len((await request.json())["messages"][0]["content"].split())
        lengths.append(length)
        return await stream(request) if lengths[::-1].index(lengths[0]) < 50 else web.Response(status=503)

    lengths = []
    with serving(answer) as url:
        status, result = bench(url, tmp_path, "--find-max-rate", "--input-tokens=2000")
    assert status == 0 and 35 < result["max_rate"] < 70
    assert result["max_rate"] * 1.1 > min(step["rate"] for step in result["search"] if not step["holds"])


@pytest.mark.parametrize("name", ["chat", "journeys"])
def test_a_workloads_prompts_share_what_it_says_they_share(name):
    first, *later = map(WORKLOADS[name].messages(shape := Shape(1, 60, 2000, 10)), requests_of(name, shape))
    continued = [messages for messages in later if messages[0] == first[0]]
    assert continued and all(messages[-1]["role"] == "user" and messages != first for messages in continued)
    assert (len(continued) == len(later)) == (name == "journeys")


@pytest.mark.parametrize("name", ["steady", "ramp", "sine", "burst"])
def test_every_arrival_pattern_has_the_mean_rate_asked_for(name):
    assert len(requests_of(name, Shape(50, 100, 10, 10))) == pytest.approx(5000, rel=0.05)


def test_a_late_client_is_blamed_only_if_the_server_would_have_held():
    def warnings(outcomes):
        return client_warnings(Run("mock", LatencyTargets(2, 0.05, 0.95), outcomes, None, History()))

    quick, late = Outcome(0, 100, 10, ttft_s=0.1), Outcome(0, 100, 10, ttft_s=2.1, lateness_s=2)
    overloaded = [Outcome(0, 100, 10, ttft_s=40, lateness_s=0.298), Outcome(0, 100, error="503", lateness_s=0.298)]
    assert warnings([quick]) == []
    assert warnings([quick, late])[0].startswith("the client is the bottleneck")
    assert warnings([quick, *overloaded])[0].startswith("the server is the bottleneck")
