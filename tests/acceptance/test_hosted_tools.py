"""A hosted tool that cannot run here is left out, unless that leaves the model with none."""

import pytest

from tests.support.generating import function

SEARCH = {"type": "web_search"}
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
NOTE = function("note")
HI = {"role": "user", "content": "Hi"}
MESSAGES = {"messages": [HI], "max_tokens": 50, "tools": [ANTHROPIC_SEARCH]}
CHAT = {"messages": [HI], "web_search_options": {}}


def added(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def allowing(*tools):
    return {"type": "allowed_tools", "mode": "auto", "tools": list(tools)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("messages", MESSAGES),
        ("messages", MESSAGES | {"tool_choice": {"type": "tool", "name": "web_search"}}),
        ("chat/completions", CHAT),
        ("responses", {"input": "Hi", "tools": [SEARCH, {"type": "image_generation"}]}),
        ("responses", {"input": [added(SEARCH), HI]}),
        ("responses", {"input": "Hi", "tools": [SEARCH, NOTE], "tool_choice": allowing(SEARCH)}),
    ],
)
def test_a_request_with_only_hosted_tools_is_refused(server, engine, path, body, stream):
    engine.says("Invented results.")
    reply = server.http.post(f"/v1/{path}", json=body | {"stream": stream})
    assert (reply.status_code, engine.requests) == (400, [])
    message = reply.json()["error"]["message"]
    assert "web_search" in message and "cannot run here" in message and "MCP" in message


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("messages", MESSAGES | {"tool_choice": {"type": "none"}}),
        ("messages/count_tokens", MESSAGES),
        ("chat/completions", CHAT | {"tools": [{"type": "function", "function": {"name": "a"}}]}),
        ("responses", {"input": "Hi", "tools": [SEARCH, NOTE]}),
        ("responses", {"input": "Hi", "tools": [SEARCH], "tool_choice": "none"}),
        ("responses", {"input": [added(NOTE), HI], "tools": [SEARCH]}),
        ("responses", {"input": [added(SEARCH), HI], "tools": [NOTE]}),
        ("responses/input_tokens", {"input": "Hi", "tools": [SEARCH]}),
        ("responses/compact", {"input": "Hi", "tools": [SEARCH]}),
    ],
)
def test_a_request_that_does_not_depend_on_them_is_served(server, engine, path, body):
    engine.says("Hello.")
    reply = server.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 200, reply.text


def test_mcp_tools_and_tools_added_in_an_earlier_turn_count(client, engine, tools):
    for _ in range(3):
        engine.says("Hello.")
    first = client.responses.create(input=[added(NOTE), HI])
    second = client.responses.create(input="More", tools=[SEARCH], previous_response_id=first.id)
    served = client.responses.create(input="Hi", tools=[SEARCH, tools.spec])
    assert (second.status, served.status) == ("completed", "completed")
