"""The pool owns its connections: no request does, and none outlives the pool."""

import asyncio
import sys

import anyio
import psutil
import pytest

from tests.support import mcp_server
from tests.support.mcp_wire import call, event_stream, hold, pool_with, until, wire_server


@pytest.fixture
async def wire():
    async with wire_server() as wire:

        async def stay_open(_):
            await event_stream(wire.request)
            await anyio.sleep_forever()

        wire.on["GET"] = stay_open
        yield wire


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
async def test_a_connection_survives_the_request_that_opened_it(wire, method):
    answer = wire.on[method]
    cancelled = anyio.Event()

    async def answer_late(message):
        await cancelled.wait()
        return answer(message)

    wire.on[method] = answer_late
    async with pool_with() as pool:
        async with anyio.create_task_group() as request:
            request.start_soon(hold(pool, wire.url).list_tools)
            await until(lambda: wire.count(method))
            request.cancel_scope.cancel()
        cancelled.set()
        assert [tool.name for tool in await hold(pool, wire.url).list_tools()] == ["work"]
    assert (wire.count("initialize"), wire.count("tools/list")) == (1, 1)


async def call_for_ever(wire):
    wire.on["tools/call"] = lambda _: anyio.sleep_forever()
    async with pool_with() as pool:
        await call(hold(pool, wire.url))


@pytest.mark.parametrize("how", ["scope", "task"])
async def test_a_pool_whose_block_is_cancelled_closes_in_order(wire, how):
    scope = anyio.CancelScope()

    async def run():
        with scope:
            await call_for_ever(wire)

    before = asyncio.all_tasks()
    task = asyncio.create_task(run())
    await until(lambda: wire.count("tools/call"))
    (scope if how == "scope" else task).cancel()
    await asyncio.wait([task])
    assert [message["method"] for message in wire.seen[-2:]] == [
        "notifications/cancelled",
        "DELETE",
    ]
    await until(lambda: asyncio.all_tasks() <= before)


async def test_a_pool_closes_in_order_when_the_event_loop_ends_under_it(wire, caplog):
    async def main():
        task = asyncio.create_task(call_for_ever(wire))
        await until(lambda: wire.count("tools/call"))
        return task

    task = await asyncio.to_thread(asyncio.run, main())
    assert task.cancelled()
    assert (wire.count("DELETE"), wire.sessions) == (1, set())
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_command_is_stopped_when_the_event_loop_ends_under_its_pool():
    async def use(answered):
        command = {"command": sys.executable, "args": [mcp_server.__file__]}
        async with pool_with(mcp_servers={"shop": command}) as pool:
            await call(hold(pool), "ping")
            answered.set()
            await anyio.sleep_forever()

    async def main():
        answered = asyncio.Event()
        task = asyncio.create_task(use(answered))
        await answered.wait()
        return task, set(psutil.Process().children()) - others

    others = set(psutil.Process().children())
    task, [child] = asyncio.run(main())
    assert task.cancelled() and not child.is_running()
