"""What real clients sent, in tests/cases/client-requests, played against a real server.

A capture's later requests show what the model must have written, so that becomes the script. The
ids that the capture's server made up are replaced by those that we give.
"""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from orchestrator.testing import CHATML, Reply
from tests.support.clients import connect, message, respond, strict_stream, turn
from tests.support.server import Served
from tests.support.wire import call

CAPTURES = Path(__file__).parents[1] / "cases" / "client-requests"
THOUGHT = "Thinking it over."
CALLS = (
    "function_call",
    "custom_tool_call",
    "tool_search_call",
    "mcp_call",
    "mcp_approval_request",
)
# These continue by id, so their calls appear nowhere in the capture.
CHAINED = {
    "agents-conversation": ("get_weather", {"city": "Oslo"}),
    "agents-previous-response": ("get_weather", {"city": "Oslo"}),
    "langchain-previous-response": ("get_weather", {"city": "Oslo"}),
    "codex-websocket": ("exec_command", {"cmd": "echo hi"}),
    "pydantic-ai-mcp": ("add", {"a": 1, "b": 2}),
}


@pytest.fixture(scope="module", params=["raw", "chat"])
def gateway(request, shared_engine, tmp_path_factory):
    model = {"engine": shared_engine.url, "engine_model": "scripted", "mode": request.param}
    model["chat_template"] = CHATML if request.param == "raw" else None
    models = dict.fromkeys(["local-model", "gpt-5.5", "gpt-6.2-sol"], model)
    with Served(models=models, database=f"sqlite:///{tmp_path_factory.mktemp('log')}/db") as server:
        yield server


def load(name, tools):
    text = (CAPTURES / f"{name}.json").read_text().replace("http://mcp.example/mcp", tools.url)
    return json.loads(text)["requests"]


def the_call(name, requests):
    """The name and arguments with which the model made the capture's one call, if it has one."""
    for request in requests:
        for item in (request.get("body") or {}).get("input", ()):
            if item.get("type") in CALLS:
                flat = "__".join(filter(None, [item.get("namespace"), item.get("name")]))
                arguments = item.get("arguments", {"input": item.get("input")})
                decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
                return flat or "tool_search", decoded
    return CHAINED.get(name)


def with_our_ids(body, responses):
    """Each of the capture's items stands for the next of its type that we gave."""
    ours = [item for response in responses for item in response["output"]]
    asked = next((item for item in ours if item["type"] in CALLS), None)
    for item in body["input"]:
        mine = next((each for each in ours if each["type"] == item.get("type")), None)
        if mine and item.get("role") in (None, "assistant"):
            ours.remove(mine)
            for key in ("name", "namespace", "server_label", "input"):
                assert item.get(key) == mine.get(key)
            same = ("id", "encrypted_content", "arguments")
            item |= {key: mine[key] for key in same if item.get(key)}
        if "call_id" in item:
            item["call_id"] = asked["call_id"]
        if "approval_request_id" in item:
            item["approval_request_id"] = asked["id"]
    if "previous_response_id" in body:
        body["previous_response_id"] = responses[-1]["id"]
    return body


def texts_in(value, wanted=False):
    """Everything in a request's input that the model has to be shown."""
    if isinstance(value, dict):
        for key, each in value.items():
            if key != "tools":
                yield from texts_in(each, key in ("text", "content", "output", "reason"))
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif wanted and isinstance(value, str):
        yield value


def script(engine, called, answer):
    """The model makes the call, if there is one, and answers once it has seen a result."""

    def reply(_):
        seen = engine.prompts[-1]
        # In raw mode a grammar takes over after the reasoning, in a second request.
        thought = "" if seen.rstrip().endswith("</think>") else f"<think>{THOUGHT}</think>"
        calls = called and "<tool_response>" not in seen
        return Reply(thought + (call(called[0], **called[1]) if calls else answer))

    engine.respond(reply)


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in CAPTURES.glob("*.json") if "anthropic" not in path.stem)
)
def test_a_captured_responses_session_gets_right_answers(gateway, engine, tools, name):
    requests = load(name, tools)
    called = the_call(name, requests)
    answer = '{"city": "Oslo"}' if "structured" in name else "All done."
    conversation, responses = gateway.client.conversations.create().id, []
    with ExitStack() as stack:
        for request in requests:
            if request["method"] == "WS-OPEN":
                socket = stack.enter_context(connect(gateway))
            elif request["method"] == "GET":
                catalog = gateway.http.get(request["path"]).json()["models"]
                assert {entry["slug"] for entry in catalog} == gateway.settings.models.keys()
            else:
                body = with_our_ids(request["body"], responses)
                if "conversation" in body:
                    body["conversation"] = conversation
                script(engine, None if engine.requests else called, answer)
                over_http = request["method"] == "POST"
                reply = (
                    respond(gateway, **body) if over_http else strict_stream(turn(socket, **body))
                )
                responses.append(reply)
                assert (reply["status"], reply["model"]) == ("completed", body["model"])
                assert "web_search" not in [tool["type"] for tool in reply["tools"]]
                if body.get("generate") is not False:
                    assert all(text in engine.prompts[-1] for text in texts_in(body["input"]))
    assert responses[-1]["output"][-1]["content"][0]["text"] == answer
    made = [item for response in responses for item in response["output"] if item["type"] in CALLS]
    assert len(made) == (2 if "approve" in name else 1 if called else 0)
    assert tools.calls == ([called] if "mcp" in name and "deny" not in name else [])
    # These three drop what they were sent; the rest get their model's own past back.
    if called and name not in ("codex-compaction", "langchain-store-false", "pydantic-ai-mcp"):
        last = engine.prompts[-1]
        assert last.index(THOUGHT) < last.index(f'<tool_call>\n{{"name": "{called[0]}"')
        assert not tools.calls or "<tool_response>\n3\n" in last


def test_the_captured_messages_session_gets_right_answers(gateway, engine, tools):
    asking, answering, counting, served = (r["body"] for r in load("anthropic-messages", tools))
    script(engine, ("get_weather", {"city": "Oslo"}), "All done.")
    first = message(gateway, **asking)
    assert [block["type"] for block in first["content"]] == ["thinking", "tool_use"]
    assert message(gateway, **answering)["content"][-1]["text"] == "All done."
    assert all(text in engine.prompts[-1] for text in ("Be brief.", "Hm.", "Oslo", "sunny"))
    counted = gateway.http.post("/v1/messages/count_tokens", json=counting).json()
    assert counted == {"input_tokens": first["usage"]["input_tokens"]}
    script(engine, ("add", {"a": 1, "b": 2}), "All done.")
    assert message(gateway, **served)["content"][2]["content"] == [{"type": "text", "text": "3"}]
