"""`Agent(server=...)`: each scenario has the same events and results here and on a real server."""

import asyncio
import json
import random
import re
from base64 import b64encode
from contextlib import aclosing, suppress
from functools import partial

import aiohttp
import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel, field_validator
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator import (
    Agent,
    App,
    Ask,
    Change,
    Context,
    Deny,
    File,
    Guard,
    Log,
    MCPServer,
    Problem,
    Tool,
    ToolError,
)
from orchestrator.safety import documents
from orchestrator.telemetry import tracing
from orchestrator.testing import Reply, scripted
from tests.support.asgi import serving
from tests.support.cuttable import Cuttable
from tests.support.mcp_server import PNG
from tests.support.pdf import pdf
from tests.support.processes import ServerProcess
from tests.support.programs import Programs
from tests.support.server import Served, wait_until
from tests.support.tenants import bearer, make_key
from tests.support.wire import call

SETTINGS = {"mode": "chat", "images": True}


@pytest.fixture(scope="module")
def remote(shared_engine, shared_tools, tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('remote')}/log.db"
    with Served(
        engine=shared_engine.url,
        database=database,
        mcp_servers={"ours": {"url": shared_tools.url}},
        lease_seconds=1,
        max_result_bytes=5000,
        **SETTINGS,
    ) as server:
        server.key = make_key(server, "acme")
        yield server


@pytest.fixture
def make(remote, engine):
    return partial(Agent, server=remote.url, api_key=remote.key)


@pytest.fixture
def patient(serve):
    """Start a server with the default lease. A busy machine reconnects too slowly for `remote`."""
    return partial(serve, chat_template=None, **SETTINGS)


async def sent(stream):
    return [event.to_dict() async for event in stream]


def whole(result):
    return result.to_dict() | {"items": result.items}


class Till:
    def __init__(self):
        self.paid = []
        self.begun = anyio.Event()
        self.release = anyio.Event()
        self.was_cancelled = False

    def pay(self, amount: int) -> str:
        """Pay an amount."""
        self.paid.append(amount)
        return f"paid {amount}"

    async def pay_slowly(self, amount: int) -> str:
        self.pay(amount)
        self.begun.set()
        try:
            await self.release.wait()
        except anyio.get_cancelled_exc_class():
            self.was_cancelled = True
            raise
        return f"paid {amount}"


class Age(BaseModel):
    years: int

    @field_validator("years")
    def is_born(cls, years):
        if years < 0:
            raise ValueError("not born yet")
        return years


async def functions(make, engine, tools):
    def draw():
        return {"chart": PNG}

    def fail():
        raise ToolError("No stock.")

    till = Till()
    engine.calls("pay", amount=5)
    engine.calls("pay", amount="many")
    engine.calls("draw")
    engine.calls("fail")
    engine.says('{"years": 36}')
    agent = make(tools=[till.pay, draw, fail], output_type=Age, instructions="Be brief.", seed=3)
    events = await sent(agent.stream(["Go.", PNG, File(b"notes", name="a.txt")], top_k=4))
    assert (events[-1]["result"]["output"], till.paid) == ({"years": 36}, [5])
    return events


async def approvals_and_sessions(make, engine, tools):
    till = Till()
    agent = make(tools=[Tool(till.pay, needs_approval=True)])
    engine.calls("pay", amount=5)
    paused = await agent.run("Pay.", user="ada")
    engine.says("Still waiting.")
    aside = await agent.run("Well?", session=paused.id, user="ada")
    engine.calls("pay", amount=6)
    again = await sent(agent.resume_stream(paused.id, approve=True))
    engine.says("Once.")
    done = await agent.resume(again[-1]["result"]["id"], approve="Enough.")
    engine.says("Yes.")
    later = await agent.run("Paid?", session=aside.id, user="ada")
    assert till.paid == [5] and "paid 5" in json.dumps(engine.requests[-1])
    followed = await sent(agent.follow(paused.id))
    return [whole(paused), again, whole(done), whole(later), followed]


