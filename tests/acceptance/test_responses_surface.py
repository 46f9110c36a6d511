"""The wider Responses API: kinds of tool, replayed history, images, logprobs, lists."""

import threading

import openai
import pytest
from openai.types.responses import ResponseItemList
from openresponses_types import types as spec

from tests.support.clients import PIXEL, respond, strict_stream, strictly
from tests.support.wire import WEATHER, call, events_of, prompt

IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
DOCS = {"type": "namespace", "name": "mcp__docs", "description": "Docs.", "tools": [WEATHER, PATCH]}
HI = {"role": "user", "content": "Hi"}
AGAIN = {"role": "user", "content": "Again"}


def test_calls_in_a_namespace_come_back_with_it_and_can_be_sent_back(server, engine):
    said = call("mcp__docs__weather", city="Oslo") + call("mcp__docs__patch", input='a\n"b"')
    engine.says(said)
    engine.says("Done.")
    function, custom = respond(server, input=[HI], tools=[DOCS], stream=True)["output"]
    assert (function["namespace"], function["name"]) == ("mcp__docs", "weather")
    assert (custom["namespace"], custom["name"], custom["input"]) == (
        "mcp__docs",
        "patch",
        'a\n"b"',
    )
    outputs = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": f"result {n}"}
        for n, item in enumerate([function, custom])
    ]
    respond(server, input=[HI, function, custom, *outputs], tools=[DOCS])
    seen = engine.prompts[1].removeprefix(engine.prompts[0])
    places = [seen.index(text) for text in ("__weather", "__patch", "result 0", "result 1")]
    assert places == sorted(places)


def test_a_deferred_tool_is_offered_once_a_search_has_found_it(server, engine):
    engine.calls("tool_search", query="sky")
    engine.calls("weather", city="Oslo")
    deferred = WEATHER | {"defer_loading": True}
    first = respond(server, input="Hi", tools=[SEARCH, deferred], stream=True)
    [search] = first["output"]
    assert search["arguments"] == {"query": "sky"} and "weather" not in engine.prompts[0]
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [deferred]}
    second = respond(server, input=[found], previous_response_id=first["id"], tools=[SEARCH])
    assert second["output"][0]["name"] == "weather"


def test_additional_tools_are_offered(server, engine):
    engine.calls("patch", input="x")
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, {"type": "shell"}]}
    assert respond(server, input=[added, HI])["output"][0]["type"] == "custom_tool_call"


def test_a_hosted_tool_is_left_out_and_logged_and_cannot_be_forced(server, engine):
    engine.says("No idea.")
    hosted = [{"type": "web_search"}, {"type": "image_generation"}]
    response = respond(server, input="Hi", tools=[*hosted, WEATHER], service_tier="flex")
    assert [tool["type"] for tool in response["tools"]] == ["function"]
    assert "web_search" not in prompt(engine)
    logged = server.events(response["id"])[0].content.ignored_tools
    assert logged == ["web_search", "image_generation"]
    for forced in ({"type": "web_search_preview"}, "required"):
        with pytest.raises(openai.BadRequestError) as raised:
            server.client.responses.create(input="Hi", tools=hosted, tool_choice=forced)
        assert raised.value.param == "tool_choice"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"top_a": 0.5}, "top_a"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(server, fields, param):
    error = server.http.post("/v1/responses", json={"input": "Hi"} | fields).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", param)


def hollow(item):
    emptied = {"reasoning": {"content": []}, "mcp_call": {"output": None}}
    return item | emptied.get(item["type"], {})


def encrypted_only(item):
    return item | {"id": None, "content": []} if item["type"] == "reasoning" else item


@pytest.mark.parametrize(
    ("store", "replay"),
    [
        (True, lambda item: {"type": "item_reference", "id": item["id"]}),
        (True, lambda item: {"id": item["id"]}),
        (True, lambda item: hollow(item) | {"encrypted_content": None}),
        (False, encrypted_only),
        (False, lambda item: item),
    ],
    ids=["reference", "bare id", "hollow", "encrypted", "whole"],
)
def test_however_history_is_replayed_the_prompt_extends(server, engine, tools, store, replay):
    last = "<think>\nSo.\n</think>\n\nIt is 3."
    engine.says("<think>Add.</think>" + call("add", a=1, b=2))
    engine.says(last)
    engine.says("Still 3.")
    common = {"tools": [tools.spec], "store": store, "include": ["reasoning.encrypted_content"]}
    first = respond(server, input=[HI], **common)
    respond(server, input=[HI, *map(replay, first["output"]), AGAIN], **common)
    before = engine.prompts[1] + last
    assert (engine.prompts[2][: len(before)], len(tools.calls)) == (before, 1)


