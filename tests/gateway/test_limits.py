"""The sidecar's decisions, in virtual time."""

import itertools
from collections import Counter

import pytest

from orchestrator.gateway.decode_queue import Room, Use
from orchestrator.gateway.limits import MAX_HOLD_S, Limiter, Limits, Load, Question
from orchestrator.gateway.tenants import Lanes, Tenants
from orchestrator.pools import Role, WorkerCounts
from orchestrator.scaling.observation import ModelObservation, Observation, PoolObservation
from orchestrator.spec.choices import Priority
from orchestrator.spec.model import Spec
from orchestrator.usage.record import Record
from tests.support.control_plane import model

ITL_S = 0.02
SPEC = Spec.model_validate(
    {"models": {"m": model()}, "gateway": {"keysFile": "k", "clients": {"vip": {"priority": "High"}}}}
)


class Door:
    def __init__(self, **limits):
        self.verdicts, self.now_s, self._tickets, self._numbers = {}, 0, itertools.count(), itertools.count()
        self.questions, self.limiter = {}, Limiter(self.verdicts.__setitem__)
        self.limiter.hear(Limits(**limits), 0, 0)

    def ask(self, client="web", **fields):
        ticket = str(next(self._tickets))
        question = self.questions[ticket] = Question(ticket, client, "m", **fields)
        self.limiter.ask(question, self.now_s)
        return ticket

    def end(self, ticket, prompt=0, output=0, **fields):
        counts = {"prompt_tokens": prompt, "output_tokens": output, "itl_s": ITL_S}
        record = Record(id="", time_s=0, client=self.questions[ticket].client, **counts, **fields)
        self.limiter.end(ticket, record, next(self._numbers), self.now_s)
        self.limiter.advance(self.now_s)

    def wait(self, seconds):
        self.now_s += seconds
        self.limiter.advance(self.now_s)

    def statuses(self, tickets):
        return [self.verdicts[ticket].status if ticket in self.verdicts else None for ticket in tickets]


def door_before(kv_tokens=16_384, answers=256, max_waiting=512):
    return Door(rooms={"m": Room(kv_tokens, answers, 256, max_waiting)})


@pytest.mark.parametrize("is_logged_in_time", [True, False])
def test_abandoned_streams_use_up_a_budget_by_the_third(is_logged_in_time):
    door, tickets = Door(), []
    for _ in range(3):
        tickets.append(door.ask(prompt_tokens=1800, tokens_per_minute=3000))
        if is_logged_in_time and door.statuses(tickets[-1:]) == [200]:
            door.end(tickets[-1], 1800, 30, status=499)
        door.wait(0.5)
    assert door.statuses(tickets) == [200, 200, 429]
    door.wait(door.verdicts[tickets[2]].retry_s)
    assert door.statuses([door.ask(tokens_per_minute=3000)]) == [200]


def test_the_controllers_debts_replace_only_the_charges_that_it_has_seen():
    door = Door()
    for _ in range(2):
        door.end(door.ask(tokens_per_minute=600), 500)
    door.limiter.hear(Limits({"web": (700, 0)}), 1, 0)
    assert door.verdicts[door.ask(tokens_per_minute=600)].retry_s == 60


def test_open_requests_are_bounded_and_a_place_is_free_however_one_ends():
    door = Door()
    tickets = [door.ask(max_concurrent=2) for _ in range(4)]
    door.end(tickets[0], status=499)
    door.wait(0.5)
    assert door.statuses([*tickets, door.ask("other", max_concurrent=2)]) == [200, 200, 200, 429, 200]
    door.end(tickets[3], status=429)
    late = door.ask(max_concurrent=2)
    assert door.statuses([late]) == [None]
    door.end(late, status=499)
    door.limiter.end_all(door.now_s)
    assert door.statuses([door.ask(max_concurrent=2) for _ in range(3)]) == [200, 200, None]


def test_a_request_whose_end_is_logged_before_its_question_takes_no_place():
    door = Door()
    door.limiter.end("0", Record(id="", time_s=0), 0, 0)
    door.ask(max_concurrent=1)
    assert door.statuses([door.ask(max_concurrent=1)]) == [200]


