"""Workers that move between prefill and decode while they serve."""

import itertools
import json
import re
import signal
from contextlib import ExitStack, suppress

import pytest

from orchestrator.control.api.client import ControlClient
from orchestrator.shared.prometheus import KV_IN_USE
from orchestrator.signals.worker_metrics import FAILED_READS, READS
from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running, trimtab
from tests.support.load import errors, load, repeatedly
from tests.support.roles import POOLS, change_to, order_change, registrations
from tests.support.specs import QUICK_CPU, write_spec

pytestmark = pytest.mark.timeout(1200)
BLOCK = 32


def pids(up):
    return {name: up.processes()[name]["pid"] for name in up.workers("worker", None)}


def is_registered_once(up):
    return all(registrations(up, role) == (len(up.workers(role)),) * 2 for role in POOLS)


def assert_that_no_started_request_moved(up):
    """When a worker leaves its list, Dynamo calls off the requests that it has yet to take up, and sends them again."""
    log = (up.logs / "frontend.log").read_text()
    called_off = sum(map(int, re.findall(r"Cancelled stream registrations for removed .* cancelled=(\d+)", log)))
    tokens_before_a_move = re.findall(r"migration retry scheduled .*migration\.tokens_completed=(\d+)", log)
    assert set(tokens_before_a_move) <= {"0"} and len(tokens_before_a_move) <= called_off


def sent_to(up, prompt, **worker):
    """What the router says of the request, or None if it does not know that worker in that role yet."""
    with suppress(AssertionError):
        told = ask(up.telling_url, prompt, nvext={"extra_fields": ["worker_id", "timing"], **worker}).nvext
        return told if worker.items() <= told["worker_id"].items() else None


@pytest.mark.slow
def test_a_pinned_ratio_moves_mock_workers_and_loses_no_request(tmp_path):
    with running(write_spec(tmp_path, engine={"kind": "mock"}, roleChange=True, pools=POOLS)) as up:
        first = pids(up)
        with load(up.url, 10, answer_tokens=100) as outcomes:
            for role in ("decode", "prefill") * 2:
                change_to(up, role)
        assert not errors(outcomes) and pids(up) == first
        assert_that_no_started_request_moved(up)
        up.wait_for(lambda: is_registered_once(up))

        status = json.loads(trimtab("status", "--json", "--controller", up.controller).stdout)
        assert [status["models"]["m"]["pools"][role]["role_changes"] for role in POOLS] == [2, 2]
        assert "1 worker changes from decode to prefill" in status["decisions"][-1]["text"]
        assert metric(up.metrics, "trimtab_role_changes_total", role="decode") == 2

        moved = order_change(up, "decode")
        up.kill_and_await_restart(moved)
        up.wait_for(lambda: moved in up.workers("decode") and is_registered_once(up))
        up.kill_and_await_restart("controller")
        up.wait_for(lambda: ControlClient(up.controller).call("GetStatus")["models"])
        assert moved in up.workers("decode")
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(60) == 0


@pytest.mark.cpu_only
@pytest.mark.much_memory
@pytest.mark.parametrize(
    "tiers",
    [
        pytest.param({}, marks=pytest.mark.cpu_engine, id="alone"),
        pytest.param({"cache": {"cpu": "64Mi"}}, marks=pytest.mark.large_engine, id="with a RAM tier"),
    ],
)
def test_real_workers_change_ten_times_under_load_and_give_the_same_answers(tmp_path, tiers):
    keys = tiers | {"roleChange": True, "pools": POOLS, "targets": {"ttft": "60s", "itl": "5s"}}
    with running(write_spec(tmp_path, engine=QUICK_CPU, **keys)) as up:
        first, prompts = pids(up), [f"Count from {number} upwards. {fresh_prompt(40)}" for number in range(4)]
        standing_still = {prompt: ask(up.url, prompt, 8).text for prompt in prompts}
        answered, turns = [], itertools.cycle(prompts)

        def ask_the_next():
            answered.append((prompt := next(turns), ask(up.url, prompt, 8).text))
            ask(up.url, fresh_prompt(10), 2)  # which no worker has cached, and so goes to the idlest

        with ExitStack() as clients:
            for _ in range(2):
                clients.enter_context(repeatedly(ask_the_next, 0))
            for role in ("decode", "prefill") * 5:
                change_to(up, role)
        assert answered and all(text == standing_still[prompt] for prompt, text in answered) and pids(up) == first
        assert_that_no_started_request_moved(up)
        up.wait_for(lambda: is_registered_once(up))
        up.wait_for(lambda: not any(metric(up.port_url(worker), KV_IN_USE) for worker in first))
        assert sum(metric(up.port_url(worker), READS) > 0 for worker in first) > 1
        assert not any(metric(up.port_url(worker), FAILED_READS) for worker in first)
        assert "gets no KV" not in up.output()

        # The router learns of what a worker cached on decode, once that worker is back on prefill.
        ids = {worker: up.worker_id(worker) for worker in first}
        order_change(up, "decode")
        up.wait_for(lambda: is_registered_once(up))
        decoded = {worker: fresh_prompt(4 * BLOCK) for worker in up.workers("decode")}
        for worker, prompt in decoded.items():
            up.wait_for(lambda: sent_to(up, prompt, decode_worker_id=ids[worker]))  # noqa: B023
        back = order_change(up, "prefill")
        unknown = up.wait_for(lambda: sent_to(up, fresh_prompt(4 * BLOCK), prefill_worker_id=ids[back]))
        known = sent_to(up, decoded[back], prefill_worker_id=ids[back])
        assert unknown["timing"]["kv_hit_rate"] < 0.3 and known["timing"]["kv_hit_rate"] > 0.7

        killed = order_change(up, "decode")
        up.kill_and_await_restart(killed, 400)
        up.wait_for(lambda: killed in up.workers("decode") and is_registered_once(up))
        assert up.wait_until_answered(prompts[0], 8).text == standing_still[prompts[0]]
