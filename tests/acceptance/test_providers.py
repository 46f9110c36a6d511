"""The call pipeline serves any provider, and Python functions are one."""

import threading
from concurrent.futures import ThreadPoolExecutor

from orchestrator import Agent
from orchestrator.audit.verify.proof import verify_log
from orchestrator.calls.provider import Returned
from orchestrator.core import display, ids
from orchestrator.core.events import CallResult
from orchestrator.core.items import FunctionCallOutput, user_message
from orchestrator.core.request import Request
from orchestrator.core.tools import ListedTool
from orchestrator.intake.order import Order
from orchestrator.runtime.feed import outcome
from orchestrator.testing import Reply
from tests.support.auditing import KEYS
from tests.support.wire import call

WORD = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}


class Dictionary:
    display = "definition"

    def __init__(self):
        self.calls, self.released = [], False

    async def list_tools(self):
        return [ListedTool("define", WORD)]

    async def call(self, name, arguments, context):
        self.calls.append((arguments["word"], context.item_id))
        return Returned("ok", CallResult(f"{arguments['word']}: a word"))

    def release(self):
        self.released = True


def definition(state, call, status, result):
    item_id = ids.item_id("def", state.id, call.slot)
    return FunctionCallOutput(id=item_id, output=result.output or status)


def test_a_third_provider_passes_the_same_gate_and_is_shown_in_its_own_way(
    serve, engine, monkeypatch
):
    monkeypatch.setitem(
        display.DISPLAYS, "definition", display.Display(lambda *_: None, definition)
    )
    server, dictionary = serve(), Dictionary()
    engine.says(call("define", word="fold") + call("define", word=7))
    engine.says(call("define", word="cut"), finish="length")

    async def run():
        order = Order(Request(input=[user_message("Go")]), providers={"words": dictionary})
        return await outcome(await server.runtime.start(order))

    state = server.call(run())
    shown = server.http.get(f"/v1/responses/{state.id}").json()["output"]
    assert [item["output"] for item in shown] == ["fold: a word", "failed", "incomplete"]
    assert (dictionary.calls, dictionary.released) == ([("fold", shown[0]["id"])], True)
    assert server.call(verify_log(server.services.reader.database, KEYS)).intact


def test_an_agents_functions_are_logged_as_no_server_and_shown_as_one(serve, engine):
    def ping() -> str:
        return "pong"

    server = serve()
    engine.says(call("ping"))
    engine.says("Done.")
    with Agent(config=server.settings, tools=[ping]) as agent:
        result = agent.run_sync("Go")
    assert server.events(result.id)[0].content.request.tools == []
    shown = server.http.get(f"/v1/responses/{result.id}").json()
    assert shown["tools"] == [
        {"type": "mcp", "server_label": "python", "require_approval": "never"}
    ]
    assert [item["type"] for item in shown["output"]] == ["mcp_list_tools", "mcp_call", "message"]


def test_sync_tools_that_wait_for_other_sync_tools_never_run_out_of_threads(
    engine, sqlite_database
):
    width = 45  # more than the threads of any shared pool
    all_waiting = threading.Barrier(width)

    def leaf() -> str:
        return "leaf"

    def delegate() -> str:
        all_waiting.wait(30)
        return inner.run_sync("Inner").text

    def answer(body):
        if body["messages"][-1]["role"] == "tool":
            return Reply(body["messages"][-1]["content"])
        return Reply(call(body["tools"][0]["function"]["name"]))

    engine.respond(answer)
    settings = {"engine": engine.url, "database": sqlite_database, "mode": "chat"}
    with (
        Agent(**settings, tools=[leaf]) as inner,
        Agent(**settings, tools=[delegate]) as outer,
        ThreadPoolExecutor(width) as threads,
    ):
        results = list(threads.map(outer.run_sync, ["Outer"] * width))
    assert {result.text for result in results} == {"leaf"}