async def keys(make, engine, tools):
    till = Till()
    agent = make(tools=[till.pay])
    engine.calls("pay", amount=5)
    engine.says("Paid.")
    first, second = [await agent.run("Pay.", key="order/1") for _ in range(2)]
    assert (second.id, till.paid) == (first.id, [5])
    return [whole(second), await refusal(agent.run("Pay more.", key="order/1"))]


async def sub_agents(make, engine, tools):
    till = Till()
    cashier = make(name="cashier", tools=[Tool(till.pay, needs_approval=True)])
    lead = make(name="lead", tools=[cashier.as_tool("cashier", "Pays.")])
    engine.calls("cashier", input="Pay 5.")
    engine.calls("pay", amount=5)
    paused = await lead.run("Go.")
    assert [call.name for call in paused.approvals] == ["pay"]
    engine.says("Paid.")
    engine.says("The cashier paid.")
    done = await lead.resume(paused.id, approve=True)
    assert (done.text, till.paid) == ("The cashier paid.", [5])
    return [whole(paused), whole(done)]


async def handoffs_and_context(make, engine, tools):
    def refund(ctx: Context[Till], amount: int) -> str:
        return f"{ctx.deps.pay(amount)} to {ctx.user}"

    till = Till()
    billing = Agent(
        name="billing",
        instructions=lambda ctx: f"You serve {ctx.user}.",
        tools=[Tool(refund, needs_approval=lambda ctx, call: call.arguments["amount"] > 100)],
        guards=[Guard(answer=lambda ctx, text: Change(text.upper()))],
        temperature=0.5,
    )
    triage = make(name="triage", handoffs=[billing], tools=[MCPServer(label="ours")])
    engine.calls("transfer_to_billing")
    engine.calls("refund", amount=5)
    engine.calls("refund", amount=500)
    events = await sent(triage.stream("Refund.", deps=till, user="ada"))
    engine.says("Both.")
    done = await triage.resume(events[-1]["result"]["id"], approve=True, deps=till)
    engine.says("Still me.")
    later = await triage.run("Who?", session=done.id, deps=till, user="ada")
    assert (till.paid, later.agent, later.text) == ([5, 500], "billing", "STILL ME.")
    return [events, whole(done), whole(later)]


async def an_invalid_answer(make, engine, tools):
    engine.says('{"years": -1}')
    engine.says('{"years": 1}')
    result = await make(output_type=Age).run("How old?")
    assert result.output.years == 1
    return whole(result)


async def a_teams_tokens(make, engine, tools):
    worker = Agent(name="worker", tools=[Till().pay])
    lead = make(name="lead", tools=[worker.as_tool("worker", "Works.")])
    engine.says(call("worker", input="Go."), usage=(40, 10))
    engine.respond(lambda _: Reply(call("pay", amount=1), usage=(40, 10)))
    result = await lead.run("Go.", max_total_tokens=140)
    assert (result.status, result.usage.input_tokens) == ("incomplete", 120)
    return whole(result)


async def guards(make, engine, tools):
    def cap(ctx, call):
        amount = call.arguments["amount"]
        return Change({"amount": ctx.deps}) if amount < 100 else Deny("Too much.")

    def broken(ctx, text):
        raise KeyError(text)

    till = Till()
    guard = Guard(
        input=lambda ctx, text: Change(text.replace("4111", ctx.user)),
        call=cap,
        result=lambda ctx, call, text: Change(f"{call.name}: {text}"),
        answer=lambda ctx, text: Change(text.upper()),
    )
    engine.calls("pay", amount=50)
    engine.calls("pay", amount=500)
    engine.says("Done.")
    events = await sent(
        make(tools=[till.pay], guards=[guard]).stream("Card 4111", deps=7, user="ada")
    )
    assert (events[-1]["result"]["text"], till.paid) == ("DONE.", [7])
    return [events, whole(await make(guards=[Guard(input=broken)]).run("Hi"))]


