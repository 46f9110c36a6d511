"""A fork repeats no effect, and leaves its session as it was."""

import asyncio
import json

import pytest
from starlette.testclient import TestClient

from orchestrator import Agent, App, Change, Guard, Log, MCPServer, Tool
from orchestrator.log.retention import Retention
from orchestrator.testing import Reply, ScriptedEngine, tool_call
from tests.support.auditing import SECRET, command
from tests.support.storage import days_ago
from tests.support.tenants import bearer, make_key

MASK = Guard(answer=lambda ctx, text: Change(text.replace("4111", "****")), name="mask")


def fork(http, original, key=None, **body):
    headers = bearer(key) if key else None
    return http.post(f"/v1/audit/sessions/{original}/rerun", json=body, headers=headers).json()


def ask(http, input, **body):
    return http.post("/v1/responses", json={"input": input, **body}).json()["id"]


def verdicts(ran):
    return [turn["verdict"] for each in json.loads(ran.out)["sessions"] for turn in each["turns"]]


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "Paid back."

    return refund


@pytest.fixture
def agent(engine, sqlite_database):
    def make(url=engine.url, **given):
        return Agent(url, mode="chat", database=sqlite_database, secret=SECRET, **given)

    return make


def test_a_served_agent_is_run_with_its_guards_and_without_its_functions(
    engine, sqlite_database, refund, refunds
):
    billing = Agent(name="billing", instructions=lambda ctx: f"Bill {ctx.user}.", tools=[refund])
    support = Agent(name="triage", instructions="Sort.", handoffs=[billing], guards=[MASK])
    app = App(engine.url, database=sqlite_database, mode="chat", agents={"support": support})

    def script(amount):
        engine.reset()
        engine.calls("transfer_to_billing")
        engine.calls("refund", amount=amount)
        engine.says("Sent to 4111.")

    def systems():
        return [request["messages"][0]["content"] for request in engine.requests[:2]]

    with TestClient(app, base_url="http://localhost") as http:
        engine.says("No.")
        plain = ask(http, "Refund me.")
        script(9)
        assert fork(http, plain, model="support")["verdict"] == "calls"
        assert refunds == []

        script(5)
        served = ask(http, "Refund me.", model="support", user="ada", instructions="Be brief.")
        script(5)
        again = fork(http, served, instructions="Route.", model="scripted")
        assert (again["verdict"], again["fork_did"]["answer"]) == ("same", "Sent to ****.")
        assert systems() == ["Route.\n\nBe brief.", "Bill ada.\n\nBe brief."]
        assert "error" in fork(http, served, instructions="Pay all.", live_tools=True)
        script(6)
        fork(http, served, live_tools=True)
    assert refunds == [5, 6]


def test_an_agent_on_a_server_is_run_there(serve, database, engine, tools, refund, refunds):
    server = serve(database=database, mode="chat", mcp_servers={"shop": {"url": tools.url}})
    billing = Agent(server=server.url, name="billing", tools=[refund, MCPServer(label="shop")])

    def script(amount):
        engine.calls("transfer_to_billing")
        engine.calls("refund", amount=amount)
        engine.calls("pay", amount=amount)
        engine.says("Sent to 4111.")

    with Agent(server=server.url, name="triage", handoffs=[billing], guards=[MASK]) as agent:
        script(5)
        first = agent.run_sync("Refund me.", user="ada")
        engine.says("Welcome.")
        agent.run_sync("Thanks.", session=first.id, user="ada")
        for amount, verdict in ((5, "same"), (6, "calls")):
            script(amount)
            engine.says("Welcome.")
            [session] = agent.rerun_sync(agent="billing").sessions
            assert [turn.verdict for turn in session.turns] == [verdict, "same"]
    assert (refunds, tools.calls) == ([5], [("pay", {"amount": 5})])


def test_a_call_that_a_function_asked_about_is_asked_about_again(
    agent, engine, sqlite_database, refund, refunds
):
    careful = Tool(refund, needs_approval=lambda ctx, call: call.arguments["amount"] > 1)
    for _ in range(2):
        engine.calls("refund", amount=5)
        engine.says("Done.")
    asyncio.run(agent(tools=[careful], approve=lambda call: True).run("Refund me."))
    model = ["--engine", engine.url, "--mode", "chat"]
    ran = command("rerun", *model, "--json", database=sqlite_database)
    assert (verdicts(ran), refunds) == (["same", "same"], [5])


async def test_a_sub_agent_that_waits_is_left_waiting(
    agent, engine, sqlite_database, refund, refunds
):
    clerk = Agent(name="clerk", tools=[Tool(refund, needs_approval=True)])
    boss = agent(name="boss", tools=[clerk.as_tool("ask", "Ask the clerk.")])
    engine.calls("ask", input="Refund.")
    engine.calls("refund", amount=5)
    paused = await boss.run("Go.")
    engine.calls("ask", input="Refund.")
    assert (await boss.rerun(live_tools=True)).totals["same"] == 1
    assert (refunds, len(await Log(sqlite_database).waiting())) == ([], 1)

    engine.says("Refunded.")
    engine.says("All done.")
    assert (await boss.resume(paused.id, approve=True)).text == "All done."
    engine.calls("ask", input="Refund.")
    engine.says("Another end.")
    [session] = (await boss.rerun(live_tools=True)).sessions
    assert [turn.verdict for turn in session.turns] == ["same", "answer"]
    assert (await boss.resume(paused.id)).text == "All done." and refunds == [5]


