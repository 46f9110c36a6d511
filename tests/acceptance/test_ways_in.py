"""Every way in is held to the same bounds, and what is stored is held to none."""

import json

import msgspec
import pytest
from websockets.sync.client import connect

from orchestrator import Agent, Log, MCPServer, Problem, Tool
from orchestrator.audit.inspect.rerun import Fork, rerun
from orchestrator.audit.verify.proof import verify_log
from orchestrator.core.access import Caller
from orchestrator.core.events import Event
from orchestrator.intake import admission
from orchestrator.sdk import servers
from tests.support.auditing import KEYS, command
from tests.support.server import SECRET

HALF = "\ud800"  # of a surrogate pair, as a badly decoded argument or file name holds
SERVER = {"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1:9/mcp"}
NAMELESS = {"type": "function", "name": ""}


@pytest.fixture
def make(engine, sqlite_database):
    defaults = {"database": sqlite_database, "mode": "chat", "secret": SECRET}
    return lambda **given: Agent(engine.url, **defaults | given)


def test_no_stored_type_holds_a_limit():
    def limits(schema):
        if isinstance(schema, dict):
            for key, value in schema.items():
                bound = key.endswith(("imum", "Length", "Items", "Properties")) or key == "pattern"
                if bound and not isinstance(value, dict | list) and "prefixItems" not in schema:
                    yield key
                yield from limits(value)
        elif isinstance(schema, list):
            for value in schema:
                yield from limits(value)

    assert [*limits(msgspec.json.schema(Event))] == []


@pytest.mark.parametrize("label", ["shop\n", "x" * 257, HALF, 5, b"shop"], ids=ascii)
def test_a_bad_label_is_refused_as_it_is_given(label):
    with pytest.raises(Problem, match="cannot be an MCP server's label"):
        MCPServer(SERVER["server_url"], label=label)


def test_a_bad_label_in_the_config_is_refused_by_the_commands(engine, sqlite_database, tmp_path):
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"shop\n": {"url": SERVER["server_url"]}}}))
    with pytest.raises(Problem, match="cannot be an MCP server's label"):
        MCPServer.from_file(file)
    for words in (["run", "Hi"], ["doctor"]):
        ran = command(
            *words, "--engine", engine.url, "--mcp-config", file, database=sqlite_database
        )
        assert ran.code != 0 and "cannot be an MCP server's label" in ran.text + ran.errors


async def test_a_log_with_such_a_label_opens_replays_and_verifies(
    make, engine, tools, sqlite_database, monkeypatch
):
    with monkeypatch.context() as unchecked:  # as release 0.1.0 wrote it
        unchecked.setattr(servers, "check_label", lambda label: None)
        unchecked.setattr(admission, "check_bounds", lambda request: None)
        engine.calls("ping")
        engine.says("Pong.")
        result = await make(tools=[MCPServer(tools.url, label="shop\n")]).run("Ping")
    log = Log(sqlite_database)
    assert (await log.load(result.id)).calls[0].server == "shop\n"
    assert [event async for event in log.replay(result.id)][-1].result.text == "Pong."
    async with log.reader() as reader:
        assert (await verify_log(reader.database, KEYS)).findings == []


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"instructions": HALF}, "instructions"),
        ({"model": HALF}, "model"),
        ({"description": HALF}, "description"),
        ({"stop": [HALF]}, "stop"),
        ({"stop": [""]}, r"stop\[0\]"),
        ({"metadata": {"a": HALF}}, "metadata"),
        ({"temperature": float("nan")}, "temperature"),
        ({"seed": 2**63}, "seed"),
        ({"tools": [MCPServer(SERVER["server_url"], allowed_tools=[HALF])]}, "allowed_tools"),
    ],
    ids=ascii,
)
def test_an_agent_refuses_what_the_log_could_not_hold(make, given, named):
    with pytest.raises(Problem, match=named):
        make(**given)


def test_a_sub_agent_refuses_a_description_that_the_log_could_not_hold(make):
    with pytest.raises(Problem, match="description"):
        make().as_tool("helper", HALF)


async def test_a_reason_to_deny_that_is_no_unicode_leaves_the_run_paused(make, engine):
    agent = make(tools=[Tool(lambda: "paid", name="pay", needs_approval=True)])
    engine.calls("pay")
    paused = await agent.run("Pay")
    with pytest.raises(Problem, match="reason"):
        await agent.resume(paused.id, approve={paused.approvals[0].id: HALF})
    engine.says("Paid.")
    assert (await agent.resume(paused.id, approve=True)).text == "Paid."


def test_a_rerun_refuses_what_the_log_could_not_hold(serve, engine):
    server = serve()
    engine.says("Hello.")
    original = server.client.responses.create(input="Hi").id
    for wrong in (5, HALF):
        with pytest.raises(Problem, match="instructions"):
            server.call(rerun(server.services, original, Fork(instructions=wrong), Caller()))
    assert [each["id"] for each in server.http.get("/v1/responses").json()["data"]] == [original]


REFUSED = [
    ({"temperature": 3}, "temperature", "Expected `float` <= 2.0"),
    ({"max_tool_calls": 0}, "max_tool_calls", "Expected `int` >= 1"),
    ({"reasoning": {"budget_tokens": -9}}, "reasoning.budget_tokens", "Expected `int` >= 1"),
    (
        {"context_management": [{"type": "compaction", "compact_threshold": 0}]},
        "context_management[0].compact_threshold",
        "Expected `int` >= 1",
    ),
    ({"stop": "x" * 257}, "stop[0]", "Expected `str` of length <= 256"),
    ({"metadata": {"k" * 65: ""}}, "metadata", "Expected `str` of length <= 64"),
    (
        {"tools": [SERVER | {"server_label": ""}]},
        "tools[0].server_label",
        "Expected `str` of length >= 1",
    ),
    (
        {"tools": [{"type": "namespace", "name": "a", "tools": [NAMELESS]}]},
        "tools[0].tools[0].name",
        "Expected `str` of length >= 1",
    ),
    (
        {"input": [{"type": "additional_tools", "tools": [NAMELESS]}]},
        "input[0].tools[0].name",
        "Expected `str` of length >= 1",
    ),
    (
        {"tools": [SERVER | {"allowed_tools": {"names": []}}]},
        "tools[0].allowed_tools",
        "Object contains unknown field `names`",
    ),
    (
        {"tools": [SERVER | {"require_approval": {"never": {"names": []}}}]},
        "tools[0].require_approval.never",
        "Object contains unknown field `names`",
    ),
]


def test_http_and_websocket_refuse_alike(serve):
    server = serve()
    with connect(server.url.replace("http", "ws") + "/v1/responses") as socket:
        for fields, param, why in REFUSED:
            body = {"input": "Hi"} | fields
            socket.send(json.dumps(body | {"type": "response.create"}))
            replies = [json.loads(socket.recv(30))]
            for path in ("", "/input_tokens", "/compact"):
                replies.append(server.http.post(f"/v1/responses{path}", json=body).json())
            errors = {(reply["error"]["param"], reply["error"]["message"]) for reply in replies}
            assert errors == {(param, f"Invalid {param!r}: {why}.")}
    assert server.http.get("/v1/responses").json()["data"] == []


def test_a_conversations_items_are_held_to_the_bounds(serve):
    item = {"type": "tool_search_output", "tools": [NAMELESS]}
    reply = serve().http.post("/v1/conversations", json={"items": [item]})
    assert reply.json()["error"]["param"] == "items[0].tools[0].name"
