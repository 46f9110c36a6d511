"""Sessions that a server wrote before it stopped. A test that changes them works on a copy."""

import copy

import pytest

from orchestrator.testing import CHATML
from tests.support.auditing import dump, record_sessions
from tests.support.postgres import fresh_database
from tests.support.server import Served


def record(engine, tools, **settings):
    tools.reset()
    with Served(engine=engine.url, **settings) as server:
        return record_sessions(server, engine, tools)


@pytest.fixture(scope="session")
def raw(shared_engine, shared_tools, tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
    return record(shared_engine, shared_tools, database=database, chat_template=CHATML)


@pytest.fixture(scope="session")
def chat(shared_engine, shared_tools, postgres):
    with fresh_database(postgres) as database:
        yield record(shared_engine, shared_tools, database=database, mode="chat")


@pytest.fixture(params=["raw", "chat"])
def recorded(request):
    """In raw mode on SQLite, then in chat mode on Postgres."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def original_tables(raw):
    return dump(raw.database)


@pytest.fixture
def tables(original_tables):
    return copy.deepcopy(original_tables)
