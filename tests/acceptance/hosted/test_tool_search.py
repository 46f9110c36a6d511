"""A large catalog stays out of the prompt until the model has searched it."""

import json

import anthropic
import openai
import pytest

from orchestrator import Agent, MCPServer, Tool
from orchestrator.calls.hosted.tool_search import best_matches
from orchestrator.core.toolbox import OfferedTool
from orchestrator.testing import CHATML
from tests.support.generating import function
from tests.support.wire import call

SEARCH = {"type": "tool_search"}
ASK = {"role": "user", "content": "Is it raining in Oslo?"}


def deferred(name, description, **properties):
    return function(name, **properties) | {"description": description, "defer_loading": True}


def catalog(size=1000):
    others = [deferred(f"ledger_{n}", f"Post entry {n}.", amount="number") for n in range(size - 1)]
    return [*others, deferred("getForecast", "Tomorrow's weather for a place.", city="string")]


def seen(engine, index):
    """All that the model was given, in either mode."""
    request = engine.requests[index]
    return request.get("prompt") or json.dumps([request.get("tools"), request["messages"]])


@pytest.fixture
def strict(server):
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="x", _strict_response_validation=True) as client:
        yield client


def test_a_thousand_tools_cost_little_and_one_is_found_and_called(server, strict, engine):
    engine.says(call("tool_search", query="weather forecasts"))
    engine.says(call("getForecast", city="Oslo"))
    with strict.responses.stream(model="", input=[ASK], tools=[SEARCH, *catalog()]) as stream:
        done = [e.item.type for e in stream if e.type == "response.output_item.done"]
        response = stream.get_final_response()

    assert done == ["tool_search_call", "tool_search_output", "function_call"]
    search, found, called = response.output
    assert (search.execution, search.arguments) == ("server", {"query": "weather forecasts"})
    assert ([tool.name for tool in found.tools], called.name) == (["getForecast"], "getForecast")
    assert (response.tools[0].type, response.tools[0].execution) == ("tool_search", "server")
    assert len(seen(engine, 0)) < 2500 and "Tomorrow" not in seen(engine, 0)
    assert "Tomorrow" in seen(engine, 1) and "Post entry" not in seen(engine, 1)
    if server.settings.mode == "raw":
        assert seen(engine, 1).startswith(seen(engine, 0))
    for generation in (1, 2):
        path = f"/v1/audit/sessions/{response.id}/prompt?generation={generation}"
        assert ("Tomorrow" in server.http.get(path).raise_for_status().text) == (generation == 2)


def test_a_resent_history_gives_the_prompt_that_a_stored_one_does(client, engine):
    tools = [SEARCH, *catalog(5)]
    engine.says(call("tool_search", query="weather") + call("tool_search", query="unicorns"))
    engine.says(call("getForecast", city="Oslo"))
    first = client.responses.create(input=[ASK], tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
    for asked in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [ASK, *first.output, result], "store": False},
    ):
        engine.says("Yes.")
        client.responses.create(tools=tools, **asked)
    assert seen(engine, 2) == seen(engine, 3)
    assert "can now be called: getForecast" in seen(engine, 3)
    assert "No tools found." in seen(engine, 3)


def test_another_replica_knows_which_tools_a_session_has_loaded(serve, engine, tools):
    offered = [SEARCH, tools.spec | {"defer_loading": True}, *catalog(20)]
    engine.says("Hello.")
    engine.says(call("tool_search", query="weather add"))
    engine.says("Found.")
    engine.says(call("add", a=1, b=2) + call("getForecast", city="Oslo"))
    first = serve().client
    last = first.responses.create(input="Hi", tools=offered)
    last = first.responses.create(input="Look", tools=offered, previous_response_id=last.id)
    last = serve().client.responses.create(input="Go", tools=offered, previous_response_id=last.id)
    assert sorted(item.type for item in last.output) == ["function_call", "mcp_call"]
    assert len(tools.calls) == 1 and seen(engine, 3).startswith(seen(engine, 2))


