"""Work that must not grow with the log, and an upgrade that must not stop its writers."""

import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import event, text

from orchestrator import clock
from orchestrator.audit.inspect.search import Filters, search
from orchestrator.log.keyring import Keyring
from orchestrator.log.retention import Pruned, Retention
from orchestrator.log.store import Store, open_reader
from tests.acceptance.audit.test_fixtures import FOLDER, restore
from tests.support.auditing import command
from tests.support.postgres import open_transaction, sql
from tests.support.server import wait_until

ROWS = 4000
OLD = clock.now() - 100 * 86_400_000


@pytest.fixture
async def reader(database):
    """Of old responses that were not stored, and old conversations that are erased."""
    numbers = f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS})"
    key = f"'_{OLD:012x}' || CAST(1000000 + i AS text)"
    columns = "id, root, tenant, model, api, version, created_at, background, visible, status"
    values = f"'resp' || {key}, 'resp' || {key}, 't', 'm', 'a', 1, {OLD}, false, false, 'completed'"
    async with open_reader(database) as reader:
        for statement in (
            f"INSERT INTO responses ({columns}, input_tokens, output_tokens)"
            f" {numbers} SELECT {values}, 0, 0 FROM n",
            "INSERT INTO log_rows (log_id, seq, facts, digest, hash)"
            f" {numbers} SELECT 'conv' || {key}, 0, '', '', '' FROM n",
            "ANALYZE",
        ):
            await reader.database.run(text(statement))
        yield reader


@contextmanager
def selects_of(database):
    seen = []

    def note(_connection, _cursor, statement, parameters, *_):
        if statement.startswith("SELECT"):
            seen.append((statement, parameters))

    event.listen(database.engine.sync_engine, "before_cursor_execute", note)
    yield seen
    event.remove(database.engine.sync_engine, "before_cursor_execute", note)


async def work_of(database, selects):
    """Rows that Postgres reads for them, or steps that SQLite takes."""

    def rows(plan):
        own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        return own + sum(rows(each) for each in plan.get("Plans", ()))

    assert selects
    work = []
    async with database.engine.connect() as connection:
        if database.file:
            driver = (await connection.get_raw_connection()).driver_connection
            await driver.set_progress_handler(lambda: work.append(1), 1)
        for statement, parameters in selects:
            explain = "" if database.file else "EXPLAIN (ANALYZE, FORMAT JSON) "
            found = (await connection.exec_driver_sql(explain + statement, parameters)).all()
            if explain:
                work.append(rows(found[0][0][0]["Plan"]))
    return sum(work)


async def test_a_list_does_not_read_past_hidden_responses(reader):
    with selects_of(reader.database) as selects:
        assert await reader.visible_to("t", None, 20, oldest_first=False) == []
        for filters in ({}, {"model": "m"}, {"status": "completed"}):
            assert (
                await search(reader, Filters(tenant="t", **filters), hidden=False)
            ).sessions == []
    assert await work_of(reader.database, selects) < ROWS / 4


async def test_pruning_after_a_restart_does_not_read_what_is_done(reader):
    def started():
        return Retention(Store(reader.database, Keyring("a secret for tests")), 30)

    assert await started().prune() == Pruned()
    with selects_of(reader.database) as selects:
        assert await started().prune() == Pruned()
    assert await work_of(reader.database, selects) < ROWS / 4


def test_the_first_releases_replicas_write_during_and_after_an_upgrade(postgres_database):
    url = postgres_database
    fixture = json.loads(gzip.decompress((FOLDER / "0001-postgres.json.gz").read_bytes()))
    asyncio.run(restore(url, fixture))

    def write(name):
        """By position, as they do."""
        row = f"'{name}', 0, '', '', '', '', '', NULL"
        summary = f"'{name}', 't', 'm', 'a', 1, 1, NULL, '{name}', false, true, 'completed'"
        summary += ", 'answer', 1, 0, 0, NULL, NULL, NULL, NULL"
        rows = f"INSERT INTO log_rows SELECT * FROM unnest(ARRAY[({row})::log_rows])"
        listed = f"INSERT INTO responses SELECT * FROM unnest(ARRAY[({summary})::responses])"
        return f"SET LOCAL lock_timeout = 2000; {rows}; {listed}"

    waiting = """SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'"""
    with ThreadPoolExecutor() as threads:
        with open_transaction(url, write("resp_slow")):  # it keeps the upgrade going
            upgrade = threads.submit(command, "db", "upgrade", database=url, secret=None)
            wait_until(lambda: sql(url, waiting))
            with open_transaction(url, write("resp_during")):
                assert not upgrade.done()
        assert upgrade.result().code == 0
    with open_transaction(url, write("resp_after")):
        assert sql(url, "SELECT FROM pg_index WHERE NOT indisvalid") == []
