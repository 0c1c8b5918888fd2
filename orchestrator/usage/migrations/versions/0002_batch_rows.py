"""Marks the records of batch jobs' rows."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("trimtab_requests", sa.Column("is_batch", sa.Boolean(), nullable=False, server_default=sa.false()))