def test_a_deferred_mcp_tool_runs_only_once_it_is_found(strict, engine, tools):
    offered = [SEARCH, tools.spec | {"defer_loading": True, "server_description": "Sums"}]
    engine.says(call("add", a=1, b=2))
    engine.says(call("tool_search", query="add"))
    engine.says(call("add", a=3, b=4))
    engine.says("7")
    first = strict.responses.create(model="", input="Add", tools=offered)
    assert [(item.type, getattr(item, "status", None)) for item in first.output[1:-1]] == [
        ("mcp_call", "failed"),
        ("tool_search_call", "completed"),
        ("tool_search_output", "completed"),
        ("mcp_call", "completed"),
    ]
    assert first.output[3].tools[0].name == f"mcp_{tools.spec['server_label']}"
    assert "(Sums)" in seen(engine, 0) and len(tools.calls) == 1

    # Without its server, a tool that was found is not offered, least of all as the client's.
    engine.says(call("add", a=5, b=6))
    engine.says("I cannot.")
    later = strict.responses.create(
        model="", input="Again", tools=[SEARCH], previous_response_id=first.id
    )
    assert [item.type for item in later.output] == ["mcp_call", "message"]
    assert len(tools.calls) == 1


def test_a_forced_tool_needs_no_search_and_nothing_is_deferred_without_one(client, engine):
    engine.says(call("getForecast", city="Oslo"))
    engine.says("Hello.")
    forced = {"type": "function", "name": "getForecast"}
    response = client.responses.create(input="Hi", tools=[SEARCH, *catalog(3)], tool_choice=forced)
    client.responses.create(input="Hi", tools=catalog(3))
    assert [item.type for item in response.output] == ["function_call"]
    assert "Post entry" in seen(engine, -1)


@pytest.mark.parametrize("kind", ["bm25", "regex"])
def test_messages_has_its_own_blocks_and_they_load_the_tool_again(server, engine, kind):
    name = f"tool_search_tool_{kind}"
    tools = [{"type": f"{name}_20251119", "name": name}] + [
        {"input_schema": tool["parameters"]}
        | {key: tool[key] for key in ("name", "description", "defer_loading")}
        for tool in catalog(50)
    ]
    engine.says(call("tool_search", query="weather"))
    engine.says(call("getForecast", city="Oslo"))
    engine.says("Yes.")
    asked = {"model": "", "max_tokens": 200, "tools": tools}
    with anthropic.Anthropic(
        base_url=server.url, api_key="x", _strict_response_validation=True
    ) as client:
        with client.messages.stream(messages=[ASK], **asked) as stream:
            use, found, called = blocks = stream.get_final_message().content
        result = {"type": "tool_result", "tool_use_id": called.id, "content": "Rain"}
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        client.messages.create(messages=[ASK, *turns], **asked)

    assert (use.type, use.name, found.tool_use_id) == ("server_tool_use", name, use.id)
    assert [each.tool_name for each in found.content.tool_references] == ["getForecast"]
    assert "Tomorrow" in seen(engine, 2) and "Post entry" not in seen(engine, 2)
    if server.settings.mode == "raw":
        assert seen(engine, 2).startswith(seen(engine, 1))


@pytest.mark.parametrize("remote", [False, True])
def test_an_agent_gets_the_search_by_deferring_a_tool(serve, engine, tools, tmp_path, remote):
    def forecast(city: str) -> str:
        """Tomorrow's weather."""
        return f"Rain in {city}"

    place = {"engine": engine.url, "chat_template": CHATML, "database": f"sqlite:///{tmp_path}/a"}
    offered = [Tool(forecast, defer_loading=True), MCPServer(tools.url, defer_loading=True)]
    engine.says(call("tool_search", query="forecast add"))
    engine.says(call("forecast", city="Oslo") + call("add", a=1, b=2))
    engine.says("Rain.")
    with Agent(tools=offered, **({"server": serve().url} if remote else place)) as agent:
        result = agent.run_sync("Rain?")
    assert [each.output for each in result.calls[1:]] == ["Rain in Oslo", "3"]
    assert "Tomorrow" not in seen(engine, 0)
    assert seen(engine, 1).startswith(seen(engine, 0))


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("creating issues", "create_issue"),
        ("pull request", "listPullRequests"),
        ("search the wiki pages", "find_page"),
        ("select:search", "search"),
        ("天气", "tianqi"),
        ('"wiki" OR (NEAR * ^', "find_page"),
        ("milestone", "create_issue"),
        ("?!", None),
    ],
)
def test_what_a_query_finds_first(query, best):
    arguments = {"properties": {"due": {"description": "The milestone"}, "odd": True}}
    tools = [
        OfferedTool(name, name, "function", about, arguments if "issue" in name else {})
        for name, about in {
            "search": "Look for people.",
            "create_issue": "Open a ticket.",
            "listPullRequests": None,
            "find_page": "Search the wiki.",
            "tianqi": "查询天气预报",
        }.items()
    ]
    assert next((tool.name for tool in best_matches(tools, query)), None) == best
