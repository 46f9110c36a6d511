"""The schema, the writer's rules and the secret, on both databases."""

import asyncio
import json
import subprocess
import sys
from functools import partial

import anyio
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, text

from orchestrator.concurrency.tasks import open_tasks
from orchestrator.core import events as ev
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.state import State
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import Journal, JournalLost
from orchestrator.log.keyring import Keyring
from orchestrator.log.leases import Leases, OwnLease
from orchestrator.log.postgres import PostgresConnection
from orchestrator.log.resent import Prepared
from orchestrator.log.schema import metadata
from orchestrator.log.segment import Opening
from orchestrator.log.store import Store, open_reader
from orchestrator.log.writer import Writer
from orchestrator_migrations import VERSION_TABLE

FIRST = "the first secret of a database"
KEYRING = Keyring("a secret for tests")


@pytest.fixture
async def reader(database):
    async with open_reader(database) as reader:
        yield reader


@pytest.fixture
def leases(reader):
    return Leases(reader.database, 60)


@pytest.fixture
async def writer(reader, leases):
    writer = Writer(reader.database, KEYRING, OwnLease(leases, await leases.take()))
    async with open_tasks() as tasks:
        tasks.start("commit", writer.keep_committing)
        yield writer
    await writer.close()


class Shown(list):
    def on_ending(self, events, head):
        pass

    def on_commit(self, events, changes):
        self.extend(events)

    def on_loss(self, problem):
        pass


def begin(writer, number=0, listener=None, **fields):
    fields = {"version": ev.VERSION, "at": 1, "tenant": "t", "model": "m"} | fields
    state = State(ev.Requested(id=f"resp_{number:032x}", **fields))
    return Journal(writer, state, Shown() if listener is None else listener)


async def test_closing_folds_sqlites_write_ahead_log_into_its_file(sqlite_database, tmp_path):
    for _ in range(60):  # connections that close at once leave it only now and then
        async with open_reader(sqlite_database) as reader:
            for database in (reader.database.reserve(), reader.database.reserve()):
                await Leases(database, 60).take()
            assert (tmp_path / "log.db-wal").exists()
        assert not (tmp_path / "log.db-wal").exists()


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_a_connection_that_is_dropped_between_two_steps_is_an_outage(reader, monkeypatch):
    prepare = PostgresConnection._get_statement

    async def prepare_then_drop(*arguments, **options):
        statement = await prepare(*arguments, **options)
        reader.database.drop_connections()
        return statement

    with monkeypatch.context() as patch:
        patch.setattr(PostgresConnection, "_get_statement", prepare_then_drop)
        for database in (reader.database, reader.database.reserve()):  # connected, and not yet
            with pytest.raises(DatabaseUnavailable):
                await database.run(text("SELECT 1"))
    assert await reader.database.run(text("SELECT 1")) == [(1,)]


@pytest.mark.parametrize("moment", ["connect", "checkout"])
async def test_a_query_that_is_cancelled_as_it_connects_leaves_no_connection(reader, moment):
    unclosed = set()

    def cancel_after(rounds):
        if rounds:
            asyncio.get_running_loop().call_soon(cancel_after, rounds - 1)
        else:
            scope.cancel()

    engine = reader.database.engine.sync_engine
    event.listen(engine, "checkout", lambda _, record, __: unclosed.add(record))
    event.listen(engine, "checkin", lambda _, record: unclosed.discard(record))
    event.listen(engine, moment, lambda *_: cancel_after(rounds))
    for rounds in range(8):
        database = reader.database.reserve()
        with anyio.CancelScope() as scope:
            await database.run(text("SELECT 1"))
        await database.pool.close()
        assert not unclosed, rounds


async def test_the_migration_makes_the_declared_schema(reader):
    def differences(connection):
        def is_declared(_, name, *rest):
            return name not in ("search_entries_by_terms", "file_chunks_by_terms")  # Postgres alone

        options = {"version_table": VERSION_TABLE, "include_object": is_declared}
        return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)

    def column_order(connection):  # the writer's statements go by position
        return {
            name: list(connection.execute(text(f"SELECT * FROM {name}")).keys())
            for name in metadata.tables
        }

    async with reader.database.engine.connect() as connection:
        assert await connection.run_sync(differences) == []
        declared = {name: table.c.keys() for name, table in metadata.tables.items()}
        assert await connection.run_sync(column_order) == declared


