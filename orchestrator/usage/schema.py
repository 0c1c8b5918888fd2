"""The database's tables. A change here needs a migration in `migrations/versions`, and a test compares the two."""

import sqlalchemy as sa

from orchestrator.usage.totals import Totals

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86_400
# For how long usage is kept, by the length of a row's period. Each request is added to one row of each length.
KEPT_S = {MINUTE_S: 3 * HOUR_S, HOUR_S: 402 * DAY_S, DAY_S: 402 * DAY_S}

metadata = sa.MetaData()
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")  # in byte order, so that a prefix is a range


def _required(kind: sa.types.TypeEngine, *names: str) -> list[sa.Column]:  # type: ignore[type-arg]
    return [sa.Column(name, kind, nullable=False) for name in names]


# Several deployments may share a database. Every other table says whose each row is.
deployments = sa.Table(
    "trimtab_deployments",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("state", sa.LargeBinary, nullable=False),  # a `writes.State`, as JSON
)
senders = sa.Table(
    "trimtab_senders",
    metadata,
    sa.Column("deployment", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("stored", sa.BigInteger, nullable=False),  # the number of its next report
    sa.Column("heard_s", sa.Double, nullable=False),  # when the database last had all that it had
    sa.Column("owes_reports", sa.Boolean, nullable=False),  # it is a gateway's, and has not taken its leave
    sa.Column("missed_s", sa.Double),  # when it was found to be gone all the same
)
requests = sa.Table(
    "trimtab_requests",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("deployment", sa.Integer, nullable=False),
    sa.Column("stored_s", sa.Double, nullable=False),
    # The others are the fields of a `Record`.
    *_required(_ID, "id", "key"),
    *_required(sa.Text(), "client", "model", "variant", "route", "counted_by", "prefill_worker", "decode_worker"),
    *_required(sa.Integer(), "status", "block_tokens"),
    *_required(sa.BigInteger(), "prompt_tokens", "cached_tokens", "output_tokens", "prompt_estimate", "max_tokens"),
    *_required(sa.Double(), "time_s", "total_s", "gateway_s"),
    *(sa.Column(name, sa.Double) for name in ("queue_s", "ttft_s", "itl_s")),
    sa.Column("attains", sa.Boolean),
    sa.Column("is_batch", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("is_joined", sa.Boolean, nullable=False),
    sa.Column("prefix_hashes", sa.LargeBinary, nullable=False),
    sa.Index("trimtab_requests_by_time", "deployment", "time_s", "number"),
    sa.Index("trimtab_requests_by_id", "id"),
    sa.Index("trimtab_requests_by_key", "key"),
    sqlite_autoincrement=True,  # so that a number is never used again, and a cursor stays true
)
# Frontends' reports of requests that the gateway has yet to report.
early_reports = sa.Table(
    "trimtab_early_reports",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("deployment", sa.Integer, nullable=False),
    sa.Column("key", _ID, nullable=False, index=True),
    sa.Column("stored_s", sa.Double, nullable=False, index=True),
    sa.Column("report", sa.LargeBinary, nullable=False),
)
usage = sa.Table(
    "trimtab_usage",
    metadata,
    sa.Column("deployment", sa.Integer, primary_key=True),
    sa.Column("period_s", sa.Integer, primary_key=True),
    sa.Column("start_s", sa.BigInteger, primary_key=True),
    *(sa.Column(name, sa.Text, primary_key=True) for name in ("client", "model", "variant")),
    *_required(sa.BigInteger(), *Totals.__struct_fields__),
    sqlite_with_rowid=False,
)
gaps = sa.Table(
    "trimtab_gaps",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("deployment", sa.Integer, nullable=False),
    *_required(sa.Double(), "start_s", "end_s"),
    sa.Column("requests", sa.BigInteger, nullable=False),
)
# What the pools did, for the report of a past span.
events = sa.Table(
    "trimtab_events",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("deployment", sa.Integer, nullable=False),
    sa.Column("time_s", sa.Double, nullable=False),
    sa.Column("event", sa.LargeBinary, nullable=False),  # a `writes.Event`, as JSON
    sa.Index("trimtab_events_by_time", "deployment", "time_s"),
)
