import asyncio
import gc
import os
import shutil
from contextlib import ExitStack
from functools import cache

import pytest
import typer.testing
from hypothesis import settings

from orchestrator.log.store import open_reader
from orchestrator.testing import CHATML, ScriptedEngine
from tests.support.mcp_server import ToolServer
from tests.support.postgres import NoPostgres, fresh_database, postgres_server
from tests.support.server import Served

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000, 20, 20)  # as under `serve`
# Typer's runner would build every command again for each one that it runs.
typer.testing._get_command = cache(typer.testing._get_command)


def pytest_collection_finish():
    """Each full collection of garbage would walk thousands of tests, and stall their servers."""
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test reads the user's settings, writes to their data folder or reports to anyone."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("ORCHESTRATOR_") and not name.startswith("ORCHESTRATOR_TEST_"):
                patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name in ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "OPENAI_AGENTS_DISABLE_TRACING"):
            patch.setenv(name, "1")
        yield


@pytest.fixture(scope="session")
def postgres():
    """The URL of a Postgres server on which tests may create databases."""
    try:
        with postgres_server() as url:
            yield url
    except NoPostgres as error:
        why = f"Needs Postgres: ORCHESTRATOR_TEST_DATABASE is unset, Docker is off and {error}."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def _wants_schema(request):
    """A test with `serve` or `reader` gets a migrated copy, which halves the cost of its start."""
    opens_it = "serve" in request.fixturenames or "reader" in request.fixturenames
    return opens_it and not request.node.get_closest_marker("unmigrated")


async def _make_schema(url):
    async with open_reader(url):
        pass


@pytest.fixture(scope="session")
def migrated_postgres(postgres):
    with fresh_database(postgres) as url:
        asyncio.run(_make_schema(url))
        yield url


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    file = tmp_path_factory.mktemp("migrated") / "log.db"
    asyncio.run(_make_schema(f"sqlite:///{file}"))
    return file


@pytest.fixture
def postgres_database(request, postgres):
    copy_of = request.getfixturevalue("migrated_postgres") if _wants_schema(request) else None
    with fresh_database(postgres, copy_of) as url:
        yield url


@pytest.fixture
def sqlite_database(request, tmp_path):
    if _wants_schema(request):
        shutil.copy(request.getfixturevalue("migrated_sqlite"), tmp_path / "log.db")
    return f"sqlite:///{tmp_path}/log.db"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """A new database of each kind."""
    return request.getfixturevalue(f"{request.param}_database")


@pytest.fixture(scope="session")
def shared_engine():
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.reset()
    return shared_engine


@pytest.fixture(scope="session")
def shared_tools():
    with ToolServer() as tools:
        yield tools


@pytest.fixture
def tools(shared_tools):
    shared_tools.reset()
    yield shared_tools
    shared_tools.release.set()


@pytest.fixture(scope="session", params=["raw-postgres", "chat-sqlite"])
def shared_server(request, shared_engine, tmp_path_factory):
    mode, kind = request.param.split("-")
    with ExitStack() as stack:
        database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
        if kind == "postgres":
            database = stack.enter_context(fresh_database(request.getfixturevalue("postgres")))
        template = CHATML if mode == "raw" else None
        yield stack.enter_context(
            Served(engine=shared_engine.url, database=database, mode=mode, chat_template=template)
        )


@pytest.fixture
def server(shared_server, engine):
    """A server with default settings: in raw mode on Postgres, then in chat mode on SQLite."""
    return shared_server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def serve(engine, sqlite_database):
    """Start a server of the test's own, in raw mode on SQLite unless the settings differ."""
    defaults = {"engine": engine.url, "database": sqlite_database, "chat_template": CHATML}
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Served(**defaults | settings))