@pytest.mark.parametrize("bursts", [(100, 100), (100, 0), (15, 5)])
def test_two_gateways_share_a_clients_limit_however_its_requests_fall(bursts):
    tenants, doors = Tenants(), [Door(), Door()]

    def exchange():
        for name, door in enumerate(doors):
            door.limiter.hear(tenants.limits_for(str(name), door.limiter.report(door.now_s), door.now_s), 0, door.now_s)
        for door in doors:
            door.wait(0.25)

    for _ in range(2):
        exchange()
    for door, count in zip(doors, bursts, strict=True):
        for _ in range(count):
            door.ask(max_concurrent=20)
    for _ in range(8):
        exchange()
    assert 20 <= sum(verdict.status == 200 for door in doors for verdict in door.verdicts.values()) <= 25


@pytest.mark.parametrize(("flood", "other"), [("low", "high"), ("normal", "high"), ("normal", "normal")])
@pytest.mark.parametrize("room", [{"kv_tokens": 16_384}, {"kv_tokens": 10**6, "answers": 4}])
def test_a_flood_of_long_answers_leaves_room_for_another_client(flood, other, room):
    door = door_before(**room)
    tickets = [door.ask("flood", max_tokens=2000, priority=Priority(flood), has_rivals=True) for _ in range(90)]
    counts = Counter(door.statuses(tickets))
    assert 3 <= counts[200] <= 6 and counts[503] == (90 - 64 - counts[200] if flood == "low" else 0)
    for _ in range(30):
        small = door.ask("other", prompt_tokens=300, max_tokens=20, priority=Priority(other), has_rivals=True)
        assert door.statuses([small]) == [200]
        door.end(small, 300, 20)
        door.wait(0.2)
    door.end(tickets[0], 10, 2000)
    door.wait(0.2)
    assert door.statuses(tickets[counts[200] : counts[200] + 1]) == [200]
    door.wait(MAX_HOLD_S)
    assert None not in door.statuses(tickets)


def test_a_client_whose_answers_are_short_or_share_a_prefix_is_not_held_for_its_limit():
    door, usual = door_before(100_000), {"prompt_tokens": 8000, "max_tokens": 4000, "has_rivals": True}
    door.end(door.ask(**usual), 8000, 50, cached_tokens=7900)
    assert set(door.statuses([door.ask(**usual) for _ in range(200)])) == {200}


def test_a_request_larger_than_all_of_the_room_still_gets_its_turn():
    door = door_before()
    door.ask("other", prompt_tokens=100, max_tokens=10, has_rivals=True)
    assert door.statuses([door.ask(prompt_tokens=50_000, has_rivals=True) for _ in range(2)]) == [200, None]


@pytest.mark.parametrize(("queued", "short"), [(0, Role.DECODE), (8, Role.PREFILL)])
def test_requests_that_wait_at_the_gateway_are_backlog_of_the_pool_that_is_short(queued, short):
    tenants, one = Tenants(), WorkerCounts(ready=1)
    tenants.limits_for("gateway", Load(decode={"m": Use(9000, 10, 70)}), 0)
    pools = {Role.PREFILL: PoolObservation(one, router_backlog=queued), Role.DECODE: PoolObservation(one)}
    seen = tenants.with_waiting(Observation(1, {"m": ModelObservation(pools, None)}), SPEC.shares()).models["m"]
    assert seen.pools[short].backlog == 70 + queued


def test_a_client_that_turns_heavy_gets_a_lane_and_the_other_heavy_ones_keep_theirs():
    lanes, clients = Lanes(), [*"abcdefgh", "vip"]

    def classes(**tokens):
        return lanes.classes(clients, SPEC.gateway, tokens)

    before = classes(a=100, b=100, c=100, d=90, e=10)
    assert classes(a=100, b=100, c=100, d=90, e=120) == before and before["vip"].startswith("high")
    after = classes(a=100, b=100, c=100, d=90, h=200)
    assert {client for client in clients if after[client] != before[client]} == {"d", "h"}
    assert (after["h"], after["d"]) == (before["d"], "standard") == (before["d"], classes(h=900, a=100)["a"])
