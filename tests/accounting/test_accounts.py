"""The books, in virtual time, from reports in the forms that `tests/e2e/test_tenants.py` gets from the real senders."""

import json
import uuid

import msgspec
import pytest

from orchestrator.accounting.accounts import Accounts, Books
from orchestrator.accounting.counters import MAX_NAMED
from orchestrator.accounting.ledger import MAX_ROWS
from orchestrator.accounting.totals import client_and_model
from orchestrator.spec.model import Spec
from tests.support.control_plane import EPOCH_S, model

HOUR_S, DAY_S = 3600, 86_400


class Desk:
    """One prefill and two decode GPUs, at 3 an hour."""

    def __init__(self, **gateway):
        top = {"gateway": {"keysFile": "keys", **gateway}, "prices": {"H100": 3}}
        self.spec = Spec.model_validate({"models": {"m": model()}} | top)
        self.accounts, self.now_s = Accounts(), EPOCH_S
        self.wait(0)

    def wait(self, seconds, step_s=1):
        for _ in range(max(seconds // step_s, 1)):
            self.now_s += min(step_s, seconds)
            self.accounts.tick(self.spec, {key: 1 + key.role.decodes for key, _ in self.spec.pools()}, self.now_s)

    def gateway(self, key, client="web", prompt=100, output=10, meter=None, **fields):
        usage = json.dumps({"prompt_tokens": prompt, "completion_tokens": output})
        entry = {"key": key, "client": client, "body_model": "m", "cluster": "m", "status": 200, "flags": "-"}
        entry |= {"began_ms": str(self.now_s * 1000), "sent_ms": 0, "total_ms": 500}
        entry["meter"] = {"usage": usage, "has_finished": True} if meter is None else meter
        self.accounts.take("gateway", entry | fields, self.now_s)

    def frontend(self, key, hashes=(), **fields):
        request = {"request_id": key, "request_received_ms": self.now_s * 1000, "model": "m", "input_tokens": 99}
        request |= {
            "output_tokens": 5,
            "ttft_ms": 100,
            "total_time_ms": 200,
            "replay": {"input_sequence_hashes": hashes},
        }
        line = json.dumps({"event": {"request": request | fields}})
        self.accounts.take("frontend", {"variant": "m", "line": line}, self.now_s)

    def serve(self, client="web", hashes=(), **fields):
        self.frontend(key := str(uuid.uuid4()), hashes)
        self.gateway(key, client, **fields)
        return self.accounts.trail.records[-1]

    def usage(self, since_s=DAY_S):
        _, rows = self.accounts.books.ledger.since(self.now_s - since_s, self.spec)
        return {client_and_model(key)[0]: totals for key, totals in rows.items()}

    def blocked(self):
        return self.accounts.books.budgets.blocked_until_s(self.spec.gateway, self.now_s)

    def restart(self):
        stored, self.accounts = msgspec.json.encode(self.accounts.books), Accounts()
        self.accounts.books = msgspec.json.decode(stored, type=Books)
        self.wait(0)


def test_a_request_is_counted_once_whichever_report_comes_first_or_never():
    desk, keys = Desk(), [str(uuid.uuid4()) for _ in range(4)]
    desk.frontend(keys[0])
    for key in keys[:3]:
        desk.gateway(key)
    for key in (f"{keys[1]}-0", f"{keys[1]}-1", keys[3]):
        desk.frontend(key)
    desk.wait(100)
    totals = desk.usage()["web"]
    assert (totals.requests, totals.judged, totals.attained, totals.prompt_tokens, totals.errors) == (3, 2, 2, 300, 0)


@pytest.mark.parametrize(
    ("fields", "status", "tokens"),
    [
        ({"flags": "DC", "meter": {"first_ms": 1}}, 499, 104),
        ({"flags": "DC"}, 200, 110),
        ({"flags": "UC", "meter": {}}, 502, 104),
        ({"meter": {"has_failed": True}}, 502, 104),
    ],
)
def test_a_stream_that_ends_early_is_an_error_and_is_charged_what_it_got(fields, status, tokens):
    record = Desk().serve(**fields)
    assert (record.status, record.attains, record.prompt_tokens + record.output_tokens) == (
        status,
        status == 200,
        tokens,
    )


def test_the_wait_at_the_gateway_and_for_decode_count_towards_ttft():
    desk, key = Desk(), str(uuid.uuid4())
    desk.frontend(key, kv_transfer_estimated_latency_ms=1000, total_time_ms=1200)
    desk.gateway(key, sent_ms=1000)
    (record,) = desk.accounts.trail.records
    assert (record.ttft_s, record.itl_s, record.attains) == (pytest.approx(2.1), 0.025, False)


def test_hashes_show_a_shared_prefix_within_one_deployment_only():
    desk = Desk()
    first = desk.serve(hashes=[1, 2]).prefix_hashes
    desk.restart()
    second = desk.serve(hashes=[1, 3]).prefix_hashes
    assert first[:8] == second[:8] != Desk().serve(hashes=[1]).prefix_hashes and first != second


def test_gpu_time_goes_by_each_pools_tokens_and_all_of_it_is_someones():
    desk = Desk()
    desk.serve("reader", prompt=900, output=10)
    desk.serve("writer", prompt=100, output=90)
    desk.wait(30)
    desk.restart()
    desk.wait(90)
    usage = desk.usage()
    assert {client: totals.gpu_ms / 60_000 for client, totals in usage.items()} == pytest.approx(
        {"reader": 1.1, "writer": 1.9, "(idle)": 3}
    )
    assert sum(totals.cost_millionths for totals in usage.values()) == pytest.approx(300_000, abs=3)


def test_a_year_of_usage_is_coarsened_and_still_adds_up():
    desk = Desk()
    for _ in range(365 * 2):
        desk.serve()
        desk.wait(12 * HOUR_S, 12 * HOUR_S)
    assert desk.usage(400 * DAY_S)["web"].requests == 730 and desk.usage(30 * DAY_S)["web"].requests in (60, 61)
    assert len(desk.accounts.books.ledger.periods) < 400


def test_ten_thousand_clients_keep_their_totals_in_bounded_rows_and_labels():
    desk = Desk()
    for _ in range(4):
        for number in range(10_000):
            desk.gateway(None, f"client-{number}", prompt=1 + number)
        desk.wait(60, 30)
    books = desk.accounts.books
    assert sum(len(period.rows) for period in books.ledger.periods) <= MAX_ROWS
    assert desk.usage()["client-7"].prompt_tokens == 32
    assert len(books.counters.rows) <= MAX_NAMED + 1 and "client-9999" in books.counters.named
    assert sum(totals.requests for totals in books.counters.rows.values()) == 40_000


def test_what_is_overspent_is_waited_off_across_a_restart():
    desk = Desk(clients={"web": {"tokensPerMinute": 600}})
    desk.serve("other", prompt=10**6)
    desk.serve(prompt=590)
    assert not desk.blocked()
    desk.serve(prompt=290)
    desk.restart()
    desk.wait(29)
    assert desk.blocked() == {"web": EPOCH_S + 30}
    desk.wait(1)
    assert not desk.blocked()


def test_a_client_that_turns_heavy_gets_a_lane_and_the_other_heavy_ones_keep_theirs():
    desk, clients = Desk(clients={"vip": {"priority": "High"}}), [*"abcdefgh", "vip"]

    def classes(**tokens):
        return desk.accounts.lanes.classes(clients, desk.spec.gateway, tokens)

    before = classes(a=100, b=100, c=100, d=90, e=10)
    assert classes(a=100, b=100, c=100, d=90, e=120) == before and before["vip"].startswith("high")
    after = classes(a=100, b=100, c=100, d=90, h=200)
    assert {client for client in clients if after[client] != before[client]} == {"d", "h"}
    assert (after["h"], after["d"]) == (before["d"], "standard") == (before["d"], classes(h=900, a=100)["a"])
