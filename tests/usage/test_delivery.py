"""Each request is counted exactly once, whatever happens to the controller, the connection or the database."""

import random
import shutil
import sqlite3

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from orchestrator.errors import TrimtabError
from orchestrator.shared.outbox import GATEWAY, Outbox
from orchestrator.usage import schema
from orchestrator.usage.database import VERSION_TABLE, Postgres, SqliteFile
from orchestrator.usage.queries import Span
from tests.support.usage import frontend_line


@pytest.mark.parametrize("seed", range(3))
def test_totals_are_exact_through_lost_receipts_kills_and_two_leaders(desk, seed):
    rng, sent, former = random.Random(seed), 0, desk.keeper
    for _ in range(60):
        for _ in range(count := rng.randrange(5)):
            desk.frontend(desk.gateway(flags="DC", meter={"prompt_estimate": 7}))
        sent += count
        outbox, mishap = rng.choice([desk.gateways, desk.frontends]), rng.random()
        desk.send(outbox, former if mishap < 0.2 else desk.keeper, is_answered=rng.random() < 0.6)
        if mishap > 0.85:
            former = desk.restart()
        desk.now_s += rng.choice([0, 1, 45])
    desk.wait(20)
    totals, counted = desk.usage()["web"], desk.keeper.counters.rows["web"]["m"]
    assert (totals.requests, totals.tokens) == (counted.requests, counted.tokens) == (sent, 104 * sent)
    assert not len(desk.gateways) and not len(desk.frontends) and not desk.message().gaps


def test_a_debt_outlives_a_kill_and_is_not_doubled_by_a_repeat(desk):
    desk.gateway(prompt=890)
    desk.send(desk.gateways, is_answered=False)
    desk.restart()
    desk.wait(30)
    assert desk.debt() == 600


def test_reports_past_the_senders_bound_are_shown_as_a_gap_of_their_number(desk):
    desk.gateways = Outbox("", GATEWAY, max_bytes=10_000)
    desk.serve()
    for _ in range(50):
        desk.gateway()
    desk.deliver()
    (gap,) = desk.read(lambda queries: queries.gaps(Span()))
    assert 0 < gap.requests == 51 - desk.usage()["web"].requests


def test_a_gateway_that_vanishes_is_a_gap_unless_it_took_its_leave_or_returns(desk):
    leaving, vanishing = Outbox("", GATEWAY), Outbox("", GATEWAY)
    desk.send(leaving, is_leaving=True)
    desk.send(vanishing)
    desk.wait(60)
    (gap,) = desk.message().gaps
    assert not gap.HasField("requests") and not desk.message(start_s=desk.now_s).gaps
    desk.send(vanishing)
    assert not desk.message().gaps


def test_a_report_that_cannot_be_stored_holds_up_no_other(desk):
    desk.gateways.add(b"")
    desk.frontends.add(b"{")
    desk.frontends.add(frontend_line(desk.now_s, "a\0b"))
    desk.frontend(desk.gateway(body_model="m\0"), input_tokens=2**70)
    desk.serve()
    assert not len(desk.gateways) and not len(desk.frontends)
    assert desk.message().total.requests + sum(gap.requests for gap in desk.message().gaps) == 3


@pytest.mark.slow
def test_budgets_hold_while_postgres_is_down_and_all_arrives_when_it_is_back(server, open_desk):
    desk = open_desk(Postgres(server.new_database()), clients={"web": {"tokensPerMinute": 60}})
    desk.serve()
    server.crash()
    for _ in range(2500):
        desk.gateway()
    desk.wait(120)
    assert "PostgreSQL at 127.0.0.1" in desk.problems and "hunter2" not in desk.problems
    assert desk.debt() == pytest.approx(2501 * 110, abs=130)
    server.start()
    desk.wait(60)
    usage = desk.usage()
    assert usage["web"].requests == 2501 and not desk.problems and desk.debt() == pytest.approx(2501 * 110, abs=190)
    assert usage["web"].gpu_ms == 3 * 60_000 and usage["(idle)"].gpu_ms == 3 * 120_000


def _with_a_zeroed_page(data):
    return data[:8192] + bytes(4096) + data[12_288:]


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-100],
        lambda _: b"{}" * 999,
        _with_a_zeroed_page,
    ],
)
def test_a_damaged_file_is_named_and_left_alone_until_a_copy_takes_its_place(open_desk, tmp_path, damage, is_running):
    path = tmp_path / "usage.db"
    desk = open_desk(SqliteFile(path))
    desk.serve()
    shutil.copy(path, tmp_path / "copy")
    path.write_bytes(damaged := damage(path.read_bytes()))
    if not is_running:
        desk.database = SqliteFile(path)
        desk.restart()
    desk.gateway()
    desk.wait(20)
    assert str(path) in desk.problems and "damaged" in desk.problems and path.read_bytes() == damaged
    with pytest.raises(TrimtabError, match=r"usage\.db"):
        desk.usage()
    (tmp_path / "copy").replace(path)
    desk.wait(10)
    assert desk.usage()["web"].requests == 2 and not desk.problems


def test_a_later_releases_database_is_left_alone(open_desk, tmp_path):
    desk = open_desk(SqliteFile(path := tmp_path / "usage.db"))
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    connection.close()
    desk.restart()
    assert "a later release" in desk.problems


def test_the_migrations_make_the_tables_that_the_code_uses(database):
    engine = database.open()
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == [] and sa.inspect(connection).has_table("trimtab_usage")
    engine.dispose()


@pytest.mark.parametrize("url", ["", "mysql://a:hunter2@b/c", "host=a password=hunter2", "postgres://a:x@hunter2@b/c"])
def test_what_is_no_postgres_url_is_refused_without_being_shown(url):
    with pytest.raises(TrimtabError, match="not a PostgreSQL URL") as refusal:
        Postgres(url)
    assert "hunter2" not in str(refusal.value)