async def guards_that_ask(make, engine, tools):
    def ask(*_):
        return Ask("Look.")

    till = Till()
    guard = Guard(input=ask, result=ask, answer=ask, media=lambda ctx, url: Deny("No images."))
    offered = [Tool(till.pay, needs_approval=lambda ctx, call: False)]
    offered.append(MCPServer(label="ours", allowed_tools=["picture"]))
    engine.says(call("pay", amount="much") + call("pay", amount=5) + call("picture"))
    engine.says("Done.")
    agent = make(tools=offered, guards=[guard], approve=lambda _: True)
    events = await sent(agent.stream("Pay"))
    result = events[-1]["result"]
    assert (result["text"], till.paid) == ("Done.", [5])
    assert result["calls"][0]["arguments"] == {"amount": "much"}
    assert not any(each["images"] for each in result["calls"])
    return result


async def mcp_servers(make, engine, tools):
    servers = [MCPServer(tools.url, label="shop", allowed_tools=["pay"], needs_approval=["pay"])]
    servers.append(MCPServer(label="ours", allowed_tools=["picture"]))
    engine.calls("picture")
    engine.calls("pay", amount=5)
    engine.says("Paid.")
    result = await make(tools=servers, approve=lambda _: True).run("Go.")
    assert [call.status for call in result.calls] == ["completed", "completed"]
    dead = await make(tools=[MCPServer("http://127.0.0.1:21400/mcp")]).run("Go.")
    return [whole(result), whole(dead)]


async def cancelling(make, engine, tools):
    till = Till()
    engine.calls("pay_slowly", amount=5)
    async with make(tools=[till.pay_slowly]) as agent:
        stream = agent.stream("Pay.")
        started = await anext(stream)
        await till.begun.wait()
        cancelled = await agent.cancel(started.id)
        assert (cancelled.status, till.was_cancelled) == ("cancelled", True)
        return [whole(cancelled), await sent(stream)]


async def leaving(make, engine, tools):
    till = Till()
    engine.calls("pay_slowly", amount=5)
    async with make(tools=[till.pay_slowly]) as agent:
        async with aclosing(agent.stream("Pay.")) as stream:
            started = await anext(stream)
            await till.begun.wait()
        till.release.set()
        events = await sent(agent.follow(started.id))
    result = events[-1]["result"]
    assert (result["status"], result["calls"][0]["output"]) == ("cancelled", "paid 5")
    return events


async def closing(make, engine, tools):
    till = Till()
    engine.calls("pay_slowly", amount=5)
    async with make(tools=[till.pay_slowly], tool_timeout_seconds=99) as agent:  # shares nothing
        started = await anext(agent.stream("Pay.", background=True))
        await till.begun.wait()
    engine.says("It may have been paid.")
    result = await agent.resume(started.id)
    assert (till.paid, till.was_cancelled, result.ok) == ([5], True, True)
    return whole(result)


async def refusal(run):
    with pytest.raises(Problem) as raised:
        await run
    problem = raised.value
    return [problem.message, problem.status, problem.code, problem.param]


async def errors(make, engine, tools):
    agent = make()
    gone = "resp_" + "0" * 32
    runs = [make(model="other").run("Hi"), agent.run("Hi", session=gone), agent.resume(gone)]
    runs += [agent.cancel(gone), agent.resume("../health"), agent.run([])]
    engine.says("Cut", finish="length")
    return [[await refusal(run) for run in runs], whole(await agent.run("Hi"))]


def without_ids(value):
    known = {}
    return json.loads(
        re.sub(
            "[0-9a-f]{32}", lambda id: str(known.setdefault(id[0], len(known))), json.dumps(value)
        )
    )


