"""One session with web search, file search and code, through the official clients."""

import agents
import openai
import pytest

from orchestrator.testing import CHATML
from tests.support.auditing import command
from tests.support.searxng import Searxng, page
from tests.support.server import Served
from tests.support.stores import store_of, strict_anthropic, strict_openai
from tests.support.wire import call, check_stream, events_of

RESULTS = ["web_search_call.results", "file_search_call.results", "code_interpreter_call.outputs"]
CALLS = ["web_search_call", "file_search_call", "code_interpreter_call"]
ANSWER = "A hive has 50,000 bees [S1]. We keep 3 hives [S2]."


@pytest.fixture(scope="module")
def searxng():
    with Searxng() as searxng:
        searxng.finds(page("https://bees.example/hives", "Hives", "A hive has 50,000 bees."))
        yield searxng


def script(engine):
    engine.says(call("web_search", query="bees in a hive"))
    engine.says(call("file_search", query="our hives"))
    engine.says(call("code_interpreter", code="bees = 50_000 * 3\nprint(bees)"))
    engine.says(ANSWER)


def our_store(server):
    return store_of(strict_openai(server), {"hives.md": "We keep 3 hives."})


@pytest.mark.parametrize("store", [True, False])
async def test_openai_agents_runs_all_three_and_goes_on_from_its_own_history(
    serve, engine, searxng, store
):
    server = serve(web_search={"searxng": searxng.url})
    tools = [
        agents.WebSearchTool(),
        agents.FileSearchTool([our_store(server)], include_search_results=True),
        agents.CodeInterpreterTool({"type": "code_interpreter", "container": {"type": "auto"}}),
    ]
    script(engine)
    engine.says(call("code_interpreter", code="print(bees + 1)"))
    engine.says("One more.")
    async with openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="x", _strict_response_validation=True
    ) as client:
        agent = agents.Agent(
            "keeper",
            model=agents.OpenAIResponsesModel("scripted", client),
            tools=tools,
            model_settings=agents.ModelSettings(store=store, response_include=RESULTS),
        )
        first = agents.Runner.run_streamed(agent, "How many bees do we have?")
        async for _ in first.stream_events():
            pass
        more = [*first.to_input_list(), {"role": "user", "content": "And a queen?"}]
        second = await agents.Runner.run(agent, more)

    *calls, message = [item.raw_item for item in first.new_items]
    assert [(each.type, each.status) for each in calls] == [(kind, "completed") for kind in CALLS]
    assert first.final_output == "A hive has 50,000 bees. We keep 3 hives."
    assert [each.type for each in message.content[0].annotations] == [
        "url_citation",
        "file_citation",
    ]
    assert second.new_items[0].raw_item.outputs[0].logs.strip() == "150001"
    assert engine.prompts[4].startswith(engine.prompts[3] + ANSWER)


def test_the_anthropic_sdk_searches_and_runs_code(serve, engine, searxng):
    server = serve(web_search={"searxng": searxng.url})
    engine.says(call("web_search", query="bees") + call("code_interpreter", code="print(6 * 7)"))
    engine.says("A hive has 50,000 bees [S1].")
    with strict_anthropic(server) as client:
        message = client.messages.create(
            model="scripted",
            max_tokens=500,
            messages=[{"role": "user", "content": "How many?"}],
            tools=[
                {"type": "web_search_20250305", "name": "web_search"},
                {"type": "code_execution_20250825", "name": "code_execution"},
            ],
        )
    _, _, pages, run, text, *_ = message.content
    assert (pages.content[0].title, run.content.stdout.strip()) == ("Hives", "42")
    assert text.citations[0].url == "https://bees.example/hives"
    assert message.usage.server_tool_use.web_search_requests == 1


def test_a_session_with_all_three_replays_where_none_can_run(engine, searxng, database):
    place = {"engine": engine.url, "database": database, "chat_template": CHATML}
    with Served(**place, web_search={"searxng": searxng.url}) as server:
        store_id = our_store(server)
        tools = [
            {"type": "web_search"},
            {"type": "file_search", "vector_store_ids": [store_id]},
            {"type": "code_interpreter", "container": {"type": "auto"}},
        ]
        script(engine)
        body = {"input": "How many bees?", "tools": tools, "include": RESULTS, "stream": True}
        live = server.http.post("/v1/responses", json=body).content
        server.client.vector_stores.delete(store_id)
    response = check_stream(events_of(live))
    assert [item["type"] for item in response["output"]] == [*CALLS, "message"]

    searched = len(searxng.searches)
    with Served(**place, code_interpreter={"sandbox": "off"}) as bare:
        path = f"/v1/responses/{response['id']}"
        assert bare.http.get(f"{path}?stream=true").content == live
        assert bare.http.get(path).json() == response
        script(engine)
        fork = bare.http.post(f"/v1/audit/sessions/{response['id']}/rerun", json={})
        assert fork.status_code == 200, fork.text
    assert engine.prompts[4:] == engine.prompts[:4]
    assert len(searxng.searches) == searched
    assert command("verify", database=database).code == 0
    shown = command("show", response["id"], database=database).text
    assert all(text in shown for text in ("bees.example", "hives.md", "150000"))