RACER = """
import asyncio, sys
import alembic.command, asyncpg
from orchestrator.log.store import Store, keyring_for, open_reader
from orchestrator.settings import Settings

async def main():
    async with open_reader(sys.argv[1]) as reader:
        store = Store(reader.database, keyring_for(Settings(), reader.database))
        await store.enrol_secret()
        print(store.keyring.ids[0])

print("ready", flush=True)
sys.stdin.read()
asyncio.run(main())
"""


def test_processes_that_start_at_once_make_one_schema_and_one_secret(database):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, database], **pipes) for _ in range(2)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
    for racer in racers:
        racer.stdin.close()
    keys = [racer.stdout.read() for racer in racers]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert keys[0] == keys[1] != ""


async def test_a_schema_from_a_newer_release_is_refused(reader, database):
    await reader.database.run(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(Problem, match="newer release"):
        async with open_reader(database):
            pass


async def test_the_events_view_shows_each_event_whatever_its_text(reader, writer):
    odd = 'NUL \0, "quotes", \\u0000 and 😀'
    for number, stored in enumerate([True, False]):
        journal = begin(writer, number, stored=stored)
        journal.append(ev.GenerationStarted(at=2, engine="e", mode="raw"))
        await journal.committed()
        journal.append(ev.DeltasReceived(channel="text", content=ev.Deltas([odd])))
        journal.append(ev.GenerationFinished(at=3, finish="error", reported=odd))
        await journal.committed()
    columns = "seq, type, CAST(facts AS text) AS facts, CAST(content AS text) AS content"
    rows = await reader.database.run(text(f"SELECT {columns} FROM events ORDER BY log_id, seq"))
    kinds = ["requested", "generation_started", "deltas", "generation_finished"]
    assert [(row.seq, row.type) for row in rows] == [*enumerate(kinds)] * 2
    assert json.loads(rows[2].content) == {"raw": [odd]}
    assert json.loads(rows[3].facts)["reported"] == odd
    assert [row.content for row in rows[4:]] == [None] * 4


async def test_a_worker_without_a_lease_commits_and_shows_nothing(reader, leases, writer):
    shown = Shown()
    journal = begin(writer, listener=shown)
    await journal.committed()
    await leases.release(writer.worker)
    journal.append(ev.KeptAlive(at=2))
    with pytest.raises(JournalLost):
        await journal.committed()
    assert list(shown) == await reader.events(journal.state.id) == [journal.state.requested]


async def test_a_conflict_rejects_only_its_own_response(reader, writer):
    await begin(writer, 0).committed()
    rival, bystander = begin(writer, 0, model="another"), begin(writer, 1)
    lost, fine = await asyncio.gather(
        rival.committed(), bystander.committed(), return_exceptions=True
    )
    assert (type(lost), fine) == (JournalLost, None)
    assert (await reader.load(rival.state.id)).state.requested.model == "m"


async def test_a_whole_response_that_is_sent_twice_goes_in_once(reader, writer):
    entries = []
    for number in range(2):
        journal = begin(writer, number)
        journal.open_with([ev.Ended(at=2, status="completed", ended_by="answer")])
        entries.append(journal.cut(KEYRING))
    one, two = (entry.row.log_id for entry in entries)
    commit = partial(writer._committer.commit, writer.worker)
    assert await commit(entries[:1]) == {one}
    assert await commit(entries[:1]) == set()
    assert await commit(entries) == {two}
    for table in ("log_rows", "responses", "usage_inbox"):
        assert await reader.database.run(text(f"SELECT count(*) FROM {table}")) == [(2,)]


async def test_a_request_is_prepared_once_whether_ahead_or_not(reader, writer):
    def prepare():
        tries.append(None)
        return Prepared(Opening(state.requested.content))

    for number, ahead in enumerate([True, False]):
        state, tries = begin(writer, number).state, []
        journal = Journal(writer, state, Shown(), prepare=prepare)
        if ahead:
            journal.prepare_ahead()
        assert len(tries) == ahead
        await journal.committed()
        journal.prepare_ahead()
        journal.append(ev.Ended(at=2, status="completed", ended_by="answer"))
        await journal.committed()
        assert len(tries) == 1
        assert await reader.events(state.id) == [state.requested, state.ended]


async def test_a_request_that_cannot_be_prepared_fails_only_its_own_response(writer):
    journal = Journal(writer, begin(writer).state, Shown(), prepare=partial(Opening, "\ud800"))
    journal.prepare_ahead()
    lost, fine = await asyncio.gather(
        journal.committed(), begin(writer, 1).committed(), return_exceptions=True
    )
    assert "cannot be logged" in lost.message and fine is None


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_a_row_that_can_never_be_written_spares_the_others(writer):
    journals = begin(writer, 0, model="NUL \0"), begin(writer, 1)
    lost, fine = await asyncio.gather(*(j.committed() for j in journals), return_exceptions=True)
    assert (type(lost), fine) == (JournalLost, None)


async def test_of_many_claims_one_wins_and_the_rest_write_nothing(reader, writer):
    journals = [begin(writer, number) for number in range(5)]
    holders = await asyncio.gather(*(journal.claim("key") for journal in journals))
    winner = journals[holders.index(None)].state.id
    assert holders.count(winner) == 4
    assert await reader.database.run(text("SELECT log_id FROM hot_rows")) == [(winner,)]


async def test_a_fence_takes_only_what_had_expired_when_it_was_decided(reader, leases):
    expired = Leases(reader.database, -1)
    ours, dead, living = await expired.take(), await expired.take(), await leases.take()
    reading = await leases.read(ours)
    late = await Leases(reader.database, 0).take()
    await leases.fence(reading.now, sparing=ours)
    kept = [await leases.renew(each) for each in (ours, dead, living, late)]
    assert kept == [True, False, True, True]


async def test_survivors_share_the_orphans_and_none_is_adopted_twice(leases, writer):
    journals = [begin(writer, number, background=True) for number in range(40)]
    await asyncio.gather(*(journal.committed() for journal in journals))
    survivors = [await leases.take() for _ in range(4)]
    assert await leases.adopt(survivors[0], 10, background=True, but=[]) == []
    await leases.release(writer.worker)
    assert await leases.adopt(survivors[0], 10, background=False, but=[]) == []
    assert await leases.adopt("worker_without_a_lease", 10, background=True, but=[]) == []
    shares = await asyncio.gather(
        *(leases.adopt(s, 10, background=True, but=[]) for s in survivors)
    )
    adopted = sorted(orphan.id for share in shares for orphan in share)
    assert adopted == [journal.state.id for journal in journals]


async def test_an_unknown_secret_is_refused_unless_it_names_its_predecessor(reader):
    def enrol(*keyring, **options):
        return Store(reader.database, Keyring(*keyring)).enrol_secret(**options)

    await enrol(FIRST)
    with pytest.raises(Problem, match="ORCHESTRATOR_PREVIOUS_SECRETS"):
        await enrol("second")
    await enrol("second", [FIRST])
    await enrol("second")
    with pytest.raises(Problem, match="orchestrator db rotate"):
        await enrol("third", ["never used"])


def test_db_rotate_admits_a_secret_when_the_old_one_is_lost(serve, sqlite_database, monkeypatch):
    from typer.testing import CliRunner

    from orchestrator.cli import app

    new = "a newer secret for tests"
    serve().stop()
    with pytest.raises(Problem, match="another ORCHESTRATOR_SECRET"):
        serve(secret=new)
    monkeypatch.setenv("ORCHESTRATOR_SECRET", new)
    assert CliRunner().invoke(app, ["db", "rotate", "--database", sqlite_database]).exit_code == 0
    assert serve(secret=new).http.get("/health").status_code == 200


async def test_a_busy_writer_waits_for_others_to_join_but_never_with_a_first_output(
    writer, monkeypatch
):
    for name in ("_BUSY_SECONDS", "_PAUSE_SECONDS", "_LINGER_SECONDS"):
        monkeypatch.setattr(f"orchestrator.log.writer.{name}", 10**9)
    started = ev.GenerationStarted(at=2, engine="e", mode="raw")
    streamed = begin(writer, 1, content=ev.RequestContent(Request(stream=True)))
    due, unhurried = begin(writer, 2), begin(writer, 3)
    for journal in (streamed, due, unhurried):
        journal.append(started)
    due.hurry()
    streamed.append(ev.KeptAlive(at=3))
    await asyncio.sleep(0.05)
    assert due.behind

    streamed.append(ev.DeltasReceived(channel="text", content=ev.Deltas(["Hi"])))
    await asyncio.wait_for(streamed.committed(), 20)
    assert (due.behind, unhurried.behind) == (False, True)
