"""Behind PgBouncer in transaction mode, and through a failover to a standby."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from orchestrator.testing import Reply
from tests.support.auditing import command
from tests.support.postgres import Cluster, PgBouncer, Standby, or_skip, sql
from tests.support.server import SECRET, wait_until
from tests.support.wire import call


@pytest.fixture(autouse=True)
def _pays_once(engine):
    amounts = count()

    def respond(body):
        paid = "<tool_response>" in body["prompt"]
        return Reply("Paid." if paid else call("pay", amount=next(amounts)))

    engine.respond(respond)


def use_everything(server, tools):
    client = server.client
    conversation = client.conversations.create(items=[{"role": "user", "content": "Hi"}]).id
    first = client.responses.create(input="Pay", tools=[tools.spec], conversation=conversation)
    second = client.responses.create(
        input="x" * 300_000,
        previous_response_id=first.id,
        extra_headers={"idempotency-key": first.id},
    )
    assert client.responses.retrieve(second.id).output_text == "Paid."
    assert server.http.get("/v1/audit/sessions").status_code == 200
    client.responses.delete(second.id)
    client.conversations.delete(conversation)


@pytest.mark.unmigrated
def test_everything_works_behind_a_transaction_pooler(postgres_database, serve, tools):
    with or_skip(PgBouncer, postgres_database) as pooler, ThreadPoolExecutor() as threads:
        servers = [serve(database=pooler.url, quotas={"tenant": {"rpm": 999}}) for _ in range(2)]
        list(threads.map(lambda server: use_everything(server, tools), servers * 4))
        for server in servers:
            server.stop()
        assert len(tools.calls) == 8
        assert command("verify", database=pooler.url, secret=SECRET).code == 0
        left = """SELECT name FROM pg_prepared_statements WHERE name NOT LIKE '__asyncpg%'
            UNION SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
                AND name <> 'application_name'
            UNION SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND database =
                (SELECT oid FROM pg_database WHERE datname = current_database())"""
        for _ in range(4):  # each of the pooler's sessions
            assert sql(pooler.url, left, statement_cache_size=0) == []


@pytest.mark.parametrize("pooled", [False, True])
def test_every_write_waits_for_the_disk_whatever_the_default(
    postgres_database, serve, tools, pooled
):
    url = postgres_database
    command("db", "upgrade", database=url, secret=None)
    sql(url, "CREATE TABLE noted (name text, setting text)")
    note = "INSERT INTO noted VALUES (TG_TABLE_NAME, current_setting('synchronous_commit'))"
    body = f"BEGIN {note}; RETURN NEW; END"
    sql(url, f"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $${body}$$")
    tables = {"log_rows", "hot_rows", "leases", "templates"}
    for table in tables:
        sql(
            url, f"CREATE TRIGGER note AFTER INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION note()"
        )
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    with or_skip(PgBouncer, url) as pooler:
        server = serve(database=pooler.url if pooled else url)
        use_everything(server, tools)
        server.stop()
    assert set(map(tuple, sql(url, "SELECT * FROM noted"))) == {(table, "on") for table in tables}


def test_a_standby_that_is_promoted_under_load_loses_and_repeats_nothing(serve, tools):
    with or_skip(Cluster) as primary, Standby(primary) as standby, ThreadPoolExecutor() as threads:
        servers = [serve(database=standby.url_of_both) for _ in range(2)]
        enough = threading.Event()
        answered = []

        def work(server):
            while not enough.is_set():
                answered.append(server.client.responses.create(input="Pay", tools=[tools.spec]))

        workers = [threads.submit(work, server) for server in servers * 2]

        def until_more_are_answered():
            wanted = len(answered) + 12
            wait_until(lambda: len(answered) > wanted or any(each.done() for each in workers))

        try:
            until_more_are_answered()
            standby.promote()
            until_more_are_answered()
        finally:
            enough.set()
        for each in workers:
            each.result()
        for response in answered:
            assert servers[0].client.responses.retrieve(response.id) == response
        amounts = [arguments["amount"] for _, arguments in tools.calls]
        assert len(set(amounts)) == len(amounts) == len(answered)
        for server in servers:
            wait_until(lambda server=server: server.http.get("/health").status_code == 200)
            server.stop()
        assert command("verify", database=standby.url_of_both, secret=SECRET).code == 0
