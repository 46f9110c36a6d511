"""The official SDKs, at their defaults, send a request again when they have had no reply."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import anthropic
import openai
import pytest

from orchestrator import Problem, clock
from orchestrator.audit.inspect.generations import prompt_of
from orchestrator.audit.verify.proof import verify_log
from orchestrator.core import events as ev
from orchestrator.intake.retries import Retries
from orchestrator.testing import Reply
from tests.support.auditing import KEYS
from tests.support.clients import HI, mcp_servers
from tests.support.faults import Crashes, Proxy, fence, query
from tests.support.server import wait_until
from tests.support.tenants import bearer, everything_stored, make_key
from tests.support.wire import call, check_stream, events_of

PAID = [("pay", {"amount": 120})]
RETRY = {"x-stainless-retry-count": "1"}


class Model:
    """Pays, and then reports. Its first report waits until `go_on` is set."""

    def __init__(self, engine):
        self.reporting, self.go_on = threading.Event(), threading.Event()
        engine.respond(self._respond)

    def _respond(self, body):
        if "paid 120" not in body["prompt"].rpartition("<|im_start|>user\nPay")[2]:
            return Reply(call("pay", amount=120))
        hold = None if self.reporting.is_set() else self.go_on
        self.reporting.set()
        return Reply("It is paid.", hold=hold)


@pytest.fixture
def model(engine):
    model = Model(engine)
    yield model
    model.go_on.set()


def sdk(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none")


@contextmanager
def cut_after_the_call(server, model):
    """Yields a URL of the server, whose connections break once the tool has run."""
    with Proxy(server.url) as proxy, ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: model.reporting.wait(20) and proxy.cut())
        yield proxy.url


def is_intact(server):
    return server.call(verify_log(server.services.reader.database, KEYS)).intact


def test_a_retry_after_a_broken_connection_continues(serve, database, model, tools):
    server = serve(database=database)
    with cut_after_the_call(server, model) as url, sdk(url) as client:
        response = client.responses.create(input="Pay", tools=[tools.spec])
    assert [item.type for item in response.output] == ["mcp_list_tools", "mcp_call", "message"]
    assert (response.output[1].output, response.output_text) == ("paid 120", "It is paid.")
    assert (tools.calls, response.previous_response_id) == (PAID, None)
    assert server.client.responses.retrieve(response.id) == response and is_intact(server)
    for generation in (1, 2):
        assert server.call(prompt_of(server.services.reader, response.id, generation)).matches


def test_a_retry_of_a_message_continues(serve, model, tools):
    server = serve()
    with (
        cut_after_the_call(server, model) as url,
        anthropic.Anthropic(base_url=url, api_key="none") as client,
    ):
        reply = client.beta.messages.create(
            model="scripted",
            max_tokens=1000,
            messages=[HI[0] | {"content": "Pay"}],
            mcp_servers=mcp_servers(tools),
        )
    assert [block.type for block in reply.content] == ["mcp_tool_use", "mcp_tool_result", "text"]
    assert (reply.content[-1].text, tools.calls) == ("It is paid.", PAID)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_retry_continues_on_another_replica_after_a_crash(serve, database, model, tools, keyed):
    model.go_on.set()
    dying, other = serve(database=database), serve(database=database)
    Crashes(dying, {"ada": (ev.CallReturned, False)})
    body = {"input": "Pay", "tools": [tools.spec], "user": "ada", "stream": True}
    key = {"idempotency-key": "one"} if keyed else {}
    dying.http.post("/v1/responses", json=body, headers=key)
    with ThreadPoolExecutor(1) as thread:
        retry = thread.submit(other.http.post, "/v1/responses", json=body, headers=RETRY | key)
        fence(dying)
    response = check_stream(events_of(retry.result().content))
    assert (response["status"], response["output"][1]["output"]) == ("completed", "paid 120")
    assert tools.calls == PAID and is_intact(other)


def test_a_call_whose_outcome_is_unknown_is_not_sent_again(serve, engine, tools):
    dying, other = serve(), serve()
    Crashes(dying, {"ada": (ev.Dispatched, True)})
    engine.says(call("pay", amount=120))
    body = {"input": "Pay", "tools": [tools.spec], "user": "ada"}
    dying.http.post("/v1/responses", json=body)
    engine.respond(lambda _: Reply("Please check."))
    fence(dying)
    _, ran, said = other.http.post("/v1/responses", json=body, headers=RETRY).json()["output"]
    assert "Outcome unknown" in ran["error"]["message"] and tools.calls == PAID
    assert said["content"][0]["text"] == "Please check."


@pytest.mark.parametrize("background", [False, True])
def test_a_retry_gets_the_reply_that_was_lost(serve, model, tools, background):
    model.go_on.set()
    server = serve()
    with Proxy(server.url) as proxy, sdk(proxy.url) as client:
        proxy.lose_reply_to = b"POST"
        response = client.responses.create(input="Pay", tools=[tools.spec], background=background)
    assert proxy.lost_replies == 1
    wait_until(lambda: server.client.responses.retrieve(response.id).status == "completed")
    assert (len(query(server, "SELECT id FROM responses")), tools.calls) == (1, PAID)


def test_a_continuation_that_is_cut_short_is_continued_in_its_turn(serve, engine, tools):
    server, hold = serve(), threading.Event()
    for script in (call("pay", amount=120), call("ping")):
        engine.says(script)
        engine.says("Never shown.", hold=hold)
    engine.says("Done.")
    with Proxy(server.url) as proxy, sdk(proxy.url) as client, ThreadPoolExecutor(1) as thread:
        asking = thread.submit(client.responses.create, input="Pay", tools=[tools.spec])
        for count in (2, 4):
            wait_until(lambda count=count: len(engine.requests) == count)
            proxy.cut()
        response = asking.result()
    hold.set()
    assert [item.output for item in response.output[1:3]] == ["paid 120", "pong"]
    assert (response.output_text, len(tools.calls)) == ("Done.", 2)


def test_the_same_request_runs_again_on_purpose_even_if_it_needs_a_retry(serve, model, tools):
    model.go_on.set()
    server = serve()
    body = {"input": "Pay", "tools": [tools.spec]}
    for headers in ({}, {"x-stainless-retry-count": "0"}, RETRY):
        assert server.http.post("/v1/responses", json=body, headers=headers).status_code == 200
    assert tools.calls == PAID * 3


def test_a_retry_after_an_error_runs_though_an_equal_request_came_before(
    serve, model, engine, tools
):
    model.go_on.set()
    server = serve(engine_retries=0)
    with sdk(server.url) as first, sdk(server.url) as second:
        first.responses.create(input="Pay", tools=[tools.spec])
        engine.fails(503)
        second.responses.create(input="Pay", tools=[tools.spec])
    assert tools.calls == PAID * 2


@pytest.mark.parametrize("proxied", [{"x-forwarded-for": "127.0.0.1"}, {"connection": ""}])
def test_behind_a_proxy_a_connection_proves_nothing(serve, model, tools, proxied):
    model.go_on.set()
    server = serve()
    body = {"input": "Pay", "tools": [tools.spec]}
    first = server.http.post("/v1/responses", json=body, headers=proxied)
    again = server.http.post("/v1/responses", json=body, headers=proxied | RETRY)
    assert (again.json(), tools.calls) == (first.json(), PAID)


def test_another_keys_retry_is_a_request_of_its_own(serve, model, tools):
    model.go_on.set()
    server = serve(allow_mcp=[tools.url])
    body, proxied = {"input": "Pay", "tools": [tools.spec]}, {"via": "1.1 balancer"}
    for key in (make_key(server, "acme"), make_key(server, "acme")):
        server.http.post("/v1/responses", json=body, headers=bearer(key) | proxied | RETRY)
    assert tools.calls == PAID * 2


def test_with_nothing_stored_a_retry_is_an_error_that_is_not_retried(serve, model, tools):
    server = serve()
    with (
        cut_after_the_call(server, model) as url,
        sdk(url) as client,
        pytest.raises(openai.ConflictError, match="already ran a tool") as refused,
    ):
        client.responses.create(input="Pay", tools=[tools.spec], store=False)
    assert refused.value.request.headers["x-stainless-retry-count"] == "1"
    assert tools.calls == PAID


def test_a_conversation_holds_a_continued_turn_once(serve, model, engine, tools):
    server = serve()
    conversation = server.client.conversations.create().id
    with cut_after_the_call(server, model) as url, sdk(url) as client:
        client.responses.create(input="Pay", tools=[tools.spec], conversation=conversation)
    assert engine.prompts[-1].count("paid 120") == 1
    items = server.client.conversations.items.list(conversation, order="asc").data
    assert [item.type for item in items] == ["message", "mcp_list_tools", "mcp_call", "message"]
    server.client.responses.create(input="Thanks", conversation=conversation)
    assert (engine.prompts[-1].count("paid 120"), tools.calls) == (1, PAID)
    assert is_intact(server)


def test_an_approval_that_is_retried_runs_once_and_is_answered(serve, model, tools):
    server = serve()
    offered = [tools.spec | {"require_approval": "always"}]
    asked = server.client.responses.create(input="Pay", tools=offered)
    yes = {"type": "mcp_approval_response", "approval_request_id": asked.output[-1].id}
    with cut_after_the_call(server, model) as url, sdk(url) as client:
        response = client.responses.create(
            input=[yes | {"approve": True}], previous_response_id=asked.id, tools=offered
        )
    assert (response.output[0].output, response.output_text) == ("paid 120", "It is paid.")
    assert tools.calls == PAID and is_intact(server)


def test_deleting_a_continuation_erases_the_attempt_before_it(serve, model, tools):
    server = serve()
    with cut_after_the_call(server, model) as url, sdk(url) as client:
        response = client.responses.create(input="Pay a-secret", tools=[tools.spec])
    server.client.responses.delete(response.id)
    assert b"a-secret" not in everything_stored(server)


@pytest.mark.parametrize("store", [True, False])
def test_a_retry_after_a_429_is_not_given_another_users_response(
    serve, model, tools, store, monkeypatch
):
    model.go_on.set()
    server = serve()
    capacity, body = server.services.capacity, {"input": "Pay", "tools": [tools.spec]}

    def full_this_once(_):
        monkeypatch.undo()
        raise Problem("Full.", status=429, retry_after=0)

    with sdk(server.url) as ada, sdk(server.url) as bob:
        hers = ada.responses.create(**body, store=store)
        monkeypatch.setattr(capacity, "check_place", full_this_once)
        his = bob.responses.with_raw_response.create(**body, store=store)
    assert (his.retries_taken, tools.calls) == (1, PAID * 2) and his.parse().id != hers.id


def test_a_retry_finds_an_attempt_that_has_committed_nothing_yet(
    serve, model, tools, sqlite_database, monkeypatch
):
    model.go_on.set()
    server, body = serve(), {"input": "Pay", "tools": [tools.spec]}
    searched, search = threading.Event(), Retries.earlier_attempt

    async def watched(retries, order):
        found = await search(retries, order)
        if order.attempt.retries:
            searched.set()
        return found

    monkeypatch.setattr(Retries, "earlier_attempt", watched)
    file = sqlite_database.removeprefix("sqlite:///")
    with closing(sqlite3.connect(file)) as lock, ThreadPoolExecutor(2) as threads:
        lock.execute("BEGIN IMMEDIATE")
        first = threads.submit(server.http.post, "/v1/responses", json=body)
        wait_until(lambda: server.runtime._worker.running)
        again = threads.submit(server.http.post, "/v1/responses", json=body, headers=RETRY)
        assert searched.wait(20)
        lock.rollback()
    assert (again.result().json(), tools.calls) == (first.result().json(), PAID)


def test_a_newer_equal_request_does_not_hide_one_whose_reply_was_lost(serve, engine, tools):
    server, body = serve(), {"input": "Pay", "tools": [tools.spec]}
    for script in (call("pay", amount=120), "Paid.", "Which account?"):
        engine.says(script)
    lost, _, again = (
        server.http.post("/v1/responses", json=body, headers={"via": "1.1 balancer"} | marks).json()
        for marks in ({}, {}, RETRY)
    )
    assert (again, tools.calls) == (lost, PAID)


def test_a_retry_continues_an_attempt_that_ran_for_long(serve, model, tools, monkeypatch):
    server, now = serve(), clock.now

    def cut_much_later():
        model.reporting.wait(20)
        monkeypatch.setattr(clock, "now", lambda: now() + 1_800_000)
        proxy.cut()

    with Proxy(server.url) as proxy, sdk(proxy.url) as client, ThreadPoolExecutor(1) as thread:
        thread.submit(cut_much_later)
        response = client.responses.create(input="Pay", tools=[tools.spec], timeout=None)
    assert (response.output_text, tools.calls) == ("It is paid.", PAID)


def test_a_retried_turn_without_tools_is_in_its_conversation_once(serve, engine):
    server, hold = serve(), threading.Event()
    conversation = server.client.conversations.create().id
    engine.says("Never shown.", hold=hold)
    engine.says("Done.")
    with Proxy(server.url) as proxy, sdk(proxy.url) as client, ThreadPoolExecutor(1) as thread:
        asking = thread.submit(client.responses.create, input="a-turn", conversation=conversation)
        wait_until(lambda: engine.requests)
        proxy.cut()
        assert asking.result().output_text == "Done."
    hold.set()
    assert engine.prompts[-1].count("a-turn") == 1 and is_intact(server)
    assert len(server.client.conversations.items.list(conversation).data) == 2


def test_the_retry_of_a_deleted_background_response_is_refused(serve, model, tools):
    server, proxied = serve(), {"via": "1.1 balancer"}
    body = {"input": "Pay", "tools": [tools.spec], "background": True}
    first = server.http.post("/v1/responses", json=body, headers=proxied).json()
    server.client.responses.delete(first["id"])
    assert server.http.post("/v1/responses", json=body, headers=proxied | RETRY).status_code == 409


def test_another_requests_refusal_on_its_connection_does_not_make_a_retry_run_again(
    serve, model, tools, monkeypatch
):
    model.go_on.set()
    server = serve()

    def full_this_once(_):
        monkeypatch.undo()
        raise Problem("Full.", status=429)

    def post(text, **headers):
        body = {"input": text, "tools": [tools.spec]}
        return server.http.post("/v1/responses", json=body, headers=headers)

    lost = post("Pay Ada", via="1.1 balancer")
    monkeypatch.setattr(server.services.capacity, "check_place", full_this_once)
    assert post("Pay Bob").status_code == 429
    assert (post("Pay Ada", **RETRY).json(), tools.calls) == (lost.json(), PAID)


def test_a_refusal_whose_retry_went_elsewhere_hides_no_later_attempt(
    serve, model, tools, monkeypatch
):
    model.go_on.set()
    server, other = serve(), serve()
    body = {"input": "Pay", "tools": [tools.spec]}

    def full_this_once(_):
        monkeypatch.undo()
        raise Problem("Full.", status=429)

    monkeypatch.setattr(server.services.capacity, "check_place", full_this_once)
    assert server.http.post("/v1/responses", json=body).status_code == 429
    lost = other.http.post("/v1/responses", json=body)
    again = server.http.post("/v1/responses", json=body, headers=RETRY)
    assert (again.json(), tools.calls) == (lost.json(), PAID)
