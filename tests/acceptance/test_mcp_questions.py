"""A tool's question pauses its call, and a task outlasts the process that began it."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import agents
import anyio
import openai
import pytest

from orchestrator import Agent, CallProgressed, Change, Deny, Guard, Log, MCPServer, Problem
from orchestrator.calls.mcp import relay
from orchestrator.calls.mcp.open_calls import OpenCalls
from orchestrator.concurrency.tasks import Tasks
from orchestrator.core import events as ev
from orchestrator.testing import CHATML
from tests.support.faults import final
from tests.support.mcp_asking import FORM, PAGE, STATE, AskingServer
from tests.support.processes import ServerProcess
from tests.support.server import Served, wait_until
from tests.support.storage import report_of
from tests.support.tenants import everything_stored
from tests.support.wire import call, prompt

ADA = {"name": "Ada", "seats": 2}


def screen(_context, *given):
    text = given[-1]
    if "forbidden" in text:
        return Deny("Not here.")
    return Change(text.replace("card-4111", "[card]"))


SCREEN = Guard(name="screen", input=screen, result=screen)


@pytest.fixture(scope="module")
def shops():
    with ExitStack() as stack:
        yield {kind: stack.enter_context(AskingServer(kind)) for kind in ("http", "session", "sse")}


@pytest.fixture
def stateless(shops):
    shops["http"].reset()
    return shops["http"]


@pytest.fixture(params=["http", "session"])
def shop(request, shops):
    shops[request.param].reset()
    return shops[request.param]


@pytest.fixture(scope="module")
def served(shared_engine, shops, tmp_path_factory):
    shared = {"scope": "tenant", "url": shops["sse"].url, "transport": "sse"}
    with Served(
        engine=shared_engine.url,
        chat_template=CHATML,
        database=f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db",
        guards=[f"{__name__}:SCREEN"],
        mcp_servers={
            "sse": shared,
            "http": {"url": shops["http"].url},
            "session": {"scope": "tenant", "url": shops["session"].url},
        },
    ) as server:
        yield server
        stored = everything_stored(server)
        assert [
            each for each in (STATE, "secret-task", "card-4111") if each.encode() in stored
        ] == []
        assert report_of(server).findings == []


@pytest.fixture
def client(served, engine):
    return openai.OpenAI(
        base_url=f"{served.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )


def ask(client, engine, tool, text=None, **fields):
    engine.says(text or call("book"))
    return client.responses.create(input="Go", tools=[tool], **fields)


def answer(client, asked, tool, values=None, approve=True, **fields):
    requests = [item for item in asked.output if item.type == "mcp_approval_request"]
    given = {"type": "mcp_approval_response", "approve": approve}
    given |= {"reason": json.dumps(values)} if values is not None else {}
    items = [given | {"approval_request_id": item.id} for item in requests]
    return client.responses.create(
        input=items, previous_response_id=asked.id, tools=[tool], **fields
    )


def question_of(response):
    assert (response.ended_by, response.output[-1].name) == ("approval", "elicitation/create")
    return json.loads(response.output[-1].arguments)


def test_a_form_is_checked_and_then_answered_once_however_often_it_is_sent(client, engine, shop):
    asked = ask(client, engine, shop.spec)
    message = "Who is the window table for?"
    assert question_of(asked) == {"tool": "book", "message": message, "schema": FORM}
    for wrong in ({}, {"name": 1}, {"name": "Ada", "seats": 0}, {"name": "Ada", "x": 1}, [1]):
        with pytest.raises(openai.BadRequestError, match="does not fit its form"):
            answer(client, asked, shop.spec, wrong)
    for _ in range(3):
        engine.says("Booked.")
    with ThreadPoolExecutor(3) as threads:
        replies = list(
            threads.map(lambda _: answer(client, asked, shop.spec, {"name": "Ada"}), range(3))
        )
    assert {reply.output[0].output for reply in replies} == {f"window: {json.dumps(ADA)}"}
    assert shop.done == [("window", ADA)]
    assert prompt(engine).count("window: {") == 1 and "Who is" not in prompt(engine)
    assert "was lost" not in prompt(engine)


def test_to_approve_a_form_does_not_accept_its_defaults(client, engine, shop):
    asked = ask(client, engine, shop.spec, call("clear_tables"))
    with pytest.raises(openai.BadRequestError, match="approving it does not fill it in"):
        answer(client, asked, shop.spec)
    assert shop.done == []
    engine.says("Cleared.")
    answer(client, asked, shop.spec, {})
    assert shop.done == [("clear", {"sure": True})]


@pytest.mark.parametrize(("approve", "told"), [(True, "null"), (False, "decline")])
def test_a_page_is_accepted_or_declined(client, engine, shop, approve, told):
    asked = ask(client, engine, shop.spec, call("checkout"))
    assert question_of(asked) == {"tool": "checkout", "message": "Pay here", "url": PAGE}
    engine.says("Fine.")
    assert answer(client, asked, shop.spec, approve=approve).output[0].output == f"checkout: {told}"


def test_a_call_that_is_refused_until_a_page_is_visited_is_then_sent_again(client, engine, shops):
    spec = shops["session"].spec
    asked = ask(client, engine, spec, call("members_only", visitor="ada"))
    assert question_of(asked)["url"] == PAGE
    engine.says("Fine.")
    assert answer(client, asked, spec).output[0].output == "welcome"


def test_an_expired_state_leads_to_a_fresh_question(client, engine, stateless):
    first = ask(client, engine, stateless.spec)
    stateless.forgets_states = True
    second = answer(client, first, stateless.spec, ADA)
    assert question_of(second) == question_of(first) and stateless.done == []
    engine.says("Booked.")
    assert answer(client, second, stateless.spec, ADA).output_text == "Booked."
    assert stateless.done == [("window", ADA)]


def test_a_declined_call_does_not_begin_again_when_its_state_has_expired(client, engine, stateless):
    asked = ask(client, engine, stateless.spec)
    stateless.forgets_states = True
    engine.says("Sorry.")
    assert answer(client, asked, stateless.spec, approve=False).output_text == "Sorry."
    assert len(stateless.calls) == 1


def test_a_response_that_cannot_pause_declines_and_tells_the_model(client, engine, shop):
    engine.says(call("book"))
    engine.says("Sorry.")
    done = client.responses.create(input="Go", tools=[shop.spec], store=False)
    assert (done.output[1].output, done.output_text) == ("window: decline", "Sorry.")
    assert "never saw it" in prompt(engine)


def test_questions_and_answers_pass_the_guards(client, engine, shop):
    engine.calls("book", table="forbidden")
    engine.says("Sorry.")
    done = client.responses.create(input="Go", tools=[shop.spec])
    assert done.ended_by == "answer" and "the guard 'screen' denied it" in prompt(engine)
    asked = ask(client, engine, shop.spec)
    with pytest.raises(openai.BadRequestError, match="'screen' denied"):
        answer(client, asked, shop.spec, {"name": "forbidden"})
    engine.says("Booked.")
    answer(client, asked, shop.spec, {"name": "Ada card-4111"})
    assert shop.done == [("window", {"name": "Ada [card]", "seats": 2})]


def configured(label):
    return {"type": "mcp", "server_label": label, "require_approval": "never"}


@pytest.mark.parametrize("label", ["session", "sse"])
def test_a_question_on_a_shared_connection_reaches_only_its_own_user(client, engine, shops, label):
    shops[label].reset()
    tool = configured(label)
    adas = ask(client, engine, tool, call("book", table="ada"), user="ada")
    engine.calls("book", table="bob")
    engine.says("Sorry.")
    bobs = client.responses.create(input="Go", tools=[tool], user="bob")
    if label == "session":  # the reply that carries a question shows whose it is
        assert "bob table" in question_of(bobs)["message"]
    else:
        assert bobs.output[1].output == "bob: decline" and "never saw it" in prompt(engine)
        engine.says("Booked.")
    done = answer(client, adas, tool, ADA, user="ada")
    assert done.output[0].output.startswith("ada: {") and shops[label].done == [("ada", ADA)]
    if label == "session":
        engine.says("Fine.")
        answer(client, bobs, tool, approve=False, user="bob")


@pytest.mark.parametrize("label", ["http", "session", "sse"])
def test_a_resources_question_reaches_only_its_reader(client, engine, shops, label):
    shops[label].reset()
    tool = configured(label)
    bobs = ask(client, engine, tool, call("book", table="bob"), user="bob")
    engine.calls("find_menu")
    engine.calls("read_linked_resource", uri="shop://menu/ada")
    engine.says("Fine.")
    adas = client.responses.create(input="Go", tools=[tool], user="ada")
    if label != "sse":
        assert question_of(adas)["message"] == "Which diet has ada?"
        adas = answer(client, adas, tool, approve=False, user="ada")
    assert adas.output[-2].output == "menu: decline"
    engine.says("Booked.")
    assert answer(client, bobs, tool, ADA, user="bob").output_text == "Booked."


@pytest.mark.parametrize("kind", ["http", "session", "sse"])
def test_the_questions_of_one_batch_are_asked_together(client, engine, shops, kind):
    shop = shops[kind]
    shop.reset()
    batch = call("book", table="a") + call("ping") + call("book", table="b")
    asked = ask(client, engine, shop.spec, batch)
    assert [item.status for item in asked.output[1:4]] == ["calling", "completed", "calling"]
    engine.says("Booked.")
    done = answer(client, asked, shop.spec, ADA)
    assert [item.output[:2] for item in done.output[:2]] == ["a:", "b:"]
    assert sorted(shop.done) == [("a", ADA), ("b", ADA)]


@pytest.mark.anyio
async def test_a_task_that_asks_between_polls_does_not_ask_the_user_of_another_call():
    calls = OpenCalls(hold_seconds=60)
    related = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": "adas"}}}
    async with anyio.create_task_group() as group:
        bobs = await calls.send(Tasks(group), "bob", partial(calls.answer, 1, related))
        group.cancel_scope.cancel()
    assert bobs == {"action": "decline"}


def test_the_messages_api_declines_a_question(served, engine, shop):
    engine.calls("book")
    engine.says("Sorry.")
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 100}
    body["mcp_servers"] = [{"type": "url", "name": "shop", "url": shop.url}]
    reply = served.http.post("/v1/messages", json=body).json()
    assert reply["content"][-1]["text"] == "Sorry."
    assert "window: decline" in prompt(engine) and "never saw it" in prompt(engine)


@pytest.mark.anyio
async def test_openai_agents_accepts_a_page_and_sends_a_form_as_input(served, engine, stateless):
    async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="none") as sdk:
        model = agents.OpenAIResponsesModel("scripted", sdk)
        agrees = agents.HostedMCPTool(stateless.spec, lambda _: {"approve": True})
        engine.calls("checkout")
        engine.says("Paid.")
        paid = await agents.Runner.run(agents.Agent("a", model=model, tools=[agrees]), "Go")
        agent = agents.Agent("a", model=model, tools=[agents.HostedMCPTool(stateless.spec)])
        engine.calls("book")
        engine.says("Booked.")
        asked = await agents.Runner.run(agent, "Go")
        item = {"type": "mcp_approval_response", "approve": True, "reason": json.dumps(ADA)}
        item["approval_request_id"] = asked.interruptions[0].raw_item.id
        booked = await agents.Runner.run(agent, [*asked.to_input_list(), item])
    assert (paid.final_output, booked.final_output) == ("Paid.", "Booked.")
    assert stateless.done == [("checkout", None), ("window", ADA)]


def test_a_retry_waits_for_the_task_that_its_first_attempt_began(serve, engine, stateless):
    body = {"input": "Go", "tools": [stateless.spec]}
    first = serve(drain_seconds=0.01)
    engine.calls("report")
    with ThreadPoolExecutor(1) as threads:
        send = partial(first.http.post, "/v1/responses", json=body)
        threads.submit(send, headers={"x-stainless-retry-count": "0"})
        wait_until(lambda: stateless.tasks and stateless.tasks[0]["polls"])
        first.stop()
    stateless.release.set()
    engine.says("Done.")
    second = serve()
    done = second.http.post("/v1/responses", json=body, headers={"x-stainless-retry-count": "1"})
    assert (done.json()["output"][1]["output"], len(stateless.tasks)) == ("the report", 1)
    assert stateless.tasks[0]["told"] == [] and report_of(second).findings == []


@pytest.mark.opt_in
def test_a_null_argument_reaches_a_program_that_asks(serve, engine):
    program = {"command": sys.executable, "args": ["-m", "tests.support.mcp_asking"]}
    program |= {"cwd": Path(__file__).parents[2], "protocol": "2025-11-25"}
    client = serve(mcp_servers={"shop": program}).client
    asked = ask(client, engine, configured("shop"), call("book", table=None))
    assert "the None table" in question_of(asked)["message"]


@pytest.fixture(params=["sqlite", "postgres"])
def replicas(request, serve):
    database = request.getfixturevalue(f"{request.param}_database")
    return [serve(database=database) for _ in range(2)]


def test_an_open_call_gets_its_answers_from_another_replica_once(replicas, engine, shops):
    first, second = replicas
    shop = shops["session"]
    shop.reset()
    asked = ask(first.client, engine, shop.spec, call("book_and_wait"))
    asked = answer(second.client, asked, shop.spec, ADA)
    assert question_of(asked)["message"] == "Who comes next?"
    engine.says("Booked.")
    engine.says("Booked.")
    for replica in (second, first):
        assert answer(replica.client, asked, shop.spec, ADA).output[0].output.startswith("next: {")
    assert (len(shop.calls), shop.done) == (1, [("first", ADA), ("next", ADA)])
    assert report_of(second).findings == []


def test_a_cancel_on_another_replica_reaches_an_open_call(serve, engine, shops):
    first = serve()
    second = serve(database=first.settings.database).client
    shop = shops["session"]
    shop.reset()
    second.responses.cancel(ask(first.client, engine, shop.spec).id)
    wait_until(lambda: shop.refused == ["window"])
    asked = ask(first.client, engine, shop.spec, call("book_and_wait"))
    asked = answer(second, asked, shop.spec, ADA)
    running = answer(second, asked, shop.spec, {"name": "late"}, background=True)
    wait_until(lambda: len(shop.done) == 2)
    assert "may have run" in str(second.responses.cancel(running.id).output[0].error)
    wait_until(lambda: shop.refused == ["window", "cancelled"])


def test_after_a_kill_an_open_call_has_an_unknown_outcome_and_is_not_sent_again(
    serve, engine, shops, postgres_database, tmp_path, monkeypatch
):
    monkeypatch.setattr(relay, "TAKING_SECONDS", 0.5)
    shop = shops["session"]
    shop.reset()
    settings = {"engine": engine.url, "mode": "chat", "database": postgres_database}
    with ServerProcess(tmp_path / "server.log", **settings) as doomed:
        asked = ask(doomed.ready().client, engine, shop.spec)
        doomed.kill()
    successor = serve(**settings)
    for _ in range(2):
        engine.says("Unsure.")
        done = answer(successor.client, asked, shop.spec, ADA)
        assert "may have run" in str(done.output[0].error)
    assert (len(shop.calls), shop.done) == (1, [])
    assert report_of(successor).findings == []


@pytest.mark.parametrize("where", ["in its process", "after a restart", "with its conversation"])
def test_erasing_a_paused_response_cancels_its_task(serve, engine, stateless, where):
    server = serve()
    spec = stateless.spec | ({"authorization": "the-token"} if where == "in its process" else {})
    talk = server.client.conversations.create().id
    asked = ask(server.client, engine, spec, call("report", asks=True), conversation=talk)
    if where == "after a restart":
        server.stop()
        server = serve()
    if where == "with its conversation":
        server.client.conversations.delete(talk)
    else:
        server.client.responses.delete(asked.id)
    assert stateless.tasks[0]["told"] == ["tasks/cancel"]
    assert ("authorization" in stateless.headers) == ("authorization" in spec)


def test_a_task_that_was_resumed_is_not_cancelled_with_the_response_that_paused(
    served, engine, stateless
):
    asked = ask(served.client, engine, stateless.spec, call("report", asks=True))
    running = answer(served.client, asked, stateless.spec, ADA, background=True)
    wait_until(lambda: stateless.tasks[0]["told"])
    served.client.responses.cancel(asked.id)
    engine.says("Done.")
    stateless.release.set()
    assert final(served, running.id)["output"][0]["output"] == "the report"
    assert "tasks/cancel" not in stateless.tasks[0]["told"]


def test_erasing_a_paused_response_declines_its_open_question(client, engine, shops):
    shop = shops["sse"]
    shop.reset()
    client.responses.delete(ask(client, engine, configured("sse"), user="ada").id)
    assert shop.refused == ["window"]
    client.responses.delete(ask(client, engine, configured("sse"), user="bob").id)
    assert shop.refused == ["window", "window"]


def test_a_task_is_polled_through_faults_and_may_ask(client, engine, stateless):
    stateless.failing_polls = 2
    asked = ask(client, engine, stateless.spec, call("report", asks=True))
    assert question_of(asked)["message"] == "Whose report?"
    stateless.release.set()
    engine.says("Done.")
    assert answer(client, asked, stateless.spec, ADA).output[0].output == "the report"
    assert [task["told"] for task in stateless.tasks] == [
        [{"q": {"action": "accept", "content": ADA}}]
    ]


def begin_task(client, engine, shop):
    begun = ask(client, engine, shop.spec, call("report"), background=True)
    wait_until(lambda: shop.tasks and shop.tasks[0]["polls"])
    return begun.id


def test_cancelling_a_response_cancels_its_task(served, engine, stateless):
    served.client.responses.cancel(begin_task(served.client, engine, stateless))
    assert stateless.tasks[0]["told"] == ["tasks/cancel"]


def test_a_tasks_status_is_logged_as_its_progress_once(served, engine, stateless):
    begun = begin_task(served.client, engine, stateless)
    wait_until(lambda: stateless.tasks[0]["polls"] > 8)
    engine.says("Done.")
    stateless.release.set()
    final(served, begun)
    reports = [each for each in served.events(begun) if type(each) is ev.ProgressReported]
    assert [each.content for each in reports] == [ev.Progress()]  # a guard keeps its text out


@pytest.mark.anyio
async def test_the_sdk_streams_a_tasks_status(engine, stateless, sqlite_database):
    here = {"engine": engine.url, "chat_template": CHATML, "database": sqlite_database}
    engine.calls("report")
    engine.says("Done.")
    told = []
    async for event in Agent(tools=[MCPServer(stateless.url)], **here).stream("Go"):
        if isinstance(event, CallProgressed):
            told.append(event.progress.message)
            stateless.release.set()
    assert told == ["Adding up"]


def test_a_call_that_timed_out_does_not_go_on_blocking_other_users_questions(serve, engine, shops):
    shop = shops["sse"]
    shop.reset()
    shared = {"scope": "tenant", "url": shop.url, "timeout_seconds": 1}
    client = serve(mcp_servers={"sse": shared}).client
    tool = configured("sse")

    def time_out():
        engine.calls("wait")
        engine.says("Too slow.")
        slow = client.responses.create(input="Go", tools=[tool], user="bob")
        assert "may have run" in str(slow.output[1].error)

    time_out()
    engine.calls("book")  # until this call, nothing shows that the server asks questions
    asked = ask(client, engine, tool, user="ada")
    assert "Call the tool again" in prompt(engine) and question_of(asked)
    engine.says("Booked.")
    answer(client, asked, tool, ADA, user="ada")
    time_out()
    asked = ask(client, engine, tool, user="ada")
    engine.says("Booked.")
    answer(client, asked, tool, ADA, user="ada")
    assert shop.done == [("window", ADA)] * 2


def test_a_task_that_its_server_has_forgotten_has_an_unknown_outcome(served, engine, stateless):
    begun = begin_task(served.client, engine, stateless)
    engine.says("Unsure.")
    stateless.tasks.clear()
    assert "may have run" in str(final(served, begun)["output"][1]["error"])


def test_a_shutdown_hands_a_task_over_without_waiting_for_it(serve, engine, stateless):
    first = serve(drain_seconds=600)
    begun = begin_task(first.client, engine, stateless)
    first.stop()
    stateless.release.set()
    engine.says("Done.")
    assert final(serve(), begun)["output"][1]["output"] == "the report"
    assert [task["told"] for task in stateless.tasks] == [[]]


def test_the_audit_page_is_given_the_question_and_its_answer(served, client, engine, stateless):
    asked = ask(client, engine, stateless.spec)
    engine.says("Booked.")
    done = answer(client, asked, stateless.spec, {"name": "Grace"})
    shown = served.http.get(f"/v1/audit/sessions/{done.id}").text
    assert "Who is the window table for?" in shown
    assert re.search(rf"Approve {asked.output[-1].id}: \S+ \S+Grace", shown)


def test_a_task_past_its_limit_is_cancelled(serve, engine, stateless):
    engine.calls("report")
    engine.says("Too slow.")
    done = serve(mcp_task_seconds=0.1).client.responses.create(input="Go", tools=[stateless.spec])
    assert "did not end within" in str(done.output[1].error)
    assert stateless.tasks[0]["told"] == ["tasks/cancel"]


def test_after_a_kill_a_question_and_tasks_each_end_with_the_tool_run_once(
    serve, engine, stateless, postgres_database, tmp_path
):
    settings = {"engine": engine.url, "mode": "chat", "database": postgres_database}
    doomed = ServerProcess(tmp_path / "server.log", lease_seconds=1, **settings).start().ready()
    spec = stateless.spec
    try:
        asked = ask(doomed.client, engine, spec)
        background = begin_task(doomed.client, engine, stateless)
        stream = ask(doomed.client, engine, spec, call("report"), stream=True)
        foreground = next(stream).response.id
        successor = serve(lease_seconds=1, **settings)
        for each in (background, foreground):
            wait_until(lambda: ev.CallCheckpointed in map(type, successor.events(each)))  # noqa: B023
    finally:
        doomed.kill()
    stream.close()
    for _ in range(3):
        engine.says("Done.")
    stateless.release.set()
    assert final(successor, background)["output"][1]["output"] == "the report"
    assert final(successor, foreground)["output"][1]["status"] == "calling"
    client = successor.client
    carried_on = client.responses.create(input=[], previous_response_id=foreground, tools=[spec])
    assert carried_on.output[0].output == "the report"
    assert answer(client, asked, spec, ADA).output_text == "Done."
    assert (len(stateless.tasks), stateless.done) == (2, [("window", ADA)])
    assert report_of(successor).findings == []


@pytest.fixture(params=["here", "on a server"])
def where(request, served, engine, sqlite_database):
    if request.param == "here":
        return {"engine": engine.url, "chat_template": CHATML, "database": sqlite_database}
    return {"server": served.url}


@pytest.mark.anyio
async def test_the_sdk_pauses_for_a_sub_agents_question_and_approve_does_not_answer_it(
    where, engine, shop
):
    clerk = Agent(tools=[MCPServer(shop.url, label="shop")], **where)
    async with Agent(tools=[clerk.as_tool("clerk", "")], approve=lambda _: True, **where) as lead:
        engine.calls("clerk", input="Book")
        engine.calls("book")
        paused = await lead.run("Go", user="eve")
        [question] = paused.questions
        assert (question.server, question.tool, question.schema) == ("shop", "book", FORM)
        log = Log(server=where["server"]) if "server" in where else Log(where["database"])
        assert [run.questions for run in await log.waiting(user="eve")] == [[question]]
        with pytest.raises(Problem, match="answer= takes"):
            await lead.resume(paused.id, approve=True)
        with pytest.raises(Problem, match="does not fit"):
            await lead.resume(paused.id, answer={"seats": 1})
        engine.says("Booked.")
        engine.says("Done.")
        assert (await lead.resume(paused.id, answer={"name": "Ada"})).text == "Done."
        with pytest.raises(Problem, match="already answered otherwise"):
            await lead.resume(paused.id, answer={"name": "Bob"})
    assert shop.done == [("window", ADA)]


@pytest.mark.anyio
async def test_a_run_is_cancelled_while_its_tool_and_its_task_ask(where, engine, stateless):
    async with Agent(tools=[MCPServer(stateless.url)], **where) as agent:
        engine.says(call("book") + call("report", asks=True))
        paused = await agent.run("Go")
        cancelled = await agent.cancel(paused.id)
    assert (cancelled.status, cancelled.questions, stateless.done) == ("cancelled", [], [])
    book, report = cancelled.calls
    assert "Not run" in book.error and "may have run" in report.error
    assert set(stateless.tasks[0]["told"]) == {"tasks/cancel"}


@pytest.mark.anyio
async def test_cancelling_a_run_declines_the_question_of_an_open_call(where, engine, shops):
    shop = shops["session"]
    shop.reset()
    async with Agent(tools=[MCPServer(shop.url)], **where) as agent:
        engine.calls("book")
        cancelled = await agent.cancel((await agent.run("Go")).id)
        assert shop.refused == ["window"] and "may have run" in cancelled.calls[0].error


@pytest.mark.anyio
async def test_cancelling_a_run_cancels_its_sub_agents_task(where, engine, stateless):
    clerk = Agent(tools=[MCPServer(stateless.url)], **where)
    lead = Agent(tools=[clerk.as_tool("clerk", "")], **where)
    engine.calls("clerk", input="Report")
    engine.calls("report", asks=True)
    await lead.cancel((await lead.run("Go")).id)
    assert stateless.tasks[0]["told"] == ["tasks/cancel"]


@pytest.mark.anyio
async def test_the_sdks_callback_answers(where, engine, shop):
    agent = Agent(tools=[MCPServer(shop.url)], answer=lambda asked: {"name": asked.tool}, **where)
    engine.calls("book")
    engine.says("Done.")
    result = await agent.run("Go")
    assert [each.status for each in result.calls] == ["completed"]
    assert shop.done == [("window", {"name": "book", "seats": 2})]


PROGRAM = """
import json, sys
from orchestrator import Agent, MCPServer
agent = Agent(tools=[MCPServer(sys.argv[1], label="shop")], **json.loads(sys.argv[2]))
print(agent.run_sync("Go", key="report").calls[-1].output)
"""


@pytest.mark.opt_in
def test_a_program_that_is_killed_in_a_task_gets_its_result_when_it_runs_again(
    where, engine, stateless
):
    where = where if "server" in where else where | {"lease_seconds": 1, "mode": "chat"}
    where.pop("chat_template", None)
    command = [sys.executable, "-c", PROGRAM, stateless.url, json.dumps(where)]
    engine.calls("report")
    engine.says("Done.")
    with subprocess.Popen(command) as doomed:
        try:
            wait_until(lambda: stateless.tasks and stateless.tasks[0]["polls"] > 10, 90)
        finally:
            doomed.kill()
    stateless.release.set()
    assert subprocess.check_output(command, text=True, timeout=90) == "the report\n"
    assert len(stateless.tasks) == 1
