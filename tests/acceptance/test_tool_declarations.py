"""No tool, and no limit on a tool, is dropped without a word."""

import pytest

from orchestrator.testing import Reply
from tests.support.wire import WEATHER, call

SHOP = {"type": "mcp", "server_label": "shop"}
SKY = {"type": "namespace", "name": "sky", "tools": [WEATHER]}
BODIES = {
    "responses": {"input": "Hi"},
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9},
}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("responses", {"tools": [SHOP | {"allowed_tool": ["echo"]}]}, "tools[0].allowed_tool"),
        ("responses", {"tools": [WEATHER | {"require_approval": "always"}]}, "require_approval"),
        ("responses", {"tools": [SKY, WEATHER | {"name": "sky__weather"}]}, "sky__weather"),
        ("responses", {"tools": [SKY | {"tools": [WEATHER, WEATHER]}]}, "sky__weather"),
        ("responses", {"mcp_servers": [{"name": "shop"}]}, "mcp_servers"),
        ("chat/completions", {"mcp_servers": [{"name": "shop"}]}, "mcp_servers"),
        ("messages", {"tools": [WEATHER]}, "tools[0].type"),
        ("messages", {"messages": [{"role": "user", "content": []}]}, "`messages`"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(server, path, fields, named):
    reply = server.http.post(f"/v1/{path}", json=BODIES[path] | fields)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("entry", "passed"),
    [
        ({"type": "function", "name": "weather"}, ["weather", "weather"]),
        ({"type": "function", "name": "weather", "namespace": "sky"}, ["weather"]),
        ({"type": "namespace", "name": "sky"}, ["weather"]),
        ({"type": "tool_search"}, ["tool_search_call"]),
        ({"type": "mcp", "server_label": "shop"}, ["ping", "echo"]),
        ({"type": "mcp", "server_label": "shop", "name": "echo"}, ["echo"]),
        ({"type": "mcp", "server_label": "other"}, []),
        ({"type": "custom", "name": "weather"}, []),
    ],
)
def test_an_entry_of_allowed_tools_lets_only_its_own_tools_through(
    client, engine, tools, entry, passed
):
    names = ("weather", "sky__weather", "tool_search", "ping", "last")
    engine.respond(lambda body: Reply("".join(map(call, names)) + call("echo", text="hi")))
    search, last = {"type": "tool_search", "execution": "client"}, WEATHER | {"name": "last"}
    allowed = [entry, {"type": "function", "name": "last"}]
    response = client.responses.create(
        input="Hi",
        tools=[WEATHER, SKY, search, last, tools.spec],
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": allowed},
    )
    ran = [item for item in response.output[1:] if item.status == "completed"]
    assert sorted(getattr(item, "name", item.type) for item in ran) == sorted([*passed, "last"])
