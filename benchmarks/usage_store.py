"""How quickly the controller stores records and answers for a month: python -m benchmarks.usage_store [postgres]

The controller takes batches as senders make them, on one core, from a gateway and a frontend that report the same
requests. The server of `postgres` may use any core.
"""

import os
import random
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import sqlalchemy as sa

from orchestrator.usage import schema
from orchestrator.usage.database import Postgres, SqliteFile
from orchestrator.usage.schema import DAY_S, HOUR_S
from orchestrator.usage.totals import Totals
from tests.support.control_plane import model
from tests.support.postgres import postgres
from tests.support.usage import Desk

CLIENTS, MODELS = [f"client-{n}" for n in range(500)], [f"model-{n}" for n in range(5)]
FIRST_RECORDS, BATCH, HASHES = 30_000, 500, 8  # a batch is what a quarter of a second brings at the wanted rate
WANTED_PER_S, WANTED_QUERY_S = 2000, 2


def store(desk, count, rng):
    """The seconds that the controller took."""
    took_s = 0
    for _ in range(count // BATCH):
        for _ in range(BATCH):
            name, key = rng.choice(MODELS), str(uuid.uuid4())
            desk.gateway(key, rng.choice(CLIENTS), body_model=name, cluster=name)
            desk.frontend(key, [rng.getrandbits(63) for _ in range(HASHES)])
        began_s = time.perf_counter()
        desk.now_s += BATCH / WANTED_PER_S
        desk.deliver()
        if not desk.now_s % 5:
            desk.tick()
        took_s += time.perf_counter() - began_s
    return took_s


def fill_a_month(database, end_s):
    """Every client uses every model in every hour, which is the most that there can be."""
    engine, usage = database.open(), schema.usage
    with engine.begin() as connection:
        blank = dict.fromkeys(Totals.__struct_fields__, 1000) | {"deployment": 1, "period_s": 0, "start_s": 0}
        rows = [blank | {"client": client, "model": name, "variant": name} for client in CLIENTS for name in MODELS]
        connection.execute(usage.insert(), rows)
        for period_s in (HOUR_S, DAY_S):
            for start_s in range(end_s - 32 * DAY_S, end_s, period_s):
                columns = {"period_s": sa.literal(period_s), "start_s": sa.literal(start_s)}
                columns["requests"] = sa.literal(1000 * period_s // HOUR_S)
                copy = sa.select(*(columns.get(one.name, one) for one in usage.c)).where(usage.c.period_s == 0)
                connection.execute(usage.insert().from_select(list(usage.c), copy))
    engine.dispose()


def measure(database):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rng, memory = random.Random(0), psutil.Process().memory_info
    with closing(Desk(database, top={"models": dict.fromkeys(MODELS, model())}, tokensPerMinute=10**6)) as desk:
        first_s, first_bytes = store(desk, FIRST_RECORDS, rng), memory().rss
        later_s, later_bytes = store(desk, 9 * FIRST_RECORDS, rng), memory().rss
        assert desk.message().total.requests == 10 * FIRST_RECORDS
        for name, rate in (
            ("the first", FIRST_RECORDS / first_s),
            ("nine times as many more", 9 * FIRST_RECORDS / later_s),
        ):
            print(f"records a second, {name}: {rate:,.0f}, {rate / WANTED_PER_S:.1f}x what is wanted")
        print(f"memory with ten times the records: {later_bytes / first_bytes:.2f}x ({later_bytes / 2**20:.0f} MiB)")
        end_s = int(desk.now_s // DAY_S * DAY_S)
        fill_a_month(database, end_s)
        desk.message()
        # The worst case: both ends lie 23 hours from the nearest whole day within the span.
        began_s, usage = time.perf_counter(), desk.message(start_s=end_s - 31 * DAY_S + HOUR_S, end_s=end_s - HOUR_S)
        took_s = time.perf_counter() - began_s
        assert usage.rows[0].requests == 1000 * (31 * 24 - 2)
        print(f"a month's {len(usage.rows):,} rows: {took_s:.2f} s, {took_s / WANTED_QUERY_S:.2f}x what is allowed")


if __name__ == "__main__":
    with ExitStack() as stack:
        if "postgres" in sys.argv:
            measure(Postgres(stack.enter_context(postgres()).url()))
        else:
            measure(SqliteFile(Path(stack.enter_context(tempfile.TemporaryDirectory()), "usage.db")))