@pytest.mark.parametrize(
    ("item", "status", "param"),
    [
        ({"type": "item_reference", "id": "msg_unknown"}, 404, "input[0].id"),
        ({"type": "reasoning", "encrypted_content": "forged"}, 400, "input[0].encrypted_content"),
        ({"type": "hologram", "id": "ws_1"}, 400, "input[0].type"),
        ({"role": "user", "content": [{"type": "input_file"}]}, 400, "input[0].content[0].type"),
    ],
)
def test_an_input_with_nothing_that_can_be_read_is_refused_by_place(server, item, status, param):
    reply = server.http.post("/v1/responses", json={"input": [item]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


def test_images_in_input_and_results_go_through_chat_mode(serve, engine, tools):
    server = serve(images=True)
    engine.says(call("picture") + call("weather"))
    engine.says("Three dots.")
    offered = [tools.spec, WEATHER]
    first = respond(server, input=[{"role": "user", "content": [IMAGE]}], tools=offered)
    call_id = first["output"][-1]["call_id"]
    output = {"type": "function_call_output", "call_id": call_id, "output": [IMAGE]}
    respond(server, input=[output], previous_response_id=first["id"], tools=offered)
    assert "messages" in engine.requests[1] and prompt(engine).count(IMAGE["image_url"]) == 3


def test_logprobs_are_streamed_and_stored(server, engine):
    engine.says(["One", " two"])
    body = {"input": "Hi", "stream": True, "top_logprobs": 2}
    events = events_of(server.http.post("/v1/responses", json=body).content)
    response = strict_stream(events)
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert [(e["token"], len(e["top_logprobs"])) for e in logprobs] == [("One", 2), (" two", 2)]
    assert [entry for e in events if "delta" in e for entry in e["logprobs"]] == logprobs
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response


def test_keep_alives_are_events_that_replay(serve, engine):
    engine.says("Slow.", hold=(release := threading.Event()))
    server, live = serve(keep_alive_seconds=0.05), b""
    with server.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as reply:
        for data in reply.iter_bytes():
            if (live := live + data).count(b"event: response.in_progress") > 3:
                release.set()
    response = strict_stream(events_of(live))
    assert server.http.get(f"/v1/responses/{response['id']}?stream=true").content == live


def test_input_items_are_paged_in_either_order(server, engine):
    engine.says("Read.")
    asked = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "sun"}
    given = [HI, {"role": "assistant", "content": "Hello"}, asked, output, AGAIN]
    session = respond(server, input=given)["id"]
    page = server.http.get(f"/v1/responses/{session}/input_items?order=asc").json()
    ids = [item.id for item in strictly(ResponseItemList, page).data]
    paged = server.client.responses.input_items.list(session, limit=2)
    assert (len(paged.data), len(set(ids)), [item.id for item in paged]) == (2, 5, ids[::-1])


def test_responses_are_listed_a_page_at_a_time_without_unstored_or_deleted_ones(serve, engine):
    server, made = serve(), []
    for store in (True, False, True, True, True):
        engine.says("Yes.")
        made.append(respond(server, input="Hi", store=store)["id"])
    server.client.responses.delete(made[2])
    first = server.http.get("/v1/responses?limit=2").json()
    rest = server.http.get(f"/v1/responses?limit=2&after={first['last_id']}").json()
    assert [each["id"] for each in first["data"] + rest["data"]] == [made[4], made[3], made[0]]
    assert (first["has_more"], rest["has_more"]) == (True, False)


def test_counted_tokens_are_those_of_the_prompt(client, engine, tools):
    engine.says("One.")
    engine.says("Two.")
    parent = client.responses.create(input="Hi").id
    ask = {"input": "Again", "previous_response_id": parent, "tools": [tools.spec, WEATHER]}
    counted = client.responses.input_tokens.count(**ask).input_tokens
    assert counted == client.responses.create(**ask).usage.input_tokens


def test_with_its_spelling_every_event_fits_open_responses(serve, engine):
    kinds = {
        kind.model_fields["type"].annotation: kind
        for name, kind in vars(spec).items()
        if name.endswith("StreamingEvent")
    }
    by_name = {next(iter(names)).value: kind for names, kind in kinds.items()}
    server, seen = serve(reasoning_events="open-responses"), set()
    for finish in ("stop", "length", None):
        engine.says("<think>Hm.</think>Well." + call("weather", city="Oslo"), finish=finish)
        body = {"input": "Hi", "stream": True, "tools": [WEATHER], "top_logprobs": 1}
        for event in events_of(server.http.post("/v1/responses", json=body).content):
            strictly(by_name[event["type"]], event)
            seen.add(event["type"].removeprefix("response."))
    assert seen >= {"reasoning.delta", "reasoning.done", "completed", "incomplete", "failed"}
    engine.says("A summary.")
    strictly(
        spec.CompactResource,
        server.http.post("/v1/responses/compact", json={"input": "Hi", "model": "scripted"}).json(),
    )


@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
def test_an_image_that_no_prompt_could_show_is_refused(client, role):
    with pytest.raises(openai.BadRequestError, match="user message") as raised:
        client.responses.create(input=[HI, {"role": role, "content": [IMAGE]}])
    assert raised.value.param == "input[1].content"