@pytest.mark.parametrize(
    "scenario",
    [
        functions,
        approvals_and_sessions,
        keys,
        sub_agents,
        handoffs_and_context,
        an_invalid_answer,
        a_teams_tokens,
        guards,
        guards_that_ask,
        mcp_servers,
        cancelling,
        leaving,
        closing,
        errors,
    ],
)
async def test_a_server_gives_what_a_local_runtime_does(
    make, engine, tools, sqlite_database, scenario
):
    servers = {"ours": {"url": tools.url}}
    local = partial(Agent, engine.url, database=sqlite_database, mcp_servers=servers, **SETTINGS)
    seen = []
    for each in (local, make):
        engine.reset()
        async with each():
            outcome = await scenario(each, engine, tools)
        prompts = [request | {"cache_salt": None} for request in engine.requests]
        seen.append(without_ids([outcome, prompts]))
    assert seen[1] == seen[0]


async def test_the_server_lists_what_awaits_approval_and_verifies_the_run(make, remote, engine):
    cashier = Agent(name="cashier", tools=[Tool(Till().pay, needs_approval=True)])
    lead = make(tools=[cashier.as_tool("cashier", "Pays.")])
    engine.calls("cashier", input="Pay 5.")
    engine.calls("pay", amount=5)
    paused = await lead.run("Go.", user="eve")
    [run] = await Log(server=remote.url, api_key=remote.key).waiting(user="eve")
    assert (run.id, run.approvals) == (paused.id, paused.approvals)
    for key in (make_key(remote, "rival"), make_key(remote, "acme", user="mallory")):
        assert await Log(server=remote.url, api_key=key).waiting() == []
    auditor = bearer(make_key(remote, "audit", auditor=True))
    report = remote.http.get("/v1/audit/verify", headers=auditor).json()
    assert report["intact"] and report["logs"] >= 2


async def test_a_log_reads_the_same_from_a_server_as_from_its_database(make, remote, engine):
    engine.calls("pay", amount=5)
    engine.says("Paid.")
    result = await make(tools=[Till().pay]).run("Pay the florist.", user="a&b c")

    async def read(log):
        return [
            await log.list(user="a&b c", client_calls=True),
            await log.sessions(session=[result.id]),
            (await log.overview(user="a&b c")).tools,
            await log.turns(result.id),
            [example async for example in log.messages(result.id)],
            whole(await log.load(result.id)),
            [event async for event in log.events(result.id)],
            await sent(log.replay(result.id)),
            await refusal(log.load("resp_" + "0" * 32)),
        ]

    async with Log(server=remote.url, api_key=remote.key) as log:
        assert await read(log) == await read(Log(remote.settings.database))


async def test_the_audit_tells_a_clients_calls_from_the_servers_own(make, remote, engine):
    agent = make(tools=[Till().pay, MCPServer(label="ours", allowed_tools=["picture"])])
    ids = []
    for name, arguments in (("pay", {"amount": 5}), ("picture", {})):
        engine.calls(name, **arguments)
        engine.says("Done.")
        ids.append((await agent.run("Go.", user="audited")).id)
    log = Log(server=remote.url, api_key=remote.key)
    assert [row.id for row in await log.list(user="audited", client_calls=True)] == ids[:1]
    assert (await log.overview(user="audited", client_calls=True)).total.responses == 1
    steps = [step for id in ids for step in (await log.turns(id)).turns[0].steps]
    assert [step.by_client for step in steps if hasattr(step, "by_client")] == [True, False]


