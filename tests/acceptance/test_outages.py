"""Postgres restarts, drops connections, hangs, and loses its replies."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import pytest

from orchestrator import clock
from orchestrator.api.endpoint import encode
from orchestrator.api.reply import Reply as HttpReply
from orchestrator.core import events as ev
from orchestrator.history.cache import HistoryCache
from orchestrator.log import commit
from orchestrator.log.database import Database
from orchestrator.testing import Reply
from tests.support.faults import Proxy, final, query
from tests.support.postgres import Cluster, NoPostgres, open_transaction, sql
from tests.support.server import wait_until
from tests.support.wire import call


@pytest.fixture
def proxy(postgres_database):
    with Proxy(postgres_database) as proxy:
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    """Call it to shorten the waits for the database from about ten seconds to half of one."""

    def shorten():
        monkeypatch.setattr("orchestrator.log.database.OUTAGE_SECONDS", 0.5)
        monkeypatch.setattr(commit, "TIMEOUT_SECONDS", 0.5)
        monkeypatch.setitem(Database.run.__kwdefaults__, "seconds", 0.5)
        return monkeypatch.undo

    return shorten


def pays_once(body):
    return Reply("Paid." if "<tool_response>" in body["prompt"] else call("pay", amount=1))


def health(server):
    return server.http.get("/health").status_code


@pytest.mark.parametrize("kind", [b"requested", b"dispatched", b"call_returned", b"ended"])
def test_a_commit_whose_reply_is_lost_is_written_once(proxy, serve, engine, tools, kind):
    server = serve(database=proxy.url)
    server.writer.deflates = False  # so that the proxy can read a packed row
    engine.respond(pays_once)
    proxy.lose_reply_to = b'"type":"%b"' % kind
    response = server.client.responses.create(
        input="Pay", tools=[tools.spec], extra_headers={"idempotency-key": "1"}
    )
    assert (proxy.lost_replies, response.output_text, len(tools.calls)) == (1, "Paid.", 1)
    assert [type(event) for event in server.events(response.id)].count(ev.Dispatched) == 1
    assert final(server, response.id)["status"] == "completed"


@pytest.mark.parametrize("refused", [False, True])
@pytest.mark.parametrize("path", ["responses", "chat/completions", "messages"])
def test_a_reply_that_is_encoded_ahead_waits_for_its_commit(
    postgres_database, serve, engine, monkeypatch, path, refused
):
    def encode_ahead(reply):
        original(reply)
        replies.append(reply)

    replies, kept, original = [], [], HttpReply._encode_ahead
    monkeypatch.setattr(HistoryCache, "keep", lambda *arguments: kept.append(arguments))
    monkeypatch.setattr(HttpReply, "_encode_ahead", encode_ahead)
    server = serve(database=postgres_database)
    engine.respond(lambda _: Reply("Hello."))
    body = {"input": "Hi"}
    if path != "responses":
        body = {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    # It locks a table that only a response's last commit needs.
    refusing = "ALTER TABLE usage_inbox ADD CHECK (false) NOT VALID"
    with ThreadPoolExecutor() as pool:
        with open_transaction(postgres_database, refusing) as refuse:
            asked = pool.submit(server.http.post, f"/v1/{path}", json=body)
            wait_until(lambda: replies)
            assert not wait([asked], timeout=0.1).done and not kept
            if refused:
                refuse()
        reply = asked.result()
    assert b"Hello." in replies[0]._body
    if refused:
        assert (reply.status_code, b"Hello." in reply.content, kept) == (507, False, [])
    else:
        assert (reply.content, len(kept)) == (encode(replies[0]._view.whole()), 1)


def test_an_approval_whose_claim_is_not_answered_runs_once(proxy, serve, engine, tools):
    client, spec = serve(database=proxy.url).client, tools.spec | {"require_approval": "always"}
    engine.respond(pays_once)
    asked = client.responses.create(input="Pay", tools=[spec])
    proxy.lose_reply_to = b'"type":"dispatched"'
    yes = {"type": "mcp_approval_response", "approval_request_id": asked.output[-1].id}
    response = client.responses.create(
        input=[yes | {"approve": True}], previous_response_id=asked.id, tools=[spec]
    )
    assert (proxy.lost_replies, response.output[0].output, len(tools.calls)) == (1, "paid 1", 1)


def test_dropped_connections_go_unnoticed(postgres_database, serve, engine):
    client = serve(database=postgres_database).client
    engine.respond(lambda _: Reply("Fine."))
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    drop = f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}"
    response = client.responses.create(input="Hi")
    for use in (
        lambda: client.responses.create(input="Hi"),
        lambda: client.responses.retrieve(response.id),
        lambda: client.responses.delete(response.id),
    ):
        assert sql(postgres_database, drop)
        use()


def test_a_restart_longer_than_the_lease_costs_nobody_their_work(serve, engine, tools):
    try:
        cluster = Cluster()
    except NoPostgres as error:
        pytest.skip(f"Needs a Postgres of its own to restart, and {error}.")
    with cluster:
        here, there = (serve(database=cluster.url, lease_seconds=2) for _ in range(2))
        hold = threading.Event()
        engine.says(["Paying.", call("pay", amount=1)], hold=hold)
        engine.says("Paid.")
        stream = here.client.responses.create(input="Pay", tools=[tools.spec], stream=True)
        response_id = next(stream).response.id
        expiry = query(here, "SELECT max(expires_at) FROM leases")[0][0]
        cluster.stop("immediate")
        hold.set()
        wait_until(lambda: health(here) == health(there) == 503 and clock.now() > expiry)
        assert tools.calls == []  # its dispatch cannot be logged
        cluster.start()
        *_, last = stream
        assert (last.response.output_text, len(tools.calls)) == ("Paying.Paid.", 1)
        assert ev.TakenOver not in map(type, there.events(response_id))
        wait_until(lambda: health(here) == health(there) == 200)
        here.stop()
        there.stop()


@pytest.mark.parametrize("fault", ["refusing", "hung"])
def test_after_an_outage_others_get_a_whole_lease_to_renew(proxy, postgres_database, serve, fault):
    def now():
        return sql(postgres_database, "SELECT extract(epoch FROM now()) * 1000")[0][0]

    server = serve(database=proxy.url, lease_seconds=1)
    wait_until(lambda: server.runtime._readiness.recovery._heard_at)
    setattr(proxy, fault, True)
    if fault == "refusing":
        proxy.cut()
    expiry = int(now()) + 1000
    sql(postgres_database, "INSERT INTO leases VALUES ('slow to return', $1)", expiry)
    back = wait_until(lambda: (time := now()) > expiry and time)
    setattr(proxy, fault, False)
    wait_until(lambda: not sql(postgres_database, "SELECT FROM leases WHERE worker LIKE 'slow%'"))
    assert now() >= back + 1000


@pytest.mark.parametrize("fault", ["refusing", "hung"])
def test_without_a_database_requests_get_a_503_and_nothing_runs(
    proxy, serve, engine, tools, impatient, fault
):
    server = serve(database=proxy.url)
    engine.respond(pays_once)
    known = server.client.responses.create(input="Pay", tools=[tools.spec]).id
    tools.calls.clear()
    body, post = {"input": "Pay", "tools": [tools.spec]}, server.http.post
    requests = {
        "whole": lambda: post("/v1/responses", json=body),
        "stream": lambda: post("/v1/responses", json=body | {"stream": True}),
        "background": lambda: post("/v1/responses", json=body | {"background": True}),
        "keyed": lambda: post("/v1/responses", json=body, headers={"idempotency-key": "1"}),
        "child": lambda: post("/v1/responses", json=body | {"previous_response_id": known}),
        "get": lambda: server.http.get(f"/v1/responses/{known}"),
        "delete": lambda: server.http.delete(f"/v1/responses/{known}"),
    }
    be_patient = impatient()
    setattr(proxy, fault, True)
    if fault == "refusing":
        proxy.cut()
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = dict(zip(requests, threads.map(lambda f: f(), requests.values()), strict=True))
    assert {(r.status_code, r.json()["error"]["code"]) for r in replies.values()} == {
        (503, "database_unavailable")
    }
    assert replies["background"].headers["x-should-retry"] == "false"
    wait_until(lambda: health(server) == 503)
    assert server.http.get("/health/live").status_code == 200

    be_patient()
    setattr(proxy, fault, False)
    wait_until(lambda: health(server) == 200 and not server.runtime.running)
    wait_until(lambda: not query(server, "SELECT 1 FROM responses WHERE ended_at IS NULL"))
    assert tools.calls == []  # every caller was told that it had failed
    assert requests["keyed"]().json()["status"] == "completed"


def test_a_background_response_outlasts_an_outage_that_ends_its_stream(
    proxy, serve, engine, tools, impatient
):
    server, hold = serve(database=proxy.url), threading.Event()
    engine.says(["Paying.", call("pay", amount=1)], hold=hold)
    engine.says("Paid.")
    stream = server.client.responses.create(
        input="Pay", tools=[tools.spec], background=True, stream=True
    )
    response_id = next(stream).response.id
    next(event for event in stream if event.type == "response.output_text.delta")
    be_patient, proxy.hung, shown = impatient(), True, []
    hold.set()
    with pytest.raises(openai.APIError, match="database is not available"):
        shown.extend(stream)
    assert (shown, tools.calls) == ([], [])
    be_patient()
    proxy.hung = False
    assert (final(server, response_id)["status"], len(tools.calls)) == ("completed", 1)


def test_a_background_response_waits_for_a_read_or_write_outside_its_log(proxy, serve, engine):
    server, outage = serve(database=proxy.url), [True]
    engine.says("Fine.")
    keep_template = server.services.store.keep_template

    async def keep_during_an_outage(source):
        if outage and outage.pop():
            proxy.refusing = True
            server.services.reader.database.drop_connections()
        try:
            return await keep_template(source)
        finally:
            proxy.refusing = False

    server.services.store.keep_template = keep_during_an_outage
    stream = server.client.responses.create(input="Hi", background=True, stream=True)
    *_, last = stream
    assert (last.response.output_text, outage) == ("Fine.", [])


def test_after_a_silent_failover_a_worker_reconnects_within_its_lease(proxy, serve, engine):
    server = serve(database=proxy.url, lease_seconds=1)
    engine.respond(lambda _: Reply("Fine."))
    server.client.responses.create(input="Hi")
    proxy.strand()
    # The writer's own timeout is longer than a caller waits: only the lease's can save this.
    assert server.client.responses.create(input="Hi").output_text == "Fine."


def test_a_server_stops_though_its_database_hangs(proxy, serve, engine):
    server = serve(database=proxy.url, drain_seconds=0.1)
    engine.says("On and on", hold=threading.Event())
    server.client.responses.create(input="Hi", background=True)
    proxy.hung = True
    server.stop()
    assert server._error is None
