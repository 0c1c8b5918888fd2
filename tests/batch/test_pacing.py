import random
from statistics import median

import pytest

from orchestrator.batch.pacing import Climb, LiveTargets, Pacer


class Server:
    """Runs `slots` requests at a time, each token slower the more it runs. The others wait."""

    def __init__(self, targets=None, noise=0, seed=0):
        self.pacer, self._now_s, self._noise, self._rng = Pacer(), 0, noise, random.Random(seed)
        self.pacer.targets = targets

    def limits(self, rounds, slots=200, tokens=50):
        return [self._round(slots, tokens) for _ in range(rounds)]

    def _round(self, slots, tokens):
        limit, began_s = self.pacer.limit, self._now_s
        itl_s = (0.02 + 0.04 * min(limit / slots, 1)) * self._rng.lognormvariate(0, self._noise)
        ttft_s = 0.1 + tokens * itl_s * max(limit / slots - 1, 0)
        self._now_s += ttft_s + tokens * itl_s
        for index in range(limit):
            if index < 12:
                self.pacer.timed(began_s, self._now_s, ttft_s, itl_s)
            self.pacer.answered(began_s, self._now_s)
        return limit


@pytest.mark.parametrize(("targets", "least", "most"), [(None, 200, 600), (LiveTargets(2, 0.05), 60, 110)])
def test_it_fills_a_server_but_stays_within_live_targets(targets, least, most):
    assert all(least <= limit <= most for limit in Server(targets).limits(60)[30:])


def test_the_first_climb_does_not_rest_below_a_soft_knee():
    rates, climb, limit = {64: 400, 128: 700, 256: 800, 512: 970, 1024: 975}, Climb(), 64
    limits = [limit := climb.next_limit(limit, rates[limit], limit * 2) for _ in range(7)]
    assert limits == [128, 256, 512, 1024, 512, 512, 512]


def test_noise_does_not_ratchet_the_limit_up():
    assert all(128 <= median(Server(noise=0.15, seed=seed).limits(600)[300:]) <= 1024 for seed in range(5))


def test_it_follows_workers_that_come_and_go():
    server = Server()
    server.limits(30)
    assert 1600 <= median(server.limits(60, slots=1600)[30:]) <= 3200
    assert 100 <= median(server.limits(60, slots=100)[30:]) <= 200


def test_longer_rows_do_not_make_it_leave_the_server_idle():
    server = Server()
    server.limits(30)
    limits = server.limits(30, tokens=500)
    assert min(limits) >= 64 and median(limits) >= 200
