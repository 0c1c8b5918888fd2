"""What `up` keeps, and that it counts each request once through every mishap. On mock pools."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from orchestrator.control.api.client import ControlClient
from orchestrator.errors import TrimtabError
from orchestrator.traffic.trace import read_trace
from tests.support.client import Answer, ask, fresh_prompt, metric
from tests.support.deployment import running, trimtab
from tests.support.specs import linear_profile, model_section, write_spec

pytestmark = pytest.mark.slow
KEYS = {name: {"x-api-key": f"sk-{name}-0123456789abcdef"} for name in ("web", "thrifty")}


def spec_in(folder, top=None, **keys):
    (folder / "keys").write_text("".join(f"{name}: {header['x-api-key']}\n" for name, header in KEYS.items()))
    gateway = {"keysFile": "keys", "clients": {"thrifty": {"tokensPerMinute": 100}}}
    keys = {"engine": {"kind": "mock"}, "simulated": {"profile": linear_profile(folder, step_ms=10)}} | keys
    return write_spec(folder, {"gateway": gateway} | (top or {}), **keys)


def post(up, client="web", prompt="hello", **body):
    body = {"model": "m", "prompt": prompt, "max_tokens": 3} | body
    return httpx.post(f"{up.url}/v1/completions", json=body, headers=KEYS[client], timeout=60)


def stop(up):
    up.process.send_signal(signal.SIGINT)
    return up.process.wait(120)


def wait_until_counted(up, answers):
    """Until the totals are the clients' own."""
    told = [answer.json()["usage"] for answer in answers]
    wanted = len(told), sum(one["prompt_tokens"] for one in told), sum(one["completion_tokens"] for one in told)

    def counted():
        with suppress(TrimtabError):
            return tuple(map(up.usage("web").get, ("requests", "prompt_tokens", "output_tokens")))

    up.wait_for(lambda: counted() == wanted)


def problems(up):
    return " ".join(ControlClient(up.controller).call("GetStatus")["problems"])


def test_with_default_flags_a_restart_keeps_usage_debts_pins_and_a_rollouts_result(tmp_path):
    mock = {"engine": {"kind": "mock"}, "pools": {"aggregated": {"max": 2}}}
    models = {"m": model_section(**mock), "next": model_section(variantOf="m", **mock)}
    spec, env = spec_in(tmp_path, {"models": models}), {"XDG_STATE_HOME": str(tmp_path / "state")}
    with running(spec, env=env, keeps_logs=False) as up:
        assert up.logs.is_relative_to(tmp_path / "state")
        answers = [post(up)]
        assert post(up, "thrifty", fresh_prompt(2000)).is_success
        control = ControlClient(up.controller)
        control.call("Rollout", variant="next", steps=[1], hold_s=1)

        def is_rolled_out():
            with ThreadPoolExecutor(4) as threads:
                answers.extend(threads.map(lambda _: post(up), range(8)))
            return control.call("GetStatus")["models"]["next"]["rollout"]["phase"] == "done"

        up.wait_for(is_rolled_out, 120)
        control.call("Pin", model="next", pools={"aggregated": 1})
        taken = trimtab("up", spec, "--port=0", f"--logs={up.logs}")
        assert taken.returncode == 2 and "another deployment" in taken.stderr
        answers.append(post(up))
        assert stop(up) == 0
    with running(spec, env=env, keeps_logs=False) as up:
        assert post(up, "thrifty").status_code == 429
        answers.append(post(up))
        assert answers[-1].headers["x-variant"] == "next"
        assert "pin" in ControlClient(up.controller).call("GetStatus")["models"]["next"]["pools"]["aggregated"]
        wait_until_counted(up, answers)
        assert up.record_of(answers[0])["variant"] == "m" and list(up.logs.glob("autoscaler-of-next-*"))
        run = trimtab("usage", "--client=web", "--by=day", "--csv", "--controller", up.controller)
        rows = list(csv.DictReader(io.StringIO(run.stdout)))
        assert {row["variant"] for row in rows} == {"m", "next"} and "Gap" not in run.stderr
        assert sum(int(row["requests"]) for row in rows) == len(answers)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    pools = {"prefill": {"max": 1}, "decode": {"min": 2, "max": 2}}
    with running(spec_in(tmp_path_factory.mktemp("state"), pools=pools, router={"maxWaiting": 2})) as deployment:
        yield deployment


