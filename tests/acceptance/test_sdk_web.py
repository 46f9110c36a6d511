"""What a web application needs of an agent: files, JSON, and runs that outlive their stream."""

import base64
import datetime
import json
import pickle
import re
from contextlib import aclosing
from pathlib import Path

import anyio
import httpx2
import pytest
from pydantic import BaseModel

from orchestrator import Agent, CallFinished, CallStarted, File, Log, Problem, Tool
from orchestrator.testing import ScriptedEngine
from tests.support.asgi import serving
from tests.support.mcp_server import PNG
from tests.support.pdf import pdf

PIXEL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


@pytest.fixture(scope="module")
def log_url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('web')}/log.db"


@pytest.fixture
def make(engine, log_url):
    return lambda **given: Agent(engine.url, database=log_url, mode="chat", **given)


def last_prompt(engine):
    return json.dumps(engine.requests[-1]["messages"])


async def test_texts_images_and_files_in_a_list_are_one_message(make, engine, tmp_path):
    (tmp_path / "notes.txt").write_text("Buy milk.")
    engine.says("Seen.")
    await make().run(["Look:", PNG, tmp_path / "notes.txt", File(pdf("Invoice 7"), name="a.pdf")])
    [message] = engine.requests[-1]["messages"]
    text, image, *files = message["content"]
    assert (text["text"], image["image_url"]["url"]) == ("Look:", PIXEL)
    for part in ("notes.txt", "Buy milk.", "a.pdf", "Invoice 7"):
        assert part in json.dumps(files)


def test_text_never_reads_a_file(tmp_path):
    (tmp_path / "private.txt").write_text("a secret")
    for text in (str(tmp_path / "private.txt"), (tmp_path / "private.txt").as_uri()):
        with pytest.raises(Problem, match=r"pass a pathlib\.Path"):
            File(text)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(Problem, match=r"missing\.png.*No such file"):
        File(tmp_path / "missing.png")


class Chart(BaseModel):
    title: str
    png: bytes


@pytest.mark.parametrize(
    ("value", "text", "images"),
    [
        (PNG, "", 1),
        (["Sales", File(PNG), PNG], '["Sales","[attachment 1]","[attachment 2]"]', 2),
        ({"chart": File(PNG)}, '{"chart":"[attachment 1]"}', 1),
        (Chart(title="Sales", png=PNG), '{"title":"Sales","png":"[attachment 1]"}', 1),
        (File(b"a,b", name="t.csv"), "[The file 't.csv':]\na,b", 0),
        (b"\xff\x00", "[A file was left out: only PDF, Word, HTML and text files can be read.]", 0),
    ],
    ids=["bytes", "list", "dict", "model", "text", "neither"],
)
async def test_a_function_returns_images_and_files(make, engine, value, text, images):
    engine.calls("draw")
    engine.says("Nice.")
    [call] = (await make(tools=[Tool(lambda: value, name="draw")]).run("Draw.")).calls
    assert (call.output, call.images) == (text, (PIXEL,) * images)
    assert last_prompt(engine).count(PIXEL) == images


class Booking(BaseModel):
    day: datetime.date


class TextOnlyVllm(ScriptedEngine):
    async def _handle(self, request):
        if b"image_url" in await request.body():
            return self._refusal(400, "scripted is not a multimodal model")
        return await super()._handle(request)


class TextOnlySglang(ScriptedEngine):
    def _page(self, name, body):
        said = {"has_image_understanding": False} if name == "model_info" else {}
        return super()._page(name, body) | said


@pytest.mark.parametrize(("kind", "name"), [(TextOnlyVllm, "vllm"), (TextOnlySglang, "sglang")])
async def test_a_model_that_takes_no_images_is_told_of_a_functions(make, kind, name):
    with kind(name) as engine:
        engine.calls("draw")
        engine.says("I cannot see it.")
        agent = make(tools=[Tool(lambda: PNG, name="draw")]).replace(engine=engine.url)
        assert (await agent.run("Draw.")).ok
        assert "1 image(s) left out" in last_prompt(engine)


async def test_events_results_and_items_are_json(make, engine):
    engine.calls("free", month=5)
    engine.says('{"day": "2030-05-01"}')
    agent = make(tools=[Tool(lambda month: "1st\u2028\n", name="free")], output_type=Booking)
    events = [event async for event in agent.stream("Book.")]
    sent = [json.loads(event.to_json()) for event in events]
    assert sent == [event.to_dict() for event in events]
    assert all(len(event.to_json().splitlines()) == 1 for event in events)
    kinds = ["started", "call_started", "call_finished", "text_delta", "finished"]
    assert list(dict.fromkeys(each["type"] for each in sent)) == kinds
    assert len({each["position"] for each in sent}) == len(sent)
    assert sent[2]["call"]["arguments"] == {"month": 5}
    assert sent[-1]["result"]["output"] == {"day": "2030-05-01"}

    result = events[-1].result
    assert json.loads(json.dumps(result.items)) == pickle.loads(pickle.dumps(result)).items
    assert result.items[-1]["content"][0]["text"] == result.items[-1].content[0].text == result.text

    engine.says("Cut", finish="length")
    cut = json.loads((await agent.run(["Book.", *result.items, "Again."])).to_json())
    assert (cut["ok"], cut["text"], cut["partial_text"]) == (False, None, "Cut")


