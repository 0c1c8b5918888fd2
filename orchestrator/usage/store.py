"""The database as the controller uses it: from a thread of its own, and opened anew after any failure."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import sqlalchemy as sa

from orchestrator.errors import InputError, TrimtabError
from orchestrator.usage.database import Database, cause_of
from orchestrator.usage.queries import Queries
from orchestrator.usage.writes import Transaction, find_deployment, open_transaction

Result = TypeVar("Result")
_FAILURES = (sa.exc.SQLAlchemyError, sqlite3.Error, OSError, TrimtabError, msgspec.DecodeError)


class UsageStoreError(TrimtabError):
    """Its message names the database."""


class UsageStore:
    def __init__(self, find_database: Callable[[], Database], deployment_name: str) -> None:
        """`find_database` gives the same object until the address changes, or raises a `TrimtabError`."""
        self._find_database, self._deployment_name = find_database, deployment_name
        self._thread = ThreadPoolExecutor(1, "database")
        self._database: Database | None = None
        self._fingerprint: object = None
        self._opened: tuple[sa.Engine, int] | None = None  # with the deployment's number

    @property
    def name(self) -> str:
        return self._database.name if self._database else "the database"

    async def write(self, change: Callable[[Transaction], Result], now_s: float) -> Result:
        def work(engine: sa.Engine, deployment: int) -> Result:
            with open_transaction(engine, deployment, now_s) as transaction:
                return change(transaction)

        return await asyncio.wrap_future(self._thread.submit(self._run, work))

    async def read(self, query: Callable[[Queries], Result], now_s: float) -> Result:
        def work(engine: sa.Engine, deployment: int) -> Result:
            with engine.connect() as connection:
                return query(Queries(connection, deployment, now_s))

        return await asyncio.wrap_future(self._thread.submit(self._run, work))

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _run(self, work: Callable[[sa.Engine, int], Result]) -> Result:
        try:
            return work(*self._connect())
        except InputError:
            raise
        except _FAILURES as error:
            if getattr(getattr(error, "orig", None), "sqlite_errorcode", None) != sqlite3.SQLITE_FULL:
                self._disconnect()  # so that the file is checked, or the server is found again
            raise UsageStoreError(f"{self.name}: {cause_of(error)}") from None
        finally:
            self._fingerprint = self._database and self._database.fingerprint()

    def _connect(self) -> tuple[sa.Engine, int]:
        if (database := self._find_database()) is not self._database or database.fingerprint() != self._fingerprint:
            self._disconnect()
            self._database = database
        if not self._opened:
            engine = database.open()
            try:
                with engine.begin() as connection:
                    self._opened = engine, find_deployment(connection, self._deployment_name)
            except BaseException:
                self._opened = None
                engine.dispose()
                raise
        return self._opened

    def _disconnect(self) -> None:
        if self._opened:
            self._opened[0].dispose()
        self._opened = None
