import msgspec
import numpy as np
import pytest

from orchestrator.pools import PoolKey, Role
from orchestrator.scaling.decision import Reason
from orchestrator.scaling.recurrence import find_period, recurrence_of
from orchestrator.scaling.state import COARSE, FINE, Series
from orchestrator.scaling.tuning import Tuning
from tests.support.fleet import Fleet

TUNING, HOUR_S, DAY_S = Tuning(), 3600, 86_400


def history(load_at, seconds, seed=0):
    """Both series, as they would stand after this noisy load."""
    rng, series = np.random.default_rng(seed), []
    for bin_s, span_s in ((one.bin_s, one.span_s) for one in (FINE, COARSE)):
        times_s = np.arange(max(seconds - span_s, 0), seconds, bin_s)
        loads = rng.poisson(5 * bin_s * np.broadcast_to(load_at(times_s), times_s.shape)) / 5 / bin_s
        series.append(Series(bin_s, span_s, loads.astype("<f2").tobytes()))
    return series


def job(period_s, lasts_s):
    return lambda times_s: np.where(times_s % period_s > period_s - lasts_s, 8, 1)


@pytest.mark.parametrize(
    ("period_s", "lasts_s"),
    [(300, 60), (1234, 200), (HOUR_S, 300), (6 * HOUR_S, 900), (DAY_S, HOUR_S), (7 * DAY_S, HOUR_S)],
)
def test_a_job_that_has_come_twice_is_foretold(period_s, lasts_s):
    fine, coarse = history(job(period_s, lasts_s), int(2.05 * period_s))
    found_s = find_period(fine, coarse, TUNING)
    assert found_s == pytest.approx(period_s, abs=min(period_s / 50, 120))
    times_s = np.array([0.4 * period_s, 0.95 * period_s - lasts_s / 2])
    between, during = 1 + recurrence_of(fine, coarse, found_s, TUNING).at(times_s)
    assert between < 2 and during > 6


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_bursts_at_random_times_have_no_period(seed):
    starts_s = np.random.default_rng(seed).uniform(0, 3 * HOUR_S, 25)

    def bursts(times_s):
        return np.where((np.abs(times_s[:, None] - starts_s) < 30).any(axis=1), 8, 1)

    assert not any(find_period(*history(load, 3 * HOUR_S, seed), TUNING) for load in (bursts, lambda _: 3))


def test_memory_is_bounded():
    for series in history(lambda _: 1, 60):
        full = series.extended(1, 20 * DAY_S)
        assert len(full.extended(2, 400 * DAY_S).samples) == len(full.samples) < 50_000


@pytest.mark.slow
def test_workers_are_ready_for_a_job_and_gone_between_jobs_and_once_it_has_stopped():
    fleet, reasons = Fleet(2, 2, startup_s=60), set()

    def period(job_rate):
        between = fleet.run(600, rate=3)[-1]
        for _ in range(200):
            fleet.run(1, rate=3)
            reasons.add(fleet.reason(Role.DECODE))
        ready = min(pool.ready for pool in fleet.pools.values())
        fleet.run(100, job_rate)
        return max(between), ready

    between, ready = [period(40) for _ in range(6)][-1]
    assert between <= 3 and ready >= 8 and Reason.RECURRING in reasons
    assert fleet.decision[PoolKey("m", Role.DECODE)].forecast.period_s == pytest.approx(900, abs=10)
    assert len(msgspec.json.encode(fleet.policy.state)) < 50_000
    assert [period(3) for _ in range(3)][-1][1] <= 2


@pytest.mark.parametrize("seed", range(6))
def test_a_job_that_does_not_even_double_the_load_is_found_through_noise_before_its_third_run(seed):
    period_s = 600 + 70 * seed
    found_s = find_period(
        *history(lambda at_s: np.where(at_s % period_s > 0.78 * period_s, 3.6, 2), int(2.5 * period_s), seed), TUNING
    )
    assert found_s == pytest.approx(period_s, abs=TUNING.period_blur_s)