def test_totals_are_the_clients_own_through_a_frozen_and_a_killed_controller(up):
    """It stays frozen until the supervisor kills it, and its successor is killed at work."""
    answers, frozen = [], up.signal("controller", signal.SIGSTOP)

    def is_replaced(pid):
        answers.append(post(up))
        now = up.processes()["controller"]
        return now["pid"] not in (pid, None) and now["state"] == "ready"

    up.wait_for(lambda: is_replaced(frozen), 90)
    wait_until_counted(up, answers)
    answers += [post(up) for _ in range(10)]
    killed = up.signal("controller", signal.SIGKILL)
    up.wait_for(lambda: is_replaced(killed))
    wait_until_counted(up, answers)
    assert not ControlClient(up.controller).call("GetUsage")["gaps"]


def test_a_span_that_has_passed_gives_its_offered_load_its_report_and_its_requests(up, tmp_path):
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(began_s := int(time.time()) + 1))
    up.wait_for(lambda: time.time() > began_s)
    with ThreadPoolExecutor(20) as threads:
        answers = list(threads.map(lambda _: post(up, "web", fresh_prompt(1500), max_tokens=7), range(20)))
    refused = [answer for answer in answers if answer.status_code == 503]
    assert refused and post(up, suffix="unsupported").status_code == 400
    for answer in answers:
        up.record_of(answer)
    flags = ("--since", since, "--controller", up.controller)
    assert "estimated" in trimtab("record", "--out", tmp_path / "trace.jsonl", *flags).stdout
    requests = read_trace(tmp_path / "trace.jsonl").requests
    assert len(requests) == 20 and all(1400 < one.input_tokens < 1650 and one.output_tokens == 7 for one in requests)
    result = json.loads(trimtab("report", "--out", tmp_path, "--json", *flags).stdout)
    assert (result["requests"], result["errors"]["HTTP 503"]) == (21, len(refused)) and result["gpu_hours"]
    assert result["timeline"][0]["desired"] == {"prefill": 1, "decode": 2}
    assert "<svg" in (tmp_path / "report.html").read_text()
    request_id = answers[0].headers["x-request-id"]
    assert request_id in trimtab("requests", request_id[:6], *flags[2:]).stdout
    assert request_id in trimtab("requests", "--slowest=50", *flags).stdout
    assert request_id not in trimtab("requests", "--slowest=1000", "--until", since, *flags[2:]).stdout


def test_a_stream_that_moves_to_another_worker_keeps_its_prompts_length(up):
    prompt_tokens, answer = ask(up.url, "hello", headers=KEYS["web"]).usage["prompt_tokens"], Answer()
    with ThreadPoolExecutor() as threads:
        streaming = threads.submit(ask, up.url, "hello", 600, into=answer, headers=KEYS["web"])
        up.wait_for(lambda: len(answer.text) > 200)
        (busy,) = [
            one for one in up.workers("decode") if metric(up.port_url(one), "dynamo_component_inflight_requests")
        ]
        up.signal(busy, signal.SIGKILL)
        streaming.result()
    record = up.record_of(answer)
    assert (answer.usage["prompt_tokens"], answer.usage["total_tokens"]) == (prompt_tokens, prompt_tokens + 600)
    assert (record["prompt_tokens"], record["output_tokens"]) == (prompt_tokens, 600)


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid():
        pytest.skip("only root can mount a disk")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_loses_nothing_unless_up_ends_meanwhile_and_then_the_file_is_named(tmp_path, small_disk):
    def fill():
        with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    with running(spec_in(tmp_path, pools={"aggregated": {"max": 1}}), f"--logs={small_disk}") as up:
        answers = [post(up)]
        fill()
        answers += [post(up) for _ in range(20)]
        up.wait_for(lambda: re.search(r"usage\.db: .*full", problems(up)))
        assert "cannot be stored" in trimtab("usage", "--controller", up.controller).stdout
        (small_disk / "filler").unlink()
        wait_until_counted(up, answers)
        fill()
        up.wait_for(lambda: "usage.db" in problems(up))
        assert post(up).is_success and post(up).is_success and stop(up) == 1
        assert re.search(rf"2 requests is lost.*{Path(small_disk, 'usage.db')}", up.output().replace("\n", " "))
