"""A stop may come at any moment. It loses nothing that is known, and leaves an honest log."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import anyio
import pytest
from mcp_types import BlobResourceContents, EmbeddedResource

from orchestrator import Agent, Started, Tool
from orchestrator.audit.verify.proof import verify_log
from orchestrator.calls.mcp import results
from orchestrator.concurrency import waiting
from orchestrator.core import events as ev
from orchestrator.core import gate
from orchestrator.log.journal import Journal
from orchestrator.models.model import Model
from orchestrator.testing import ScriptedEngine
from tests.support.auditing import KEYS
from tests.support.faults import Crashes, fence, final
from tests.support.mcp_server import ToolServer
from tests.support.server import wait_until
from tests.support.wire import call

PAID = [("pay", {"amount": 120})]


def findings(server):
    return server.call(verify_log(server.services.reader.database, KEYS)).findings


def kinds(server, response_id):
    return [type(event) for event in server.events(response_id)]


def test_a_stop_while_the_gate_is_at_work_gets_the_verdict_of_a_stop(serve, engine, monkeypatch):
    server, judged, stopped = serve(), threading.Event(), threading.Event()
    judge = gate.judge

    def slow_in_a_thread(*arguments):
        verdict = judge(*arguments)
        if threading.current_thread() is not server._thread:
            judged.set()
            stopped.wait(20)
        return verdict

    monkeypatch.setattr(gate, "judge", slow_in_a_thread)
    numbers = {"type": "array", "items": {"type": "integer", "minimum": 0}}
    schema = {"type": "object", "properties": {"n": numbers}}
    strict = {"type": "function", "name": "f", "parameters": schema, "strict": True}
    engine.says([call("f", n=[1] * 8000)])
    response = server.client.responses.create(input="Go", tools=[strict], background=True)
    assert judged.wait(20)
    with ThreadPoolExecutor(1) as thread:
        cancelling = thread.submit(server.client.responses.cancel, response.id)
        wait_until(lambda: ev.StopRequested in kinds(server, response.id))
        stopped.set()
    assert cancelling.result().status == "cancelled"
    verdicts = [e.verdict for e in server.events(response.id) if type(e) is ev.BatchJudged]
    assert (verdicts, findings(server)) == (["cancelled"], [])


@pytest.fixture
def small_engine():
    with ScriptedEngine(context_length=2000) as engine:
        yield engine


def test_results_whose_tokens_are_being_counted_outlive_a_cancel(
    serve, small_engine, tools, monkeypatch
):
    counting, cancelled = [], threading.Event()
    tokenize = Model.tokenize

    async def slow_on_results(model, engine, segments):
        if segments[0].startswith("xxx"):
            counting.append(segments)
            while not cancelled.is_set():
                await anyio.sleep(0.005)
        return await tokenize(model, engine, segments)

    monkeypatch.setattr(Model, "tokenize", slow_on_results)
    server = serve(engine=small_engine.url)
    small_engine.says(call("big", size=50_000) + call("big", size=60_000))
    offered = [tools.spec | {"allowed_tools": ["big"]}]
    response = server.client.responses.create(input="Go", tools=offered, background=True)
    wait_until(lambda: len(counting) >= 2)
    with ThreadPoolExecutor(1) as thread:
        cancelling = thread.submit(server.client.responses.cancel, response.id)
        wait_until(lambda: ev.StopRequested in kinds(server, response.id))
        cancelled.set()
    calls = cancelling.result().output[1:]
    assert [each.status for each in calls] == ["completed", "completed"]
    assert all(each.output.startswith("xxx") and "[Cut:" in each.output for each in calls)
    assert findings(server) == []


def test_a_result_whose_tokens_are_being_counted_outlives_a_crash(serve, small_engine, tools):
    dying = serve(engine=small_engine.url)
    Crashes(dying, {"ada": (ev.ResultReceived, False)})
    small_engine.says(call("big", size=50_000))
    small_engine.says("Read.")
    offered = [tools.spec | {"allowed_tools": ["big"]}]
    response = dying.client.responses.create(input="Go", tools=offered, background=True, user="ada")
    wait_until(lambda: ev.ResultReceived in kinds(dying, response.id) and not dying.runtime.running)
    small_engine.reset()
    small_engine.says("Read.")
    fence(dying)
    survivor = serve(engine=small_engine.url)
    _, ran, said = final(survivor, response.id)["output"]
    assert (ran["status"], said["content"][0]["text"]) == ("completed", "Read.")
    assert "[Cut: the result has 50000 bytes" in ran["output"] and len(tools.calls) == 1
    assert findings(survivor) == []


@pytest.mark.parametrize("cancelled", [True, False])
def test_a_result_whose_file_is_being_read_outlives_a_cancel(serve, engine, monkeypatch, cancelled):
    reading, go_on = threading.Event(), threading.Event()

    async def slow(*_):
        reading.set()
        while not go_on.is_set():
            await anyio.sleep(0.005)
        return "The receipt."

    monkeypatch.setattr(results, "read_document", slow)
    server = serve()
    with ToolServer() as tools:

        @tools.shop.tool(structured_output=False)
        def order():
            file = BlobResourceContents(uri="file:///a", mime_type="application/pdf", blob="AAAA")
            return ["Ordered.", EmbeddedResource(type="resource", resource=file)]

        engine.calls("order")
        engine.says("Done.")
        offered = [tools.spec | {"allowed_tools": ["order"]}]
        response = server.client.responses.create(input="Go", tools=offered, background=True)
        assert reading.wait(20)
        server.client.responses.cancel(response.id) if cancelled else go_on.set()
        output = final(server, response.id)["output"][1]["output"]
    assert output.startswith("Ordered.") and findings(server) == []
    assert ("stopped before it was read" if cancelled else "The receipt.") in output


def ask_to_pay(server, engine, spec):
    engine.says(call("pay", amount=120))
    offered = [spec | {"require_approval": "always"}]
    asked = server.client.responses.create(input="Pay", tools=offered)
    approval = {"type": "mcp_approval_response", "approval_request_id": asked.output[-1].id}
    return {
        "input": [approval | {"approve": True}],
        "previous_response_id": asked.id,
        "tools": offered,
    }


def during_the_next_claim(server, action):
    committer = server.writer._committer
    commit = committer.commit

    async def act_first(worker, entries):
        if any(entry.claim for entry in entries):
            committer.commit = commit
            action()
        return await commit(worker, entries)

    committer.commit = act_first


def test_an_approval_that_was_stopped_during_its_claim_runs_when_it_is_sent_again(
    serve, database, engine, tools
):
    server = serve(database=database)
    approving = ask_to_pay(server, engine, tools.spec)
    running = server.runtime._worker.running
    during_the_next_claim(server, lambda: next(iter(running.values())).stop("caller_left"))
    left = server.client.responses.create(**approving)
    assert (left.status, tools.calls) == ("cancelled", [])
    for _ in range(2):
        engine.says("Paid.")
        assert server.client.responses.create(**approving).output[0].output == "paid 120"
    assert (tools.calls, findings(server)) == (PAID, [])


def test_an_approval_whose_server_was_down_runs_when_it_is_sent_again(serve, engine):
    server = serve()
    with ExitStack() as stack:
        tools = stack.enter_context(ToolServer())
        approving = ask_to_pay(server, engine, tools.spec)
        engine.says("It is down.")
        during_the_next_claim(server, stack.close)
        server.client.responses.create(**approving)
    with ToolServer(port=tools.port) as tools:
        engine.says("Paid.")
        assert server.client.responses.create(**approving).output[0].output == "paid 120"
    assert (tools.calls, findings(server)) == (PAID, [])


class Holding:
    """A tool that waits for ever, and then has to wait to clean up."""

    def __init__(self, clean_up_seconds=0.01):
        self.began, self.cleaned = asyncio.Event(), False
        self._seconds = clean_up_seconds

    async def hold(self) -> str:
        try:
            self.began.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(self._seconds)
            await asyncio.sleep(0.01)
            self.cleaned = True


@pytest.fixture
def agent_with(engine, sqlite_database):
    defaults = {"engine": engine.url, "database": sqlite_database, "mode": "chat"}
    return lambda tool, **more: Agent(**defaults, tools=[tool], **more)


async def cancelled_in_its_call(agent, tool):
    async with agent:
        events = agent.stream("Go")
        started = await anext(events)
        assert isinstance(started, Started)
        await tool.began.wait()
        result = await agent.cancel(started.id)
        await events.aclose()
    return result


@pytest.mark.parametrize("calls", [1, 2])
async def test_a_cancelled_tool_finishes_its_clean_up(agent_with, engine, calls):
    tool = Holding()
    engine.says(call("hold") * calls)
    result = await cancelled_in_its_call(agent_with(tool.hold), tool)
    assert (result.status, tool.cleaned) == ("cancelled", True)


async def test_a_tool_that_times_out_finishes_its_clean_up(agent_with, engine):
    tool = Holding()
    engine.says(call("hold"))
    engine.says("Too slow.")
    result = await agent_with(tool.hold, tool_timeout_seconds=0.05).run("Go")
    assert "Outcome unknown" in result.calls[0].error and tool.cleaned


async def test_a_tool_finishes_its_clean_up_when_its_runs_task_is_cancelled(agent_with, engine):
    tool = Holding()
    engine.says(call("hold"))
    running = asyncio.create_task(agent_with(tool.hold).run("Go"))
    await tool.began.wait()
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() and tool.cleaned


async def test_a_clean_up_that_does_not_end_is_cut_short(agent_with, engine, monkeypatch):
    monkeypatch.setattr(waiting, "CLEAN_UP_SECONDS", 0.05)
    tool = Holding(clean_up_seconds=3600)
    engine.says(call("hold"))
    result = await cancelled_in_its_call(agent_with(tool.hold), tool)
    assert (result.status, tool.cleaned) == ("cancelled", False)


async def test_a_timeout_waits_for_what_a_tool_has_shielded(agent_with, engine):
    done = []

    async def transfer():
        with anyio.CancelScope(shield=True):
            done.append("debit")
            await anyio.sleep(0.3)
            done.append("credit")
        await anyio.sleep_forever()

    engine.calls("transfer")
    engine.says("Please check.")
    await agent_with(transfer, tool_timeout_seconds=0.1).run("Go")
    assert done == ["debit", "credit"]


async def test_a_tool_that_has_handled_a_task_groups_error_is_still_cancelled(agent_with, engine):
    done = []

    async def fail():
        await asyncio.sleep(0)
        raise KeyError

    async def slow():
        with suppress(ExceptionGroup):  # on Python 3.11 this leaves the task marked as cancelling
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
        try:
            await asyncio.sleep(2)
            done.append("after the timeout")
        finally:
            await asyncio.sleep(0.01)
            done.append("cleaned up")

    engine.calls("slow")
    engine.says("Please check.")
    await agent_with(slow, tool_timeout_seconds=0.1).run("Go")
    assert done == ["cleaned up"]


async def test_a_tool_that_raises_a_base_exception_only_fails(agent_with, engine):
    async def check():
        pytest.fail("as in a user's own test")

    engine.calls("check")
    engine.says("It failed.")
    assert (await agent_with(check).run("Go")).text == "It failed."


async def test_an_approval_that_was_stopped_during_its_claim_runs_on_resume(
    agent_with, engine, monkeypatch
):
    paid, claim = [], Journal.claim

    async def pay():
        paid.append(True)

    async def cancelled_meanwhile(journal, key, event=None):
        if event:
            monkeypatch.undo()
            resuming.cancel()
            await asyncio.sleep(0.05)
        return await claim(journal, key, event)

    async with agent_with(Tool(pay, needs_approval=True)) as agent:
        engine.calls("pay")
        asked = await agent.run("Pay")
        monkeypatch.setattr(Journal, "claim", cancelled_meanwhile)
        resuming = asyncio.create_task(agent.resume(asked.id, approve=True))
        await asyncio.wait([resuming])
        assert paid == []
        engine.says("Paid.")
        for _ in range(2):
            assert (await agent.resume(asked.id, approve=True)).text == "Paid."
    assert paid == [True]