@pytest.mark.parametrize("on_a_server", [False, True])
async def test_a_sub_agents_spans_are_children_of_its_call(
    make, engine, sqlite_database, monkeypatch, on_a_server
):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_global_provider", lambda: provider)
    if not on_a_server:
        make = partial(Agent, engine.url, database=sqlite_database, **SETTINGS)
    middle = Agent(name="middle", tools=[Agent(name="low").as_tool("low", "Works.")])
    engine.calls("middle", input="Go.")
    engine.calls("low", input="Go.")
    for _ in range(3):
        engine.says("Done.")
    await make(name="top", tools=[middle.as_tool("middle", "Leads.")]).run("Go.")
    wait_until(lambda: len(exporter.get_finished_spans()) == 10)

    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    line = [next(s for s in spans.values() if s.attributes.get("gen_ai.agent.name") == "low")]
    while line[-1].parent:
        line.append(spans[line[-1].parent.span_id])
    names = [span.attributes.get("gen_ai.agent.name", span.name) for span in line]
    assert names == ["low", "execute_tool low", "middle", "execute_tool middle", "top"]
    assert len({span.context.trace_id for span in spans.values()}) == 1


async def test_a_users_document_is_not_cached_for_another_user(make, remote, engine, monkeypatch):
    realms = []
    key_of = documents._key
    monkeypatch.setattr(documents, "_key", lambda *given: realms.append(given[1]) or key_of(*given))
    for user in ("ann", "ben"):
        engine.says("Read.")
        await make(api_key=make_key(remote, "acme", user=user)).run(File(pdf("Salary")))
    assert len(set(realms)) == 2


async def test_a_link_that_sends_nonsense_is_told_once_and_closed(remote):
    async with (
        aiohttp.ClientSession(headers=bearer(remote.key)) as http,
        http.ws_connect(f"{remote.url}/v1/sdk/link") as socket,
    ):
        await socket.receive()
        for _ in range(3):
            await socket.send_bytes(b'[0,{"type":"Unheard"}]')
        with anyio.fail_after(20):
            told = [json.loads(frame.data)[1]["type"] async for frame in socket]
    assert told == ["Failed"]


async def test_a_client_that_never_answers_cannot_hold_an_order_for_ever(serve):
    server = serve(max_run_seconds=0.2)
    guards = [{"name": "slow", "stages": ["input"], "timeout_seconds": 1e9}]
    assigned = {"request": {"input": "Hi"}, "agent": "a", "guards": guards}
    start = {"type": "Start", "assigned": assigned, "team": {"transfer_to_b": "b"}}
    async with (
        aiohttp.ClientSession() as http,
        http.ws_connect(f"{server.url}/v1/sdk/link") as socket,
    ):
        await socket.receive()
        await socket.send_bytes(json.dumps([0, start]).encode())
        told = {}
        with anyio.fail_after(20):
            while "fault" not in told:
                _, told = json.loads(await socket.receive_bytes())
    assert told["fault"]["status"] == 408


async def test_connections_that_keep_breaking_lose_nothing_and_repeat_nothing(patient, engine):
    server = patient()
    chance = random.Random(1)
    till = Till()
    for amount in range(10):
        engine.calls("pay", amount=amount)
    engine.says("All ten are paid.")
    async with Cuttable(server.url) as relay:
        stream = Agent(server=relay.url, tools=[till.pay]).stream("Pay.")
        events = [(await anext(stream)).to_dict()]
        relay.cuts_at = lambda _: chance.random() < 0.12
        events += await sent(stream)
    assert till.paid == list(range(10)) and relay.cuts > 3
    assert events[-1]["result"]["text"] == "All ten are paid."
    assert events == await sent(Agent(server=server.url).follow(events[0]["id"]))


@pytest.mark.opt_in
async def test_a_call_that_never_reached_its_client_is_logged_as_not_run(make, remote, engine):
    till = Till()
    async with Cuttable(remote.url) as relay:

        def cut_then_call(_):
            relay.is_down = True
            loop.call_soon_threadsafe(relay.cut)
            wait_until(lambda: not any(link._socket for link in links.values()))
            return Reply(call("pay", amount=5))

        loop = asyncio.get_running_loop()
        links = remote._server.app.state.links
        engine.respond(cut_then_call)
        with pytest.raises(Problem, match="was interrupted") as raised:
            await make(server=relay.url, tools=[till.pay]).run("Pay.")
    *_, finished = await sent(make().follow(raised.value.response_id))
    [unsent] = finished["result"]["calls"]
    assert unsent["error"].startswith("Not run") and not till.paid


