"""Nobody can starve the lease, the commits or another tenant of connections, and they heal."""

import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import pytest
from sqlalchemy import text

from orchestrator.log import commit, pool
from orchestrator.log.api_keys import create_key
from orchestrator.log.database import Database
from orchestrator.testing import Reply
from tests.support.auditing import command
from tests.support.faults import Proxy
from tests.support.postgres import open_transaction, read_only_spell, sql
from tests.support.server import SECRET, wait_until

WAITING = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock'"""
SESSIONS = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
PLANS_OF_THE_CHECK = """SELECT custom_plans, generic_plans FROM pg_prepared_statements
WHERE statement LIKE 'SELECT (EXISTS%responses.root%'"""


@pytest.fixture(autouse=True)
def _answers(engine):
    engine.respond(lambda _: Reply("Fine."))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(120) as threads:
        yield threads


def health(server):
    return server.http.get("/health").status_code


def key_for(server, tenant):
    key = server.call(create_key(server.services.reader.database, tenant))
    return {"authorization": f"Bearer {key}"}


def ask(server, headers=None, **body):
    reply = server.http.post("/v1/responses", json={"input": "Hi"} | body, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_deletes_that_wait_for_a_lock_starve_nobody(serve, postgres_database, threads):
    server = serve(database=postgres_database, lease_seconds=2)
    acme, other = key_for(server, "acme"), key_for(server, "other")
    paths = [f"/v1/responses/{ask(server, acme)['id']}" for _ in range(12)]
    expiry = "SELECT worker, expires_at FROM leases"
    with open_transaction(postgres_database, "SELECT FROM responses FOR UPDATE"):
        deletes = [threads.submit(server.http.delete, path, headers=acme) for path in paths]
        wait_until(lambda: sql(postgres_database, WAITING))
        (before,) = sql(postgres_database, expiry)
        wait_until(lambda: sql(postgres_database, expiry)[0]["expires_at"] > before[1] + 900)
        own = ask(server, other)["id"]
        assert server.http.get(f"/v1/responses/{own}", headers=other).status_code == 200
        assert ask(server, key_for(server, "new")) and health(server) == 200
        assert not any(each.done() for each in deletes)
    assert {each.result().status_code for each in deletes} == {200}
    assert server.services.lease.worker == before["worker"]


def test_a_flood_of_reads_gets_429_and_another_tenant_does_not_notice(
    serve, postgres_database, threads, monkeypatch
):
    with Proxy(postgres_database) as proxy:
        server = serve(database=proxy.url)
        acme, other = key_for(server, "acme"), key_for(server, "other")
        polled, own = (f"/v1/responses/{ask(server, each)['id']}" for each in (acme, other))
        monkeypatch.setattr("orchestrator.log.pool.WAIT_SECONDS", 0.5)
        proxy.round_trip = 0.1
        enough = threading.Event()
        seen = set()

        def poll():
            while not enough.is_set():
                reply = server.http.get(polled, headers=acme)
                seen.add((reply.status_code, reply.headers.get("retry-after")))

        polls = [threads.submit(poll) for _ in range(70)]
        try:
            wait_until(lambda: len(seen) > 1)
            for _ in range(3):
                assert server.http.get(own, headers=other).status_code == 200
                assert ask(server, other)["status"] == "completed"
                assert health(server) == 200
        finally:
            enough.set()
        assert [each.result() for each in polls] and seen == {(200, None), (429, "1")}
        proxy.round_trip = 0
        server.stop()


@pytest.fixture
def four_connections(postgres_database):
    role = f"role_{uuid.uuid4().hex}"
    sql(postgres_database, f"CREATE ROLE {role} LOGIN PASSWORD 'secret' CONNECTION LIMIT 4")
    sql(postgres_database, f"GRANT ALL ON SCHEMA public TO {role}")
    parts = urlsplit(postgres_database)
    yield parts._replace(netloc=f"{role}:secret@{parts.hostname}:{parts.port}").geturl()
    sql(postgres_database, f"DROP OWNED BY {role}")
    sql(postgres_database, f"DROP ROLE {role}")


@pytest.mark.unmigrated
def test_four_connections_are_enough(four_connections, postgres_database, serve, threads):
    server = serve(database=four_connections)
    path = f"/v1/responses/{ask(server)['id']}"
    ours = f"usename = '{urlsplit(four_connections).username}'"
    for _ in range(2):
        # The reads are then the first to connect again.
        sql(
            postgres_database,
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {ours}",
        )
        reads = [threads.submit(server.http.get, path) for _ in range(40)]
        assert {each.result().status_code for each in reads} == {200}
        assert ask(server)["status"] == ask(server, instructions="x" * 300_000)["status"]
        wait_until(lambda: health(server) == 200)
    server.stop()


def test_a_server_starts_with_four_connections(serve, postgres_database, monkeypatch):
    monkeypatch.setattr(pool, "PATIENT_SECONDS", 60)  # however slow this machine is
    serve(database=postgres_database)
    time.sleep(1)  # for any more that its chores have begun to open
    wait_until(lambda: sql(postgres_database, SESSIONS)[0]["count"] == 4)


def test_the_first_follow_ups_do_not_wait_for_their_check_to_be_planned(
    serve, postgres_database, monkeypatch
):
    monkeypatch.setattr(pool, "PATIENT_SECONDS", 60)
    server = serve(database=postgres_database)
    run = server.services.reader.database.run

    def plans():
        return tuple(server.call(pool.patiently(partial(run, text(PLANS_OF_THE_CHECK))))[0])

    assert plans() == (5, 1)
    server.call(pool.patiently(partial(server.services.reader.has_erasure, "resp_any")))
    assert plans() == (5, 2)


def test_a_read_only_spell_is_an_outage_that_heals(serve, postgres_database, threads):
    server = serve(database=postgres_database, lease_seconds=2)
    path = f"/v1/responses/{ask(server)['id']}"
    with read_only_spell(postgres_database):
        wait_until(lambda: health(server) == 503)
        for _ in range(8):
            reads = [threads.submit(server.http.get, path) for _ in range(8)]
            assert {each.result().status_code for each in reads} == {200}
            assert health(server) == 503
        waiting = threads.submit(ask, server)
        wait_until(lambda: server.writer.stalled_for > 0.6)
        assert health(server) == 503
    assert waiting.result()["status"] == "completed"
    assert ask(server, conversation=server.client.conversations.create().id)
    assert server.http.delete(path).status_code == 200
    wait_until(lambda: health(server) == 200)


@pytest.mark.parametrize("tables", ["log_rows", "log_rows, leases"])
def test_a_lock_on_the_log_leaks_no_sessions(
    serve, postgres_database, threads, monkeypatch, tables
):
    server = serve(database=postgres_database, lease_seconds=2)
    path = f"/v1/responses/{ask(server)['id']}"
    monkeypatch.setattr(commit, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setitem(Database.run.__kwdefaults__, "seconds", 0.2)
    monkeypatch.setattr("orchestrator.log.database.OUTAGE_SECONDS", 60)
    seen = set()

    def nine_have_waited():
        now = {row["pid"] for row in sql(postgres_database, WAITING)}
        assert len(now) <= 3  # for the lease, the commits and the chores
        seen.update(now)
        return len(seen) >= 9

    with open_transaction(postgres_database, f"LOCK {tables}"):
        waiting = threads.submit(ask, server)
        assert server.http.get(path).status_code == 503
        wait_until(nine_have_waited)
        monkeypatch.setattr(commit, "TIMEOUT_SECONDS", 10)
    assert waiting.result()["status"] == "completed"


@pytest.mark.parametrize("way", ["delete", "prune"])
def test_on_sqlite_an_erasure_waits_for_no_reader_and_is_scrubbed_after_it(
    serve, sqlite_database, tmp_path, threads, way
):
    server = serve()
    wait_until(lambda: server.services.store.scrubber._done)  # the scrub that it owes at its start
    path = f"/v1/responses/{ask(server, input='a-private-word')['id']}"
    ahead = tmp_path / "log.db-wal"
    with closing(sqlite3.connect(tmp_path / "log.db")) as other:
        other.execute("BEGIN")
        other.execute("SELECT count(*) FROM log_rows").fetchall()
        if way == "delete":
            threads.submit(server.http.delete, path).result(8)
        else:
            words = ("db", "prune", "--retention-days", "1e-9")
            threads.submit(command, *words, database=sqlite_database, secret=SECRET).result(8)
        assert server.http.get(path).status_code == 404
        assert ask(server)["status"] == "completed"
        assert b"a-private-word" in ahead.read_bytes()
        other.rollback()
        wait_until(lambda: b"a-private-word" not in ahead.read_bytes())


def test_fifty_turns_at_once_in_one_conversation_all_complete(serve, postgres_database, threads):
    with Proxy(postgres_database) as proxy:
        servers = [serve(database=proxy.url) for _ in range(2)]
        conversation = servers[0].client.conversations.create().id
        proxy.round_trip = 0.05
        turns = [threads.submit(ask, servers[n % 2], conversation=conversation) for n in range(50)]
        assert {each.result()["status"] for each in turns} == {"completed"}
        proxy.round_trip = 0
        joined = [event.joined for event in servers[0].events(conversation)[1:]]
        assert sorted(joined) == sorted(each.result()["id"] for each in turns)
        for server in servers:
            server.stop()
    assert command("verify", database=postgres_database, secret=SECRET).code == 0


def test_a_join_whose_reply_is_lost_is_written_once(serve, postgres_database):
    with Proxy(postgres_database) as proxy:
        server = serve(database=proxy.url)
        conversation = server.client.conversations.create().id
        proxy.lose_reply_to = b'"joined"'
        response = ask(server, conversation=conversation)
        joined = [event.joined for event in server.events(conversation)[1:]]
        assert (proxy.lost_replies, joined) == (1, [response["id"]])
        server.stop()
