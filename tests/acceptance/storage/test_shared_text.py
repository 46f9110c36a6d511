"""Text is stored once for a tenant, and for as long as a response holds it."""

import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.log import sharing, store
from orchestrator.testing import Reply
from tests.support.auditing import command
from tests.support.faults import query
from tests.support.postgres import noise, open_transaction, sql
from tests.support.server import wait_until
from tests.support.storage import (
    as_it_is_hashed,
    as_the_view_shows,
    count,
    functions,
    prose,
    report_of,
    said,
)
from tests.support.tenants import bearer, everything_stored, make_key

RULES = prose("the-rules", 3000)
SETTING = {"instructions": RULES, "tools": functions("the-tools")}


@pytest.fixture(autouse=True)
def _engine_answers(engine):
    engine.respond(lambda _: Reply("Fine."))


def ask(server, key=None, **body):
    reply = server.http.post("/v1/responses", json=body, headers=bearer(key) if key else None)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def converse(servers, turns, label="turn", size=1200):
    history, ids = [said("system", prose("the-system", 1500))], []
    for turn in range(turns):
        history.append(said("user", prose(f"{label}-{turn}.", size)))
        ids.append(ask(servers[turn % len(servers)], input=history, **SETTING))
        history.append(said("assistant", "Fine."))
    return ids, history


def times_stored(server, text):
    return everything_stored(server, files=False).count(text.encode())


def input_of(server, response_id):
    return [item.text for item in server.events(response_id)[0].content.request.input]


def test_a_resent_history_is_stored_once_whichever_replica_takes_it(serve, database):
    servers = [serve(database=database) for _ in range(2)]
    ids, history = converse(servers, 6)
    server = servers[0]
    for label in ("the-rules", "the-tools-0", "the-system", *(f"turn-{n}." for n in range(1, 6))):
        assert times_stored(server, label) == 1, label
    assert input_of(server, ids[-1]) == [message["content"] for message in history[:-1]]
    assert as_the_view_shows(server, ids[-1]) == as_it_is_hashed(server, ids[-1])
    assert command("prompt", ids[-1], database=database).code == 0
    assert report_of(server).intact


def test_large_items_and_listed_tools_are_stored_once_wherever_they_stand(
    serve, database, tools, monkeypatch
):
    monkeypatch.setattr(sharing, "SHARED_BYTES", 100)  # the test's list of tools is short
    server = serve(database=database)
    large = said("user", prose("a-large-item", 5000))
    for n in range(3):
        last = ask(server, input=[said("user", f"Try {n}"), large], tools=[tools.spec])
    assert times_stored(server, "a-large-item") == 1
    assert times_stored(server, '"name":"echo"') == 1
    assert as_the_view_shows(server, last) == as_it_is_hashed(server, last)


def test_a_small_request_shares_its_instructions_system_message_or_tools(serve, database):
    server = serve(database=database)
    tool = {"type": "function", "name": "look", "description": prose("own-tool", 1200)}
    for n in range(2):
        question = said("user", f"Try {n}")
        ask(server, input=[question], instructions=prose("own-rules", 1200))
        ask(server, input=[said("system", prose("own-system", 1200)), question])
        ask(server, input=[question], tools=[tool])
    labels = ("own-rules", "own-system", "own-tool")
    assert [times_stored(server, label) for label in labels] == [1, 1, 1]


def test_erasing_leaves_the_others_whole_and_the_last_removes_the_text(serve, database):
    server = serve(database=database)
    ids, _ = converse([server], 6)
    inputs = {key: input_of(server, key) for key in ids}
    left = random.Random(1).sample(ids, len(ids))
    while left:
        server.client.responses.delete(left.pop())
        assert {key: input_of(server, key) for key in left} == {key: inputs[key] for key in left}
        newest = max(map(ids.index, left), default=-1)
        stored = everything_stored(server)
        assert [f"turn-{n}.".encode() in stored for n in range(6)] == [
            n <= newest for n in range(6)
        ]
        assert (b"the-rules" in stored) == bool(left)
        assert report_of(server).findings == []
    assert [count(server, table) for table in ("texts", "text_holders")] == [0, 0]


def test_tenants_share_nothing(serve):
    server = serve()
    keys = [make_key(server, tenant) for tenant in ("acme", "rival")]
    for key in keys * 2:
        ask(server, key, input="Hi", instructions=RULES)
    assert times_stored(server, "the-rules") == 2