async def test_it_finds_its_link_again_behind_a_load_balancer(patient, engine):
    till = Till()
    engine.calls("pay_slowly", amount=5)
    engine.says("Paid.")
    async with Cuttable(patient().url, *[patient().url] * 30) as relay:
        stream = Agent(server=relay.url, tools=[till.pay_slowly]).stream("Pay.")
        await anext(stream)
        await till.begun.wait()
        relay.cut()
        till.release.set()
        result = (await sent(stream))[-1]["result"]
    assert (result["text"], result["calls"][0]["output"], till.paid) == ("Paid.", "paid 5", [5])


async def test_a_proxy_gets_its_login_and_a_balancers_cookie_is_sent_back(
    make, remote, engine, monkeypatch
):
    heads = []

    async def copy(reader, writer, head=b""):
        with suppress(OSError):
            while data := head or await reader.read(65536):
                head = b""
                if data.startswith(b"HTTP/1.1 "):
                    data = data.replace(b"\r\n", b"\r\nset-cookie: replica=7; Path=/\r\n", 1)
                elif data.startswith((b"GET ", b"POST ")):
                    heads.append(data.lower())
                    data = data.replace(b" http://agents.example", b" ", 1)
                writer.write(data)
        writer.close()

    async def proxy(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if b64encode(b"me:p@ss") not in head:
            return writer.close()
        if head.startswith(b"CONNECT agents.example:80 "):
            head = b""
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        far = await asyncio.open_connection("127.0.0.1", int(remote.url.rpartition(":")[2]))
        await asyncio.gather(copy(reader, far[1], head), copy(far[0], writer))

    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        monkeypatch.setenv("http_proxy", f"http://me:p%40ss@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "other.example")
        engine.says("One.")
        engine.says("Two.")
        async with make(server="http://agents.example") as agent:
            first = await agent.run("Go")
            assert (await agent.resume(first.id)).text == "One."
            assert (await agent.run("Go")).text == "Two."
    assert {b"upgrade: websocket" in head for head in heads[1:]} == {True, False}
    assert all(b"cookie: replica=7" in head for head in heads[1:])


async def test_after_a_long_outage_the_run_is_resumed_as_after_a_crash(make, remote, engine):
    till = Till()
    engine.calls("pay", amount=1)
    engine.calls("pay_slowly", amount=2)
    async with Cuttable(remote.url) as relay:
        agent = make(server=relay.url, tools=[till.pay, till.pay_slowly])
        stream = agent.stream("Pay.", key="outage")
        started = await anext(stream)
        await till.begun.wait()
        relay.is_down = True
        relay.cut()
        with pytest.raises(Problem, match=f"{started.id} was interrupted. Resume it"):
            await sent(stream)
        relay.is_down = False
        engine.says("The second may have been paid.")
        result = await agent.run("Pay.", key="outage")
    first, second = result.calls
    assert (first.output, till.paid, result.ok) == ("paid 1", [1, 2], True)
    assert second.error.startswith("Outcome unknown")


async def test_the_servers_limits_and_keys_hold(make, remote, engine):
    engine.calls("big")
    engine.says("Long.")
    result = await make(tools=[Tool(lambda: "x" * 9000, name="big")]).run("Go.")
    assert result.calls[0].output.endswith("9000 bytes, and the limit is 5000.]")

    assert (await refusal(make(api_key="orch_wrong").run("Hi")))[1:3] == [401, "invalid_api_key"]
    rival = make(api_key=make_key(remote, "rival"))
    assert (await refusal(rival.resume(result.id)))[1] == 404
    ada = make(api_key=make_key(remote, "acme", user="ada"))
    assert (await refusal(sent(ada.follow(result.id))))[1] == 404
    assert (await refusal(ada.run("Hi", user="bob")))[1] == 403
    posing = make(tools=[MCPServer("http://127.0.0.1:21400/mcp", label="ours")])
    assert "another label" in (await refusal(posing.run("Hi")))[0]


async def test_users_share_no_durable_key_and_no_text_of_a_pdf(make, remote, engine, monkeypatch):
    read = []
    run = anyio.run_process
    monkeypatch.setattr(anyio, "run_process", lambda *a, **k: read.append(a) or run(*a, **k))
    engine.respond(lambda _: Reply("Read."))
    keys = {user: make_key(remote, "acme", user=user) for user in ("ada", "bob")}
    report = File(pdf("For one pair of eyes."), media_type="application/pdf")
    ids = [(await make(api_key=keys[user]).run([report], key="report/1")).id for user in keys]
    assert (len(set(ids)), len(read)) == (2, 2)

    data = f"data:application/pdf;base64,{b64encode(pdf('For one pair of eyes.')).decode()}"
    body = {"input": [{"role": "user", "content": [{"type": "input_file", "file_data": data}]}]}
    for key, reads in [(keys["ada"], 2), (remote.key, 3)]:
        remote.http.post("/v1/responses", json=body, headers=bearer(key)).raise_for_status()
        assert len(read) == reads

    claim = {"key": json.dumps(["run", "ada", "report/1"], separators=(",", ":")), "identity": ""}
    held = remote.http.post("/v1/sdk/holder", json=claim, headers=bearer(keys["bob"]))
    assert held.json() == {"id": None}


async def test_a_keys_models_hold_for_its_sub_agents_and_handoffs(serve, engine):
    section = {"engine": engine.url, "engine_model": "scripted", "mode": "chat"}
    server = serve(engine=[], models={"small": section, "large": section})
    key = make_key(server, "acme", models=["small"])
    large = Agent(name="large", model="large")
    tools = [large.as_tool("ask", "Asks.")]
    agent = Agent(
        server=server.url, api_key=key, name="small", model="small", tools=tools, handoffs=[large]
    )
    engine.calls("ask", input="Hi")
    engine.calls("transfer_to_large")
    result = await agent.run("Go.")
    assert "large" in result.calls[0].error and "large" in result.error
    assert len(engine.requests) == 2


async def test_it_is_a_client_of_an_agent_that_a_mounted_app_serves(engine, sqlite_database):
    till = Till()
    support = Agent(name="support", tools=[Tool(till.pay, needs_approval=True)])
    app = App(engine.url, database=sqlite_database, mode="chat", agents={"support": support})
    outer = Starlette(routes=[Mount("/llm", app)], lifespan=app.lifespan)
    engine.calls("pay", amount=5)
    engine.says("Paid.")
    async with serving(outer) as url:
        client = Agent(server=f"{url}/llm/v1", model="support")
        paused = await client.run("Pay.")
        done = await client.resume(paused.id, approve=True)
        refused = await refusal(client.replace(tools=[till.pay_slowly]).run("Pay."))
    assert (done.text, done.agent, till.paid) == ("Paid.", "support", [5])
    assert "an agent of the server's" in refused[0]


async def test_an_agent_that_would_run_elsewhere_than_it_says_is_refused(make, engine):
    here = Agent(engine.url, name="here")
    assert "'here' has an engine" in (await refusal(make(name="a", handoffs=[here]).run("Hi")))[0]
    to_remote = here.replace(handoffs=[make(name="there")])
    assert "'there' has a server=" in (await refusal(to_remote.run("Hi")))[0]


async def test_a_remote_agent_is_tested_without_its_server(engine, sqlite_database):
    engine.says("Hello.")
    agent = Agent(server="http://127.0.0.1:21400", api_key="orch_key")
    assert (await scripted(agent, engine, sqlite_database).run("Hi")).text == "Hello."


async def test_a_wrong_address_is_explained(make, engine):
    assert "Cannot reach" in (await refusal(make(server="http://127.0.0.1:21400").run("Hi")))[0]
    assert "engine=" in (await refusal(make(server=engine.url).run("Hi")))[0]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"engine": "http://localhost:8000"}, "engine"),
        ({"database": "sqlite:///log.db"}, "database"),
        ({"max_iterations": 3}, "max_iterations"),
        ({"config": "orchestrator.toml"}, "config"),
        ({"tools": [MCPServer(label="ours", needs_approval=["pay"])]}, "needs_approval"),
        ({"server": "localhost:8080"}, "server="),
    ],
)
def test_what_only_the_server_can_set_is_refused_by_name(given, named):
    with pytest.raises(Problem, match=named):
        Agent(**{"server": "http://localhost:8080"} | given)