async def test_a_resumed_run_does_not_go_on_into_a_fork(agent, engine, refund):
    careful = agent(tools=[Tool(refund, needs_approval=True)])
    for text in ("The real end.", "The fork's end."):
        engine.calls("refund", amount=5)
        engine.says(text)
    paused = await careful.run("Refund me.")
    await careful.resume(paused.id, approve=False)
    assert (await careful.rerun()).totals["answer"] == 1
    assert (await careful.resume(paused.id)).text == "The real end."


def test_a_run_that_needed_summaries_gets_them_again(agent, sqlite_database):
    steps = []

    def read(page: int) -> str:
        return "lorem ipsum " * 900

    def respond(body):
        if "Summarise the conversation" in str(body):
            return Reply("They read pages.")
        steps.append(len(steps) % 7)
        return Reply("Read." if steps[-1] == 6 else tool_call("read", page=steps[-1]))

    with ScriptedEngine(context_length=12_000) as small:
        small.respond(respond)
        asyncio.run(agent(small.url, tools=[read]).run("Read six pages."))
        asked = len(small.requests)
        model = ["--engine", small.url, "--mode", "chat"]
        ran = command("rerun", *model, "--json", database=sqlite_database)
        assert "They read pages." in str(small.requests[asked:])
    assert verdicts(ran) == ["same"]
    lines = command("export", "--format", "messages", database=sqlite_database).out.splitlines()
    messages = [message for line in lines for message in json.loads(line)["messages"]]
    taught = [each for each in messages if each["role"] == "assistant" and "weight" not in each]
    assert len(lines) > 1 and len(taught) == 7


def test_a_fork_is_not_counted_against_the_user_whom_its_guards_see(serve, engine):
    seen = []
    guard = Guard(answer=lambda ctx, text: seen.append(ctx.user))
    server = serve(quotas={"user": {"rpm": 2}}, guards=[guard])
    engine.respond(lambda body: Reply("Hi."))
    original = ask(server.http, "Hello", user="ada")
    assert [fork(server.http, original)["verdict"] for _ in range(2)] == ["same"] * 2
    assert server.client.responses.create(input="Again", user="ada").output_text == "Hi."
    assert seen == ["ada"] * 4


def test_the_turns_of_a_session_are_not_read_again_for_each_fork(serve, engine, monkeypatch):
    server = serve()
    engine.respond(lambda body: Reply("Hi."))
    turns = [ask(server.http, "Hello")]
    for _ in range(11):
        turns.append(ask(server.http, "Go on", previous_response_id=turns[-1]))
    reader = type(server.services.reader)
    load = reader.load_portions
    read = []

    def noting(self, keys, **given):
        read.extend(keys)
        return load(self, keys, **given)

    monkeypatch.setattr(reader, "load_portions", noting)
    assert {fork(server.http, key)["verdict"] for key in turns} == {"same"}
    assert 0 < len(read) < 2 * len(turns)


def test_a_resent_history_follows_the_original_and_not_its_fork(serve, engine):
    engine.respond(lambda _: Reply("Hello."))
    server = serve()
    original = ask(server.http, "Hi")
    assert fork(server.http, original)["verdict"] == "same"
    turns = [("user", "Hi"), ("assistant", "Hello."), ("user", "And?")]
    later = ask(server.http, [{"role": role, "content": text} for role, text in turns])
    assert server.events(later)[0].follows == original


def test_a_fork_keeps_to_its_keys_models_after_a_handoff(serve, engine):
    model = {"engine": engine.url, "engine_model": "scripted", "mode": "chat"}
    server = serve(models={"small": model, "large": model})
    given = {"server": server.url, "api_key": make_key(server, "lab")}
    team = Agent(name="a", model="small", handoffs=[Agent(name="b", model="large")], **given)
    engine.calls("transfer_to_b")
    engine.says("Hi.")
    engine.calls("transfer_to_b")
    original = asyncio.run(team.run("Hello")).id
    found = fork(server.http, original, make_key(server, "lab", models=("small",)))
    assert (found["verdict"], len(engine.requests)) == ("failed", 3)


def test_a_fork_neither_outlives_nor_prolongs_what_it_copied(serve, database, engine):
    server = serve(database=database)
    http = server.http
    engine.respond(lambda body: Reply("Hi."))

    def is_kept(key):
        return http.get(f"/v1/responses/{key}").is_success

    talk = server.client.conversations.create().id
    secret = ask(http, "A secret", conversation=talk)
    copy = fork(http, ask(http, "Go on", conversation=talk))["fork"]
    http.delete(f"/v1/responses/{secret}")
    assert not is_kept(copy)

    with days_ago(40):
        old = [ask(http, "Old")]
        old.append(ask(http, "Older", previous_response_id=old[0]))
    forks = [fork(http, key)["fork"] for key in old]
    server.call(Retention(server.services.store, 30).prune())
    assert not any(map(is_kept, [*old, *forks]))


def test_a_forks_dataset_has_no_refused_call_of_its_history(serve, engine, tools):
    http = serve(mode="chat").http
    talk = http.post("/v1/conversations", json={}).json()["id"]
    engine.calls("no_such_tool")
    for text in ("Sorry.", "Old.", "New."):
        engine.says(text)
    ask(http, "Hello", conversation=talk, tools=[tools.spec])
    fork(http, ask(http, "Go on", conversation=talk))
    example = http.get("/v1/audit/dataset", params={"forks": True}).json()
    assert [each["content"] for each in example["messages"]] == ["Hello", "Sorry.", "Go on", "New."]