def test_an_unstored_request_shares_and_holds_nothing(serve):
    server = serve()
    stored = ask(server, input="Hi", **SETTING)
    ask(server, input="Hi", store=False, **SETTING)
    server.client.responses.delete(stored)
    assert times_stored(server, "the-rules") == 0


def test_a_text_that_is_erased_just_before_a_row_marks_it_is_written_again(serve, database):
    server, other = serve(database=database), serve(database=database)
    ids, history = converse([server], 3)
    commit = server.writer._committer.commit

    async def after_an_erasure(worker, entries):
        while ids and entries:
            assert not entries[0].texts.keys() >= {key for key, _ in entries[0].holds}
            other.client.responses.delete(ids.pop())
        return await commit(worker, entries)

    server.writer._committer.commit = after_an_erasure
    history.append(said("user", "And now?"))
    last = ask(server, input=history, **SETTING)
    assert ids == []
    assert input_of(other, last) == [message["content"] for message in history]
    assert other.events(last)[0].content.request.instructions == RULES
    assert report_of(server).findings == []


def test_a_text_that_no_row_holds_is_a_finding(serve):
    server = serve()
    response_id = ask(server, input="Hi", instructions=RULES)
    [(key, data)] = query(server, "SELECT * FROM texts")
    server.client.responses.delete(response_id)
    query(server, "INSERT INTO texts VALUES (:key, :data)", key=key, data=data)
    assert "nothing holds it" in report_of(server).findings[0].problem
    query(server, "INSERT INTO text_holders VALUES (:key, :id)", key=key, id=response_id)
    assert "still holds" in report_of(server).findings[0].problem


TEXTS = st.builds(
    lambda odd, size: odd + noise(size),
    st.sampled_from(["", '"\\/', '"\\/' + "A" * 22 + '"', "\0\x01", "😀", '\\"/']),
    st.sampled_from([4, 300, 1100, 4200]),
)
MESSAGES = st.builds(said, st.sampled_from(["user", "assistant", "system"]), TEXTS)
EDITS = st.lists(st.tuples(st.integers(0, 8), st.lists(MESSAGES, max_size=3), TEXTS), max_size=4)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(EDITS)
def test_however_a_history_is_edited_each_request_reads_back_exactly(server, edits):
    history = []
    for kept, added, instructions in edits:
        history = [*history[:kept], *added, said("user", "Well?")]
        response_id = ask(server, input=history, instructions=instructions)
        assert input_of(server, response_id) == [message["content"] for message in history]
        assert as_the_view_shows(server, response_id) == as_it_is_hashed(server, response_id)
        assert server.http.get(f"/v1/audit/sessions/{response_id}/verify").json()["intact"]


def test_erasure_reaches_a_text_under_logical_replication_and_a_stricter_isolation(
    serve, postgres_database
):
    url = postgres_database
    level = "default_transaction_isolation = 'repeatable read'"
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {level}")
    sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    servers = [serve(database=url) for _ in range(2)]
    ids = [ask(server, input="Hi", instructions=RULES) for server in servers]
    waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted AND objid = $1"
    with ThreadPoolExecutor() as threads:
        with open_transaction(url, f"SELECT pg_advisory_xact_lock({store.ERASURE_LOCK})"):
            erasures = threads.map(lambda s, key: s.client.responses.delete(key), servers, ids)
            wait_until(lambda: len(sql(url, waiting, store.ERASURE_LOCK)) >= 2)
        list(erasures)
    assert count(servers[0], "texts") == 0


@pytest.mark.unmigrated
def test_a_role_with_only_the_view_reads_shared_text_in_the_owners_schema(serve, postgres_database):
    url = postgres_database
    owner, analyst = (f"{name}_{url[-12:]}" for name in ("owner", "analyst"))

    def login(role):
        parts = urlsplit(url)
        return parts._replace(netloc=f"{role}:pw@{parts.netloc.rpartition('@')[2]}").geturl()

    for role in (owner, analyst):
        sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'pw'")
    sql(url, f"CREATE SCHEMA {owner} AUTHORIZATION {owner}")
    ask(serve(database=login(owner)), input="Hi", instructions=RULES)
    sql(url, f"GRANT USAGE ON SCHEMA {owner} TO {analyst}")
    sql(url, f"GRANT SELECT ON {owner}.events TO {analyst}")
    reading = f"SELECT content -> 'request' ->> 'instructions' FROM {owner}.events WHERE seq = 0"
    assert sql(login(analyst), reading)[0][0] == RULES
