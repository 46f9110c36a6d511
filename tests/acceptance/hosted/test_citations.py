"""The model cites what a search found, and each API shows that in its own way."""

import json
import random
from contextlib import ExitStack

import anthropic
import openai
import pytest
from pydantic import BaseModel
from starlette.testclient import TestClient

from orchestrator import Agent, App, Ask, Change, Cited, Deny, Guard, Log, TextDelta, WebSearch
from orchestrator.audit.inspect.reparse import reparse
from orchestrator.cli.run.narrator import Narrator
from orchestrator.cli.terminal import console
from orchestrator.testing import CHATML
from tests.support.auditing import command, verified
from tests.support.clients import chat, message, strict_stream
from tests.support.postgres import fresh_database
from tests.support.searxng import Searxng, page
from tests.support.server import SECRET, Served
from tests.support.wire import call, check_stream, events_of, prompt

BEES = page("https://bees.example/dance", "Dances", "Hives are warm. Bees dance to talk. They nap.")
WASPS = page("https://wasps.example/", "Wasps", "Wasps sting.")
SEARCH = call("web_search", query="bees")
WEB = [{"type": "web_search"}]
MESSAGES_WEB = [{"type": "web_search_20250305", "name": "web_search"}]
ASK = {"role": "user", "content": "Do bees talk?"}
MORE = {"role": "user", "content": "And?"}

WRITTEN = "Yes. 🐝 Bees dance 【S1†L2】. Wasps sting [S2, S1], says a[S1]. See [S2]."
TEXT = "Yes. 🐝 Bees dance. Wasps sting, says a[S1]. See wasps.example."
CITED = [
    ("🐝 Bees dance", BEES["url"]),
    ("Wasps sting", WASPS["url"]),
    ("Wasps sting", BEES["url"]),
    ("wasps.example", WASPS["url"]),
]


@pytest.fixture(scope="module")
def searxng():
    with Searxng() as searxng:
        searxng.finds(BEES, WASPS)
        yield searxng


@pytest.fixture(scope="module", params=["raw", "chat"])
def shared_server(request, shared_engine, searxng, tmp_path_factory):
    settings = {"mode": request.param, "web_search": {"searxng": searxng.url}}
    with ExitStack() as stack:
        database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
        if request.param == "raw":
            database = stack.enter_context(fresh_database(request.getfixturevalue("postgres")))
            settings["chat_template"] = CHATML
        yield stack.enter_context(Served(engine=shared_engine.url, database=database, **settings))
        assert verified(database).findings == []


@pytest.fixture
def answer(engine):
    """Has the model search, and then write this."""

    def answer(text=WRITTEN, **options):
        engine.says(SEARCH)
        engine.says(text, **options)

    return answer


@pytest.fixture
def make(engine, searxng, sqlite_database):
    settings = {"database": sqlite_database, "secret": SECRET, "chat_template": CHATML}
    settings |= {"tools": [WebSearch()], "web_search": {"searxng": searxng.url}}
    yield lambda **given: Agent(engine.url, **settings | given)
    assert verified(sqlite_database).findings == []


def spans(text, annotations):
    return [(text[each["start_index"] : each["end_index"]], each["url"]) for each in annotations]


def last_part(response):
    return response["output"][-1]["content"][0]


def respond(server, **body):
    reply = server.http.post("/v1/responses", json={"input": [ASK], "tools": WEB} | body)
    return reply.raise_for_status().json()


def cited(result):
    assert all(result.text[each.start : each.end] == each.text for each in result.citations)
    return [(each.text, each.url) for each in result.citations]


