"""Opens the database of usage and records: an SQLite file, or PostgreSQL. It never writes to one that is damaged."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from orchestrator.errors import TrimtabError

VERSION_TABLE = "trimtab_version"
_SQLITE_CACHE_KIB = 16 * 1024  # holds the pages that a batch changes, which would otherwise be written twice
_MIGRATION_LOCK = 0x7472696D  # any number that other users of a PostgreSQL database are unlikely to lock
# Without these, a server or a network that goes silent would hold the controller's one connection for many minutes.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}


class Database(Protocol):
    @property
    def name(self) -> str:
        """For messages. It holds no password."""

    def open(self) -> sa.Engine:
        """With its tables made or brought up to date."""

    def fingerprint(self) -> object:
        """If it changes between two transactions, someone else has changed the database, and it is opened anew."""


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self._checked: tuple[object, str | None] = None, None  # the file as it was, and its damage

    def open(self) -> sa.Engine:
        if not self._path.exists():
            self._create()
        if self._checked[0] != (fingerprint := self.fingerprint()):
            self._checked = fingerprint, self._damage()
        if damage := self._checked[1]:
            advice = "It is left as it is. Put a copy in its place, or move it away to begin a new one"
            raise TrimtabError(f"the file is damaged ({damage}). {advice}")
        return _migrated(_sqlite_engine(self._path))

    def fingerprint(self) -> object:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def _create(self) -> None:
        """Under another name first, so that a file without tables is always a damaged one."""
        draft = self._path.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        _migrated(_sqlite_engine(draft)).dispose()
        draft.replace(self._path)

    def _damage(self) -> str | None:
        if not (size := self._path.stat().st_size):
            return "it is empty"
        try:
            with closing(sqlite3.connect(self._path)) as connection:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
                ours = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [VERSION_TABLE]).fetchone()
        except sqlite3.OperationalError:  # it is locked or unreadable just now, which is no damage
            raise
        except sqlite3.DatabaseError as error:
            return str(error)
        if size % page_bytes:
            return "its end is missing"
        if verdict != "ok":
            return " ".join(verdict.split())
        return None if ours else "it has none of trimtab's tables"


class Postgres:
    def __init__(self, url: str) -> None:
        try:
            self._url = sa.make_url(url.strip())
        except (sa.exc.ArgumentError, ValueError):
            self._url = sa.URL.create("unknown")
        # With an unescaped @, part of the password would be taken for the host, and be shown in messages.
        if self._url.get_backend_name() not in ("postgres", "postgresql") or "@" in (self._url.host or ""):
            example = "postgresql://USER:PASSWORD@HOST:5432/DATABASE, with %40 for an @ in the password"
            raise TrimtabError(f"its address is not a PostgreSQL URL; write it like {example}")
        self.name = f"PostgreSQL at {self._url.host or 'its socket'}, database {self._url.database}"

    def fingerprint(self) -> None:
        """The server looks after its own files."""

    def open(self) -> sa.Engine:
        url = self._url.set(drivername="postgresql+psycopg")
        timeouts = {name: value for name, value in _POSTGRES_TIMEOUTS.items() if name not in url.query}
        engine = sa.create_engine(url, connect_args=timeouts, hide_parameters=True)

        @sa.event.listens_for(engine, "begin")
        def limit_the_transaction(connection: sa.Connection) -> None:
            """A leader that is frozen in the middle of one would otherwise lock its successor out."""
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")

        return _migrated(engine)


def _sqlite_engine(path: Path) -> sa.Engine:
    # With SQLite's usual rollback journal, the one file is the whole database whenever no transaction runs.
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, isolation_level=None)
        connection.execute(f"PRAGMA cache_size = -{_SQLITE_CACHE_KIB}")
        return connection

    engine = sa.create_engine(
        "sqlite://", creator=connect, paramstyle="named", poolclass=sa.StaticPool, hide_parameters=True
    )
    # Python's driver would begin a transaction only at the first change of a row.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _migrated(engine: sa.Engine) -> sa.Engine:
    config = Config()
    config.set_main_option("script_location", "orchestrator.usage:migrations")
    try:
        with engine.begin() as connection:
            if engine.dialect.name == "postgresql":  # releases that share the database may start together
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            found = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}).get_current_revision()
            if found != ScriptDirectory.from_config(config).get_current_head():
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
    except BaseException as error:
        engine.dispose()
        if isinstance(error, CommandError):
            raise TrimtabError(
                f"a later release of trimtab has written it, and it is left as it is ({error})"
            ) from None
        raise
    return engine


def cause_of(error: Any) -> str:
    """The driver's own words, without the statement."""
    cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
    return " ".join(str(cause).split())[:400]
