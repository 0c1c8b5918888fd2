"""Usage over any span, its GPU time, and the usage that an earlier release stored."""

import csv
import io
import json
import random
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict

from orchestrator.report.usage import with_whole_counts, write_csv
from orchestrator.usage.totals import MAX_NAMED
from tests.support.control_plane import EPOCH_S, model

HOUR_S, DAY_S = 3600, 86_400
VERSION_1 = Path("tests/released/85fb62e")


def as_fields(message):
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


def test_gpu_time_goes_by_each_pools_tokens_and_all_of_it_is_someones(desk):
    desk.serve("reader", prompt=900, output=10)
    desk.serve("writer", prompt=100, output=90)
    desk.wait(30)
    desk.now_s += 20
    desk.restart()
    for seconds in (70, 0, 60):
        desk.wait(seconds)
        shares = {client: totals.gpu_ms / 60_000 for client, totals in desk.usage(0, EPOCH_S + 120).items()}
        assert shares == pytest.approx({"reader": 1.1, "writer": 1.9, "(idle)": 3})
    assert sum(totals.cost_millionths for totals in desk.usage().values()) == pytest.approx(450_000, abs=3)


def test_requests_that_a_frozen_controller_hears_of_late_pay_for_their_own_minute(desk):
    desk.gateway()
    desk.now_s += 150
    desk.tick()
    desk.wait(90)
    assert desk.usage(0, EPOCH_S + 60)["web"].gpu_ms == 180_000 and "web" not in desk.usage(EPOCH_S + 60)


def test_any_span_of_400_days_is_exact_to_the_hour(desk):
    rng, ends_s = random.Random(0), []
    while desk.now_s < EPOCH_S + 399 * DAY_S:
        desk.gateway()
        ends_s.append(desk.now_s + 0.5)
        desk.wait(seconds := min(rng.choice([0.7, 5, 300]) * HOUR_S, EPOCH_S + 400 * DAY_S - desk.now_s), seconds)
    for _ in range(20):
        start_s, end_s = sorted(rng.choice(ends_s) // HOUR_S * HOUR_S + shift for shift in (0, HOUR_S))
        found = desk.usage(start_s + 59, end_s + 59).get("web")
        assert (found.requests if found else 0) == sum(start_s <= time_s < end_s for time_s in ends_s)
    periods = desk.message(cuts_s=range(EPOCH_S, int(desk.now_s), 30 * DAY_S)).periods
    assert len(periods) == 14 and sum(period.total.requests for period in periods) == len(ends_s)


def test_the_last_two_hours_are_exact_to_the_minute(desk):
    for _ in range(5):
        desk.gateway()
        desk.wait(60, 30)
    assert desk.usage(EPOCH_S + 70, EPOCH_S + 190)["web"].requests == 2


def test_variants_have_rows_of_their_own_and_a_name_stays_text_in_csv(open_desk, database):
    desk = open_desk(database, top={"models": {"m": model(), "next": model(variantOf="m", weight=0.5)}})
    names = ["@team", "-1", "007", "1e5", "2027-03-01", "TRUE", "sept-2", "web", "3d-lab"]
    for name in names:
        desk.gateway(client=name, cluster="next")
    desk.serve()
    (row,) = desk.message(client="web").rows
    assert [(part.variant, part.requests) for part in row.variants] == [("m", 1), ("next", 1)] and row.requests == 2
    write_csv(with_whole_counts(as_fields(desk.message(model="next"))), file := io.StringIO())
    rows = list(csv.DictReader(io.StringIO(file.getvalue())))
    assert {row["client"] for row in rows} == {*(f"'{name}" for name in names[:7]), *names[7:]}
    assert {(row["variant"], row["prompt_tokens"], row["errors"]) for row in rows} == {("next", "100", "0")}


def test_thousands_of_clients_keep_their_totals_and_few_have_labels(desk):
    for _ in range(2):
        for number in range(3000):
            desk.gateway(None, f"client-{number}", prompt=1 + number)
        desk.wait(10)
    counters = desk.keeper.counters.rows
    assert desk.usage()["client-7"].prompt_tokens == 16
    assert len(counters) <= MAX_NAMED + 1 and "client-2999" in counters
    assert sum(models["m"].requests for models in counters.values()) == 6000


def test_usage_of_version_1_is_imported_once_and_whole(open_desk, database):
    """`usage-shown.json` is what the release that wrote the sample showed for it."""
    stored, shown = (VERSION_1 / "usage.json").read_text(), json.loads((VERSION_1 / "usage-shown.json").read_text())
    desk = open_desk(database, documents={"usage": stored}, now_s=shown["end_s"], tokensPerMinute=600)
    debt = desk.debt()
    desk.restart()
    found = as_fields(desk.message())
    for row, old in zip(found["rows"], shown["rows"], strict=True):
        assert {name: row[name] for name in old} == pytest.approx(old)
    assert desk.debt() == debt > 0 and desk.backend.documents == {"usage": stored} and not found["problems"]
    assert "whole days" in desk.message(start_s=shown["start_s"] + 3 * DAY_S + HOUR_S).problems[0]


@pytest.mark.parametrize("length", [0, 500])
def test_damaged_usage_of_version_1_is_named_and_imported_once_it_is_mended(open_desk, database, length):
    stored = (VERSION_1 / "usage.json").read_text()
    desk = open_desk(database, documents={"usage": stored[:length]})
    desk.serve()
    assert "the place of usage" in desk.problems and desk.usage()["web"].requests == 1
    desk.backend.documents["usage"] = stored
    desk.wait(5)
    assert not desk.problems and desk.usage()["web"].requests > 1
