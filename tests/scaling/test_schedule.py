from datetime import datetime

import pytest

from orchestrator.errors import InputError
from orchestrator.pools import Role
from orchestrator.scaling.goal import Schedule
from orchestrator.scaling.stabilize import scheduled_floor
from tests.support.control_plane import EPOCH_S, ControlPlane, model
from tests.support.specs import load_offline

FLOOR = {"cron": "0 9 * * 1-5", "timeZone": "Europe/Berlin", "for": "2h", "min": {"decode": 6}}


def held_minutes(cron, day):
    """Of that day in UTC."""
    schedules, midnight_s = (
        [Schedule(cron, "Europe/Berlin", 1800, {Role.DECODE: 6})],
        datetime.fromisoformat(f"{day}T00:00Z").timestamp(),
    )
    return [minute for minute in range(1440) if scheduled_floor(schedules, Role.DECODE, midnight_s + 60 * minute, 0)]


@pytest.mark.parametrize(
    ("cron", "day", "utc_hour"),
    [
        ("0 9 * * *", "2027-03-27", 8),
        ("0 9 * * *", "2027-03-28", 7),
        ("0 9 * * *", "2027-10-30", 7),
        ("0 9 * * *", "2027-10-31", 8),
        ("0 9 * * 1-5", "2027-03-29", 7),
        ("0 2 * * *", "2027-03-28", 1),  # an hour that the clocks skip
    ],
)
def test_a_floor_follows_the_users_clocks(cron, day, utc_hour):
    assert held_minutes(cron, day) == list(range(60 * utc_hour, 60 * utc_hour + 30))


def test_a_weekday_floor_rests_on_sunday_and_a_repeated_hour_is_not_missed():
    assert not held_minutes("0 9 * * 1-5", "2027-03-28")
    assert set(held_minutes("0 2 * * *", "2027-10-31")) >= set(range(30))


def test_workers_are_ready_by_the_time_given_and_leave_afterwards():
    assert EPOCH_S % 3600 == 0
    plane = ControlPlane({"m": model(schedule=[{"cron": "12 * * * *", "for": "1m", "min": {"decode": 6}}])})
    plane.run(100)
    assert plane.sizes()["decode"] == 1
    plane.run(620)
    assert plane.pool("decode").ready == 6 and plane.sizes()["prefill"] == 1
    plane.run(55)
    assert plane.pool("decode").ready == 6
    plane.run(60)
    assert plane.sizes()["decode"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cron": "9am"}, "five fields"),
        ({"cron": "0 9 30 2 *"}, "never comes"),
        ({"timeZone": "Berlin"}, "no time zone"),
        ({"min": {"decode": 999}}, "above the pool's max"),
        ({"min": {"aggregated": 1}}, "no such pool"),
    ],
)
def test_a_floor_that_cannot_be_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        load_offline(tmp_path, schedule=[FLOOR | change])
