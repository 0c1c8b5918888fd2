"""Alembic runs this, with the connection that `database.py` gives it."""

from alembic import context

from orchestrator.usage.database import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
