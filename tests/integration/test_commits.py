"""Postgres is sent one statement for a lone response and another for several. Both obey alike."""

import asyncio

import pytest
from sqlalchemy import select

from orchestrator.log import schema
from orchestrator.log.commit import Entry, committer_for
from orchestrator.log.leases import Leases
from orchestrator.log.lookup import Summary
from orchestrator.log.store import open_reader
from orchestrator.log.stored_rows import StoredRow
from orchestrator.log.usage.charges import Charge
from tests.support.postgres import open_transaction, sql

LOG = "resp_ours"
TABLES = ("log_rows", "hot_rows", "responses", "usage_inbox", "tags", "claims", "texts")


def row(log_id=LOG, seq=0, ends=3):
    return StoredRow(log_id, seq, b"facts\0", None, b"salt", b"digest", b"hash", None, ends, 7)


def summary(**changes):
    """No two fields of a type are equal, so that none can take another's column."""
    values = {
        column.name: {str: f"{column.name}'?é", int: place, bool: place % 2 == 0, bytes: b"\0"}[
            column.type.python_type
        ]
        for place, column in enumerate(schema.responses.c)
    }
    return Summary(**values | {"id": LOG, "created_at": 2**40, "parent": None} | changes)


def charge(model="first"):
    return Charge(20_000, "tenant", "user", "key", model, True, 1, 2**40, 3, 4, 5)


def with_everything(**changes):
    beside = {"claim": "claim", "marks": ["mark"], "spent": [charge()], "texts": {"key": b"text"}}
    return Entry(row(), False, summary(), {"tag"}, holds=[("key", LOG)], **beside | changes)


class Log:
    def __init__(self, database, worker, *, shared):
        self.database = database
        self.worker = worker
        self.committer = committer_for(database)
        self._shared = shared
        self._commits = 0

    async def takes(self, entry):
        self._commits += 1
        other = Entry(row(f"other{self._commits}"), self._commits % 2 == 0, None, ())
        entries = [other, entry] if self._shared else [entry]
        written = await self.committer.commit(self.worker, entries)
        if self._shared and await self.database.run(select(schema.leases)):
            assert other.row.log_id in written
        return entry.row.log_id in written

    async def rows(self, table):
        found = await self.database.run(select(schema.metadata.tables[table]))
        return sorted(tuple(each) for each in found if not str(each[0]).startswith("other"))

    async def all(self):
        return {table: rows for table in TABLES if (rows := await self.rows(table))}


@pytest.fixture
async def reader(database):
    async with open_reader(database) as reader:
        yield reader


@pytest.fixture(params=["alone", "shared"])
async def log(request, reader):
    opened = reader.database
    log = Log(opened, await Leases(opened, 60).take(), shared=request.param == "shared")
    yield log
    await log.committer.close()


@pytest.mark.parametrize("spent", [[], [charge()], [charge(), charge("second")]])
async def test_each_value_reaches_its_column(log, spent):
    assert await log.takes(with_everything(spent=spent))
    assert await log.rows("usage_inbox") == spent
    assert await log.rows("log_rows") == [row()]
    assert await log.rows("responses") == [summary()]
    assert await log.rows("tags") == [("tag", LOG)]
    assert await log.rows("claims") == [("claim", LOG), ("mark", LOG)]
    assert await log.rows("texts") == [("key", b"text")]
    assert await log.rows("text_holders") == [("key", LOG)]


async def test_a_packed_row_replaces_the_hot_ones_and_keeps_late_ones_out(log):
    assert await log.takes(Entry(row(ends=1), True, summary(status="in_progress"), ()))
    assert not await log.takes(Entry(row(ends=2), True, None, ["late"]))
    assert await log.rows("hot_rows") == [row(ends=1)]
    assert await log.takes(Entry(row(), False, summary(), (), replaces_hot=True))
    for hot in (True, False):
        assert not await log.takes(Entry(row(seq=2), hot, None, ["late"]))
    assert await log.all() == {"log_rows": [row()], "responses": [summary()]}


async def test_a_row_that_is_sent_again_is_not_counted_again(log):
    assert await log.takes(with_everything(claim=None))
    before = await log.all()
    assert not await log.takes(with_everything(claim=None))
    assert await log.all() == before


async def test_a_row_whose_claim_is_taken_writes_nothing(log):
    assert await log.takes(Entry(row("resp_first"), True, None, (), "claim"))
    before = await log.all()
    assert not await log.takes(with_everything())
    assert await log.all() == before


@pytest.mark.parametrize("claim", [None, "claim"])
async def test_a_worker_without_a_lease_writes_nothing(log, claim):
    await Leases(log.database, 60).release(log.worker)
    assert not await log.takes(with_everything(claim=claim))
    assert not await log.takes(Entry(row(), True, None, (), claim))
    assert await log.all() == {}


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_a_commit_waits_for_a_takeover_that_is_under_way(log, database):
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = $1"
    name = sql(database, "SELECT current_database()")[0][0]
    with open_transaction(database, "DELETE FROM leases") as finish_takeover:
        commit = asyncio.ensure_future(log.takes(with_everything(claim=None)))
        while not (commit.done() or sql(database, waiting, name)):
            await asyncio.sleep(0.01)
        finish_takeover()
    assert not await commit
    assert await log.all() == {}