def test_any_chunks_give_the_same_answer_streamed_whole_and_replayed(server, answer):
    for seed in range(6):
        cuts = sorted(random.Random(seed).sample(range(1, len(WRITTEN)), 12 * seed))
        answer([WRITTEN[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        body = {"input": [ASK], "tools": WEB, "stream": True}
        stream = server.http.post("/v1/responses", json=body).content
        response = check_stream(events_of(stream))
        part = last_part(response)
        assert (part["text"], spans(TEXT, part["annotations"])) == (TEXT, CITED)
        path = f"/v1/responses/{response['id']}"
        assert server.http.get(path).json() == response
        assert server.http.get(f"{path}?stream=true").content == stream
    assert server.call(reparse(server.services.reader, response["id"])).differences == []


def test_the_official_client_reads_the_annotations_strictly(server, answer):
    answer()
    url = f"{server.url}/v1"
    with (
        openai.OpenAI(base_url=url, api_key="x", _strict_response_validation=True) as client,
        client.responses.stream(model="", input=[ASK], tools=WEB) as stream,
    ):
        added = [each for each in stream if each.type == "response.output_text.annotation.added"]
        [part] = stream.get_final_response().output[-1].content
    assert [each.annotation_index for each in added] == [0, 1, 2, 3]
    assert [each.title for each in part.annotations] == ["Dances", "Wasps", "Dances", "Wasps"]


def test_the_next_prompt_has_the_answer_as_it_was_written(server, engine, answer):
    answer()
    first = respond(server, include=["web_search_call.results"])
    bare = json.loads(json.dumps(first["output"]))
    for annotation in bare[-1]["content"][0]["annotations"]:
        for ours in ("source", "marker", "inserted"):
            annotation.pop(ours, None)
    for body in (
        {"input": [MORE], "previous_response_id": first["id"]},
        {"input": [ASK, *first["output"], MORE], "store": False},
        {"input": [ASK, *bare, MORE]},
    ):
        engine.says("They nap [S1][S7].")
        part = last_part(respond(server, **body))
        assert spans(part["text"], part["annotations"]) == [("They nap", BEES["url"])]
        assert part["text"] == "They nap."
    assert WRITTEN in prompt(engine, 2) and prompt(engine, 3) == prompt(engine, 2)
    assert "Bees dance [S1]. Wasps sting [S2] [S1], says" in prompt(engine, 4)


def test_a_session_with_no_search_keeps_its_text(server, engine):
    engine.says(WRITTEN)
    part = last_part(respond(server))
    assert (part["text"], part["annotations"]) == (WRITTEN, [])


def test_a_limit_or_a_stop_sequence_leaves_no_piece_of_a_marker(server, answer):
    answer(["Bees dance", " [S1]", ". Wasps", " [S", "2"], finish="length")
    part = last_part(respond(server))
    assert (part["text"], len(part["annotations"])) == ("Bees dance. Wasps", 1)
    answer(["Bees dance", " [S1]", "END", " more"])
    reply = message(server, tools=MESSAGES_WEB, stop_sequences=["END"])
    assert (reply["stop_sequence"], reply["content"][-1]["text"]) == ("END", "Bees dance")
    assert len(reply["content"][-1]["citations"]) == 1


def test_log_probabilities_are_those_of_the_text_that_is_shown(server, answer):
    answer(["Bees", " dance", " [", "S", "1", "]", ".", " [", "sic", "]", " "])
    part = last_part(respond(server, include=["message.output_text.logprobs"]))
    assert "".join(each["token"] for each in part["logprobs"]) == part["text"]
    assert part["text"] == "Bees dance. [sic] "


def test_messages_has_a_block_for_each_cited_place(server, engine, answer):
    answer()
    whole = message(server, messages=[ASK], tools=MESSAGES_WEB)["content"]
    answer(list(WRITTEN))
    options = {"api_key": "x", "_strict_response_validation": True}
    with (
        anthropic.Anthropic(base_url=server.url, **options) as client,
        client.messages.stream(model="", max_tokens=999, messages=[ASK], tools=MESSAGES_WEB) as got,
    ):
        streamed = [block.to_dict(exclude_none=True) for block in got.get_final_message().content]
    assert streamed[2:] == whole[2:]
    assert [(b["text"], [c["cited_text"] for c in b.get("citations", ())]) for b in whole[2:]] == [
        ("Yes. 🐝 Bees dance", ["Bees dance to talk."]),
        (". Wasps sting", ["Wasps sting.", "Hives are warm."]),
        (", says a[S1]. See wasps.example", ["Wasps sting."]),
        (".", []),
    ]
    engine.says("Bye.")
    history = [ASK, {"role": "assistant", "content": whole}, MORE]
    message(server, messages=history, tools=MESSAGES_WEB)
    assert WRITTEN in prompt(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_json_on_messages_stays_in_one_block(server, engine, answer, stream):
    written = '{"fact": "Bees dance [S1].", "from": "[S1]"}'
    answer(written)
    engine.says(written)  # raw mode has it written again, under the grammar
    shape = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    reply = message(server, tools=MESSAGES_WEB, output_config=shape, stream=stream)
    [block] = reply["content"][2:]
    assert json.loads(block["text"]) == {"fact": "Bees dance.", "from": "bees.example"}
    assert [each["url"] for each in block["citations"]] == [BEES["url"]] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_chat_counts_from_the_start_of_its_one_message(server, engine, stream):
    engine.says("I will look. " + SEARCH)
    engine.says(WRITTEN)
    reply = chat(server, web_search_options={}, stream=stream)["choices"][0]["message"]
    annotations = [each["url_citation"] for each in reply["annotations"]]
    assert reply["content"].startswith("I will look.")
    assert spans(reply["content"], annotations) == CITED


def test_a_file_is_cited_by_its_id_and_its_place(server, engine):
    engine.says("Hi.")
    ours = respond(server)["output"][-1]["id"].replace("msg_", "fs_")
    found = {"source": "S1", "file_id": "file-1", "filename": "hives.pdf", "text": "Warm."}
    search = {"type": "file_search_call", "id": ours, "status": "completed", "queries": ["hives"]}
    engine.says("Hives are warm [S1].")
    body = {"input": [ASK, search | {"results": [found]}], "stream": True}
    response = strict_stream(events_of(server.http.post("/v1/responses", json=body).content))
    [annotation] = last_part(response)["annotations"]
    shown = [annotation[key] for key in ("type", "file_id", "filename", "index")]
    assert shown == ["file_citation", "file-1", "hives.pdf", len("Hives are warm")]


def test_the_audit_shows_the_sources_and_erasure_drops_them(server, answer):
    answer()
    key = respond(server)["id"]
    database = server.settings.database
    assert f"cites │ S1 Dances {BEES['url']}" in command("show", key, database=database).text
    exported = command("export", "--format", "messages", key, database=database).out
    assert json.loads(exported)["messages"][-1]["content"] == WRITTEN
    server.http.delete(f"/v1/responses/{key}").raise_for_status()
    assert "bees.example" not in repr(server.events(key))


@pytest.mark.anyio
async def test_an_agent_has_its_citations_here_remotely_and_in_the_log(server, make, answer):
    for agent in (make(), Agent(server=server.url, tools=[WebSearch()])):
        answer()
        async with agent:
            *events, last = [event async for event in agent.stream("Do bees talk?")]
        assert (last.result.text, cited(last.result)) == (TEXT, CITED)
        assert [each.citation for each in events if type(each) is Cited] == last.result.citations
    async with Log(server=server.url) as log:
        assert (await log.load(last.result.id)).to_dict() == last.result.to_dict()


@pytest.mark.anyio
async def test_the_terminal_numbers_the_sources(make, answer, capsys):
    answer()
    narrator = Narrator(console())
    async with make() as agent:
        async for event in agent.stream("Do bees talk?"):
            narrator.tell(event)
    narrator.summary(event.result)
    printed = capsys.readouterr().out
    assert "Bees dance[1]. Wasps sting[2][1]," in printed
    assert f"[1] Dances {BEES['url']}\n[2] Wasps {WASPS['url']}\n" in printed


@pytest.mark.anyio
async def test_a_guard_reads_what_is_shown_and_its_change_moves_the_citations(make, engine, answer):
    seen = []

    def shorten(ctx, text):
        seen.append(text)
        return Change(text.replace("Yes. 🐝 ", "").replace("sting", "do harm"))

    answer()
    async with make(guards=[Guard(answer=shorten)]) as agent:
        result = await agent.run("Go")
        statements = ["Bees dance", "Wasps do harm", "Wasps do harm", "wasps.example"]
        assert (seen, [text for text, _ in cited(result)]) == ([TEXT], statements)
        engine.says("Bye.")
        await agent.run("And?", session=result.id)
    assert "Bees dance 【S1†L2】. Wasps do harm [S2, S1], says a[S1]. See [S2]." in prompt(engine)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "guard",
    [
        Guard(answer=lambda ctx, text: None),
        Guard(answer=lambda ctx, text: Ask("Sure?")),
        Guard(call=lambda ctx, call: None),
    ],
)
async def test_an_answer_that_guards_held_keeps_its_citations(make, answer, guard):
    answer()
    async with make(guards=[guard], approve=lambda call: True) as agent:
        *events, last = [event async for event in agent.stream("Go")]
    assert (last.result.text, cited(last.result)) == (TEXT, CITED)
    assert [each.citation for each in events if type(each) is Cited] == last.result.citations
    assert "".join(each.text for each in events if type(each) is TextDelta) == TEXT


@pytest.mark.anyio
async def test_a_result_that_a_guard_denied_cannot_be_cited(make, answer):
    answer("Bees dance [S1].")
    async with make(guards=[Guard(result=lambda ctx, call, text: Deny("No."))]) as agent:
        result = await agent.run("Go")
    assert (result.text, result.citations) == ("Bees dance.", [])


class Fact(BaseModel):
    fact: str


def test_a_served_agent_shows_the_citations_of_its_last_try_only(make, engine, answer):
    answer('{"wrong": "Wasps sting [S2]"}')
    engine.says('{"wrong": "Wasps sting [S2]"}')  # under the grammar
    engine.says('{"fact": "Bees dance [S1]"}')
    with TestClient(App(agents={"facts": make(output_type=Fact, mode="chat")})) as client:
        body = {"model": "facts", "input": "Go", "stream": True}
        part = last_part(check_stream(events_of(client.post("/v1/responses", json=body).content)))
    assert part["text"] == '{"fact": "Bees dance"}'
    assert spans(part["text"], part["annotations"]) == [("Bees dance", BEES["url"])]


@pytest.mark.anyio
async def test_text_before_a_call_that_a_guard_changed_keeps_its_citations(make, engine, answer):
    answer("Bees dance [S1]. So: " + call("web_search", query="secret"))
    engine.says("Done.")
    guard = Guard(answer=lambda ctx, text: None, call=lambda ctx, call: Change({"query": "bees"}))
    async with make(guards=[guard]) as agent:
        result = await agent.run("Go")
    [part] = next(item for item in result.items if item.type == "message").content
    assert spans(part.text, part.annotations) == [("Bees dance", BEES["url"])]
