"""Both ends of a lease, over loopback and in virtual time."""

import pytest

from orchestrator.worker.handoff.leases import EXPIRY, LEASE_PORT, LEASE_S, REQUEST_ID, Leases, renew, serve


class Prefill:
    def __init__(self):
        self.now_s = 5000.0  # its clock has nothing in common with decode's
        self.leases = Leases(lambda: self.now_s)
        self.server = serve(self.leases, "127.0.0.1")

    def ticket(self, request_id):
        self.leases.grant(request_id)
        host, port = self.server.server_address
        return {"remote_host": host, LEASE_PORT: port, REQUEST_ID: request_id, EXPIRY: 0}

    def close(self):
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture
def prefill():
    prefill = Prefill()
    yield prefill
    prefill.close()


def test_a_renewed_lease_lasts_on_both_sides_and_the_others_end(prefill):
    waiting, _ = prefill.ticket("waiting"), prefill.ticket("abandoned")
    prefill.now_s += LEASE_S - 1
    renew([waiting], clock=lambda: 100)
    prefill.now_s += LEASE_S - 1
    assert prefill.leases.pop_expired() == ["abandoned"] and waiting[EXPIRY] == 100 + LEASE_S
    prefill.now_s += 1
    assert prefill.leases.pop_expired() == ["waiting"]


def test_a_lease_whose_blocks_were_freed_is_not_renewed(prefill):
    tickets = [prefill.ticket("expired"), prefill.ticket("read")]
    prefill.leases.forget(["read"])
    prefill.now_s += LEASE_S
    assert prefill.leases.pop_expired() == ["expired"]
    renew(tickets)
    assert [ticket[EXPIRY] for ticket in tickets] == [0, 0] and not prefill.leases.pop_expired()


def test_a_worker_that_does_not_answer_renews_nothing_and_keeps_no_other_from_it(prefill):
    gone = Prefill()
    tickets = [gone.ticket("a"), prefill.ticket("a")]
    gone.close()
    renew(tickets, clock=lambda: 100)
    assert [ticket[EXPIRY] for ticket in tickets] == [0, 100 + LEASE_S]


def test_a_lease_that_is_given_back_ends_at_once(prefill):
    renew([prefill.ticket("refused")], 0)
    assert prefill.leases.pop_expired() == ["refused"]