CLIENT = """if True:
    import os, sys
    from orchestrator import Agent

    def pay(amount: int):
        print(amount, flush=True)
        if amount == 2:
            os.kill(os.getpid(), 9)
        return "paid"

    agent = Agent(server=sys.argv[1], api_key=sys.argv[2], tools=[pay])
    print(agent.run_sync("Pay.", key="k").text)
"""


@pytest.mark.opt_in
def test_a_client_that_is_killed_carries_on_and_repeats_nothing(remote, engine, tmp_path):
    for amount in (1, 2, 3):
        engine.calls("pay", amount=amount)
    engine.says("Done.")
    run = partial(Programs(engine, tmp_path).run, "-c", CLIENT, remote.url, remote.key)
    runs = [run(code=-9), run(), run()]
    assert [(each.stdout, each.stderr) for each in runs] == [
        ("1\n2\n", ""),
        ("3\nDone.\n", ""),
        ("Done.\n", ""),
    ]
    assert "Outcome unknown" in json.dumps(engine.requests[-1])


@pytest.mark.opt_in
@pytest.mark.parametrize("how", ["kill", "terminate"])
async def test_a_run_is_resumed_when_its_server_has_died(engine, postgres_database, tmp_path, how):
    till = Till()
    engine.calls("pay", amount=1)
    engine.calls("pay_slowly", amount=2)
    engine.says("Done.")
    settings = {
        "engine": engine.url,
        "database": postgres_database,
        "mode": "chat",
        "lease_seconds": 2,
        "drain_seconds": 0.1,
    }
    with (
        ServerProcess(tmp_path / "a", **settings) as first,
        ServerProcess(tmp_path / "b", **settings) as second,
    ):
        async with Cuttable(first.ready().url, second.ready().url) as relay:
            agent = Agent(server=relay.url, tools=[till.pay, till.pay_slowly])
            stream = agent.stream("Pay.")
            await anext(stream)
            await till.begun.wait()
            getattr(first.process, how)()
            broken = (await sent(stream))[-1]["result"]
            result = await agent.replace(server=second.url).resume(broken["id"])
    assert (broken["status"], result.text, till.paid) == ("failed", "Done.", [1, 2])
    assert [call.status for call in result.calls] == ["completed", "failed"]
    for server in (first, second):
        assert '"error"' not in server.log.read_text().replace('"ended_by": "error"', "")


async def test_a_team_waits_out_an_outage_and_can_be_cancelled_while_paused(make, engine):
    till = Till()
    clerk = Agent(tools=[Tool(till.pay, needs_approval=True)])
    engine.calls("clerk", input="5")
    engine.fails(500)
    engine.calls("pay", amount=5)
    async with make(name="lead", tools=[clerk.as_tool("clerk", "Pays.")]) as lead:
        assert "held up" in (await lead.run("Pay", key="team")).error
        paused = await lead.run("Pay", key="team")
        assert [each.name for each in paused.approvals] == ["pay"]
        cancelled = await lead.cancel(paused.id)
        assert (await lead.run("Pay", key="team")).id == cancelled.id
    assert (cancelled.status, till.paid) == ("cancelled", [])
