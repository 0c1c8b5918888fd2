from contextlib import ExitStack, closing

import pytest

from orchestrator.usage.database import Postgres, SqliteFile
from tests.support.postgres import postgres
from tests.support.usage import Desk


@pytest.fixture(scope="session")
def server():
    with postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, tmp_path):
    if request.param == "sqlite":
        return SqliteFile(tmp_path / "usage.db")
    return Postgres(request.getfixturevalue("server").new_database())


@pytest.fixture
def open_desk():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(closing(Desk(*arguments, **options)))


@pytest.fixture
def desk(open_desk, database):
    return open_desk(database, clients={"web": {"tokensPerMinute": 600}})
