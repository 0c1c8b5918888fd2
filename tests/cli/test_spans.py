import time
from datetime import datetime

import pytest

from orchestrator.cli.options import span_of
from orchestrator.errors import InputError
from orchestrator.files.moments import Period, period_starts


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture(autouse=True)
def noon_in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        patch.setattr(time, "time", lambda: at("2027-03-10 12:00"))
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("start", "spellings"),
    [
        ("2027-03-09 12:00", ["24h", "1d", "1 Day ago", " 24H "]),
        ("2027-03-10 11:05", ["11:05", "11:05:00", "11:05 am", "10:05Z", "2027-03-10T11:05", "2027-03-10 12:05 GMT+2"]),
        ("2027-03-09 13:00", ["13:00", "1pm", "2027-03-09t12:00z", "9.3.2027 13:00", "yesterday 13:00"]),
        (
            "2027-02-13",
            [
                "2027-02-13",
                "2027/2/13",
                "20270213",
                "13.02.2027",
                "13/02/2027",
                "2/13/2027",
                "Feb 13",
                "13 february 2027",
            ],
        ),
        ("2026-12-01", ["2026-12", "December 2026", "dec 1"]),
        ("2027-03-09", ["yesterday"]),
    ],
)
def test_a_time_may_be_written_as_people_do(start, spellings):
    assert {text: span_of(text, None)[0] for text in spellings} == dict.fromkeys(spellings, at(start))


@pytest.mark.parametrize(
    ("since", "until", "span"),
    [
        ("2027-03-01 23:50", "00:10", ("2027-03-01 23:50", "2027-03-02 00:10")),
        ("7d", "11:05", ("2027-03-03 12:00", "2027-03-10 11:05")),
        ("2027-02-01", "2027-03-01", ("2027-02-01", "2027-03-01")),
        (None, "11:05", ("2027-03-10 10:55", "2027-03-10 11:05")),
    ],
)
def test_the_end_of_a_span_goes_with_its_start(since, until, span):
    assert span_of(since, until, 600) == tuple(map(at, span))


@pytest.mark.parametrize(
    ("since", "until", "cause"),
    [
        ("03/04/2027", None, "day or the month first"),
        ("11:05 IST", None, "time zone"),
        ("2028-01-01", None, "not in the past"),
        ("0s", None, "not in the past"),
        ("2027-03-01", "2027-03-01", "must be after"),
        *(
            (text, None, "is not a time")
            for text in ("", "24", "-5m", "soon", "25:61", "monday", "9" * 500, "2027-02-30")
        ),
    ],
)
def test_a_doubtful_time_is_refused_with_its_cause(since, until, cause):
    with pytest.raises(InputError, match=cause):
        span_of(since, until)


def test_days_begin_at_local_midnight_when_the_clocks_change():
    starts = list(period_starts(at("2027-03-27 09:00"), at("2027-03-29 09:00"), Period.DAY))
    assert starts == [at(f"2027-03-{day}") for day in (27, 28, 29)] and starts[2] - starts[1] == 23 * 3600
