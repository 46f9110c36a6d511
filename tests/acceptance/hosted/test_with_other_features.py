"""Searches beside openai-agents, teams, compaction, re-runs and guards that ask."""

import agents
import openai
import pytest
from starlette.testclient import TestClient

from orchestrator import Agent, App, Ask, Guard, Tool, WebSearch
from orchestrator.core.problems import Problem
from orchestrator.testing import CHATML
from tests.support.searxng import Searxng, page
from tests.support.server import SECRET, Served
from tests.support.wire import call, events_of

BEES = page("https://bees.example/dance", "Dances", "Bees dance to talk.")
WASPS = page("https://wasps.example/", "Wasps", "Wasps sting.")
WEB = {"type": "web_search"}
TOOL_SEARCH = {"type": "tool_search"}
SEARCH = call("web_search", query="bees")
ASK = {"role": "user", "content": "Do bees talk?"}


@pytest.fixture(scope="module")
def shared_searxng():
    with Searxng() as searxng:
        yield searxng


@pytest.fixture
def searxng(shared_searxng):
    shared_searxng.reset()
    shared_searxng.finds(BEES)
    return shared_searxng


@pytest.fixture
def web(searxng):
    return {"web_search": {"searxng": searxng.url}}


@pytest.fixture(scope="module")
def shared_server(shared_engine, shared_searxng, tmp_path_factory):
    settings = {"chat_template": CHATML, "web_search": {"searxng": shared_searxng.url}}
    database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
    with Served(engine=shared_engine.url, database=database, **settings) as server:
        yield server


@pytest.fixture
def place(engine, sqlite_database):
    settings = {"database": sqlite_database, "secret": SECRET, "chat_template": CHATML}
    return {"engine": engine.url, **settings}


@pytest.fixture
def says(engine):
    return lambda *replies: [engine.says(reply) for reply in replies]


def forecast(city: str) -> str:
    """Tomorrow's weather."""
    return f"Rain in {city}"


def cited(response):
    [part] = response.output[-1].content
    return part.text, [each.url for each in part.annotations]


@pytest.mark.anyio
async def test_openai_agents_finds_and_calls_each_kind_of_tool(
    server, engine, tools, searxng, says
):
    def customer(id: str) -> str:
        return "Ada"

    deferred = agents.function_tool(defer_loading=True)
    offered = [
        agents.ToolSearchTool(),
        agents.WebSearchTool(),
        deferred(forecast),
        *agents.tool_namespace(name="crm", description="People", tools=[deferred(customer)]),
        agents.HostedMCPTool(tool_config=tools.spec | {"defer_loading": True}),
    ]
    says(call("tool_search", query="weather customer add"), call("forecast", city="Oslo"))
    says(call("crm__customer", id="1"), call("add", a=1, b=2) + SEARCH)
    says(call("forecast", city="Bergen"), "Bees dance [S1].")
    url = f"{server.url}/v1"
    async with openai.AsyncOpenAI(
        base_url=url, api_key="x", _strict_response_validation=True
    ) as client:
        model = agents.OpenAIResponsesModel("scripted", client)
        result = await agents.Runner.run(agents.Agent("a", model=model, tools=offered), "Go")
    assert result.final_output == "Bees dance." and len(tools.calls) == 1
    assert all(each in engine.prompts[-1] for each in ("Rain in Oslo", "Ada", "Rain in Bergen"))
    assert engine.prompts[-1].startswith(engine.prompts[1])
    assert "forecast__" not in engine.prompts[-1]


def test_a_stored_response_shows_the_results_that_are_asked_for(server, client, searxng, says):
    says(SEARCH, "Yes.")
    key = client.responses.create(input=[ASK], tools=[WEB]).id
    assert client.responses.retrieve(key).output[0].results is None
    read = client.responses.retrieve(key, include=["web_search_call.results"])
    assert [each.url for each in read.output[0].results] == [BEES["url"]]
    path = f"/v1/responses/{key}?stream=true&include=web_search_call.action.sources&include=x"
    events = events_of(server.http.get(path).content)
    done = next(each["item"] for each in events if each["type"] == "response.output_item.done")
    assert done == events[-1]["response"]["output"][0] and done["action"]["sources"]