async def test_a_denied_call_is_in_the_calls_the_stream_and_the_replay(make, engine, log_url):
    pay = Tool(lambda amount: pytest.fail("it ran"), name="pay", needs_approval=True)
    engine.calls("pay", amount=120)
    engine.says("I could not.")
    events = [e async for e in make(tools=[pay], approve=lambda _: "Too much.").stream("Pay.")]
    result = events[-1].result
    [call] = result.calls
    assert (call.status, call.error, call.arguments) == ("denied", "Too much.", {"amount": 120})
    started, finished = (e for e in events if isinstance(e, CallStarted | CallFinished))
    assert (started.call.id, finished.call) == (call.id, call)
    replayed = [event.to_dict() async for event in Log(log_url).replay(result.id)]
    assert replayed == [event.to_dict() for event in events]


class Slow:
    """A tool that takes as long as the test likes."""

    def __init__(self):
        self.begun = anyio.Event()
        self.release = anyio.Event()
        self.tool = Tool(self.work, name="work")

    async def work(self):
        self.begun.set()
        await self.release.wait()
        return "worked"


async def until_a_call(stream):
    seen = []
    async with aclosing(stream):
        async for event in stream:
            seen.append(event)
            if isinstance(event, CallStarted):
                return seen


async def sent(stream):
    return [event.to_dict() async for event in stream]


async def test_a_background_run_goes_on_and_is_followed_from_any_position(make, engine):
    slow = Slow()
    pay = Tool(lambda: "paid", name="pay", needs_approval=True)
    engine.calls("work")
    engine.calls("pay")
    engine.says("All of it is done.")

    async def approve(call):
        await anyio.sleep(0.2)  # longer than a follower takes to see the pause
        return True

    elsewhere = make(approve=approve, lease_seconds=14)  # a runtime of its own
    async with make(tools=[slow.tool, pay], approve=approve) as agent, elsewhere:
        seen = await until_a_call(agent.stream("Work.", user="ada", background=True))
        rest = elsewhere.follow(seen[-1].position, user="ada")
        slow.release.set()
        whole = [event.to_dict() for event in seen] + await sent(rest)
        result = whole[-1]["result"]
        assert result["text"] == "All of it is done."
        assert [call["output"] for call in result["calls"]] == ["worked", "paid"]
        assert (
            await sent(agent.follow(seen[0].id)) == whole == await sent(agent.follow(result["id"]))
        )
        for count, event in enumerate(whole, 1):
            assert await sent(agent.follow(event["position"])) == (whole[count:] or whole[-1:])
        with pytest.raises(Problem, match="No response"):
            await sent(agent.follow(seen[0].id, user="bob"))
        with pytest.raises(Problem, match="position"):
            await sent(agent.follow("resp_1:x"))


async def test_closing_the_agent_stops_a_background_run_so_that_it_can_be_resumed(make, engine):
    slow = Slow()
    engine.calls("work")
    async with make(tools=[slow.tool]) as agent:
        started, _ = await until_a_call(agent.stream("Work.", background=True))
        await slow.begun.wait()
    engine.says("It may have run.")
    result = await agent.resume(started.id)
    assert (result.text, [call.status for call in result.calls]) == ("It may have run.", ["failed"])


async def test_a_background_run_that_cannot_start_raises_in_its_stream(make):
    with pytest.raises(Problem, match="resp_0"):
        await sent(make().stream("Hi", session="resp_0", background=True))


async def test_the_manuals_app_carries_a_stream_on_for_a_browser_that_comes_back(make, engine):
    slow = Slow()
    engine.calls("work")
    engine.says("Done.")
    manual = (Path(__file__).parents[2] / "docs/web.md").read_text("utf-8")
    [code] = [b for b in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "FastAPI" in b]
    names = {"agent": make(tools=[slow.tool])}
    exec(code, names)

    async with serving(names["app"]) as url, httpx2.AsyncClient(trust_env=False) as browser:
        async with browser.stream("GET", f"{url}/ask?text=Work") as reply:
            position = (await anext(reply.aiter_lines())).removeprefix("id: ")
        await slow.begun.wait()
        slow.release.set()
        rest = await browser.get(f"{url}/ask?text=Work", headers={"last-event-id": position})
    first, *_, last = map(json.loads, re.findall("^data: (.*)", rest.text, re.MULTILINE))
    assert (first["type"], last["result"]["text"]) == ("call_started", "Done.")