def test_what_is_only_for_the_log_is_not_in_the_api(server, client, says):
    document = server.http.get("/openapi.json")
    assert "hosted_tool_search" not in document.text and '"hosted"' not in document.text
    says("Bees dance [S1].")
    posing = {"type": "mcp_call", "id": "1", "server_label": "a", "name": "b", "arguments": "{}"}
    posing |= {"hosted": "web_search", "output": '{"source": "S1", "url": "https://a.example"}'}
    assert cited(client.responses.create(input=[ASK, posing])) == ("Bees dance [S1].", [])


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_sources_and_loaded_tools_outlast_compaction(client, engine, tools, searxng, says):
    offered = [TOOL_SEARCH, WEB, tools.spec | {"defer_loading": True}]
    says(call("tool_search", query="add") + SEARCH, "Bees dance [S1].", "They dance [S1].")
    first = client.responses.create(input=[ASK], tools=offered)
    compacted = client.responses.compact(model="scripted", previous_response_id=first.id)
    kept = [item.to_dict() for item in compacted.output]
    searxng.finds(WASPS)

    says(call("add", a=1, b=2) + SEARCH, "Bees dance [S1]. Wasps sting [S2].")
    response = client.responses.create(input=[*kept, ASK], tools=offered)
    assert cited(response) == ("Bees dance. Wasps sting.", [BEES["url"], WASPS["url"]])
    assert len(tools.calls) == 1
    assert BEES["content"] not in engine.prompts[-1] and "mcp_" not in engine.prompts[-1]

    # Some clients keep only the summary. Its label must not come to mean another page.
    for searches in ([], [SEARCH]):
        says(*searches, "Bees dance [S1].")
        response = client.responses.create(input=[kept[-1], ASK], tools=offered)
        assert cited(response) == ("Bees dance.", [])


def test_a_search_whose_result_waited_is_in_a_resent_history_once(place, engine, says):
    offered = [TOOL_SEARCH, {"type": "function", "name": "forecast", "defer_loading": True}]
    says(call("tool_search", query="forecast"), "Done.")
    with TestClient(App(guards=[Guard(result=lambda ctx, call, text: Ask())], **place)) as http:
        output = http.post("/v1/responses", json={"input": [ASK], "tools": offered}).json()[
            "output"
        ]
        yes = {"type": "mcp_approval_response", "approve": True}
        history = [ASK, *output, yes | {"approval_request_id": output[-1]["id"]}]
        http.post("/v1/responses", json={"input": history, "tools": offered}).raise_for_status()
    assert engine.prompts[1].count("<tool_response>") == 1
    assert "can now be called: forecast" in engine.prompts[1]


def test_a_sub_agent_searches_where_its_caller_does_and_names_its_sources(place, web, says):
    researcher = Agent(tools=[WebSearch()]).as_tool("research", "Looks it up.")
    says(call("research", input="bees"), SEARCH, "Bees dance [S1].", "They do.")
    with Agent(tools=[researcher], **place, **web) as lead:
        [asked] = lead.run_sync("Go").calls
    assert asked.output == f"Bees dance.\n\nSources:\n- {BEES['url']}"


def test_an_agent_keeps_its_search_and_what_it_found_through_handoffs(place, web, engine, says):
    tools = [WebSearch(), Tool(forecast, defer_loading=True)]
    researcher = Agent(name="researcher", tools=tools, handoffs=["lead"], **web)
    says(call("transfer_to_researcher"), SEARCH + call("tool_search", query="weather"))
    says(call("transfer_to_lead"), "Bees dance [S1].")
    with Agent(name="lead", handoffs=[researcher], **place) as lead:
        assert [each.url for each in lead.run_sync("Go").citations] == [BEES["url"]]
    assert "No tools found" not in engine.prompts[-1]


def test_a_back_end_that_would_be_ignored_is_refused(place, web):
    researcher = Agent(name="researcher", tools=[WebSearch()], **web)
    other = {"web_search": {"searxng": "http://127.0.0.1:1"}}
    with pytest.raises(Problem, match="Give web_search= to the agent that a run begins with"):
        Agent(name="lead", handoffs=[researcher], **place, **other).run_sync("Go")
    with pytest.raises(Problem, match="Give web_search= to the app"):
        App(agents={"first": Agent(**place), "researcher": researcher})


def test_a_rerun_searches_the_tools_anew(server, client, engine, says):
    offered = [TOOL_SEARCH, {"type": "function", "name": "forecast", "defer_loading": True}]
    says(call("tool_search", query="forecast"), call("forecast"))
    key = client.responses.create(input=[ASK], tools=offered).id
    says(call("tool_search", query="the forecast"), call("forecast"))
    fork = server.http.post(f"/v1/audit/sessions/{key}/rerun", json={}).raise_for_status().json()
    assert client.responses.retrieve(fork["fork"]).output[-1].type == "function_call"


def test_a_rerun_with_live_tools_opens_pages_and_gives_new_labels(
    place, web, engine, searxng, says, monkeypatch
):
    url = f"{searxng.as_public_site(monkeypatch)}/a"
    searxng.serves("/a", "Eleven hives.", content_type="text/plain")
    says(SEARCH, "Yes.")
    with Agent(
        name="a", tools=[WebSearch(), Tool(forecast, defer_loading=True)], **place, **web
    ) as a:
        a.run_sync("Go")
        searxng.finds(page(url))
        says(call("web_search", query="hives"), SEARCH + call("tool_search", query="weather"))
        says(call("open_page", url=url), "Yes.")
        a.rerun_sync(live_tools=True)
    assert [engine.prompts[-1].count(f'"source":"S{n}"') for n in (1, 2, 3)] == [1, 1, 1]
    assert "Eleven hives." in engine.prompts[-1]
