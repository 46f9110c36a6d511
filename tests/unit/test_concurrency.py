"""The rule for tasks and cancellation."""

import asyncio
import sys
import weakref
from contextvars import ContextVar
from functools import partial

import anyio
import pytest

from orchestrator.concurrency import waiting
from orchestrator.concurrency.tasks import open_tasks
from orchestrator.concurrency.threads import import_in_thread, in_thread
from orchestrator.concurrency.waiting import cancelled_once, together, until_first_ends


async def fail():
    raise KeyError("as it is")


async def test_tasks_serve_a_cancelled_block_until_it_has_been_left():
    asked, answered, ended = anyio.Event(), anyio.Event(), []

    async def serve():
        try:
            await asked.wait()
            answered.set()
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    with anyio.CancelScope() as scope:
        async with open_tasks() as tasks:
            tasks.start("serve", serve)
            scope.cancel()
            try:
                await anyio.sleep_forever()
            finally:
                with anyio.fail_after(10, shield=True):
                    await anyio.sleep(0.01)
                    asked.set()
                    await answered.wait()
    assert scope.cancelled_caught and ended


async def test_a_blocks_error_is_raised_as_it_is_and_a_tasks_error_stops_nothing(caplog):
    with pytest.raises(ZeroDivisionError):
        async with open_tasks() as tasks:
            tasks.start("doomed", fail)
            await anyio.wait_all_tasks_blocked()
            raise ZeroDivisionError
    assert "task='doomed'" in caplog.text


async def test_only_a_task_of_one_caller_gets_that_callers_context():
    who, seen = ContextVar("who", default=None), []

    async def look():
        seen.append(who.get())

    async with open_tasks() as tasks:
        who.set("ada")
        tasks.start("own", look)
        tasks.start_shared("shared", look)
        await anyio.wait_all_tasks_blocked()
    assert seen == ["ada", None]


async def test_work_done_together_ends_before_its_first_error_is_raised():
    ended = []

    async def slow():
        await anyio.sleep(0.01)
        ended.append(True)

    with pytest.raises(KeyError, match="as it is"):
        await together([fail, slow])
    assert ended


@pytest.mark.parametrize("works", [(fail, anyio.sleep_forever), (anyio.sleep_forever, fail)])
async def test_whichever_ends_first_cancels_the_other(works):
    with pytest.raises(KeyError, match="as it is"):
        await until_first_ends(*works)


async def test_a_value_that_cancelled_work_still_returns_is_kept():
    async def stubborn():
        try:
            await anyio.sleep_forever()
        except asyncio.CancelledError:
            await anyio.sleep(0.01)
            return "kept"

    with anyio.move_on_after(0.01) as scope:
        value = await cancelled_once(stubborn)
        await anyio.sleep_forever()
    assert (value, scope.cancelled_caught) == ("kept", True)


async def test_work_cannot_swallow_the_cancellation_of_its_callers_task():
    began = anyio.Event()

    async def stubborn():
        began.set()
        try:
            await anyio.sleep_forever()
        except asyncio.CancelledError:
            return "swallowed"

    caller = asyncio.create_task(cancelled_once(stubborn))
    await began.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert caller.cancelled()


async def test_a_chore_that_awaits_something_cancelled_is_restarted_and_stops_no_other():
    runs, restarted = [], anyio.Event()

    async def chore():
        runs.append(True)
        if len(runs) == 1:
            future = asyncio.get_running_loop().create_future()
            future.cancel()
            await future
        restarted.set()

    async with open_tasks() as tasks:
        tasks.start_chore("stray", chore)
        with anyio.fail_after(10):
            await restarted.wait()
        assert tasks.broken_chore is None


async def test_a_chore_that_other_code_has_cancelled_is_broken():
    async with open_tasks() as tasks:
        tasks.start_chore("victim", anyio.sleep_forever)
        await anyio.wait_all_tasks_blocked()
        next(task for task in asyncio.all_tasks() if task.get_name() == "victim").cancel()
        await anyio.wait_all_tasks_blocked()
        assert tasks.broken_chore == "victim"


async def test_our_threads_do_not_wait_for_those_of_the_users_program():
    users = anyio.to_thread.current_default_thread_limiter()
    borrowers = range(int(users.total_tokens))
    for each in borrowers:
        users.acquire_on_behalf_of_nowait(each)
    try:
        with anyio.fail_after(10):
            assert await in_thread(abs, -1) == 1
    finally:
        for each in borrowers:
            users.release_on_behalf_of(each)


async def test_a_shield_that_never_ends_puts_a_cancellation_off_only_for_a_while(monkeypatch):
    async def stubborn():
        with anyio.CancelScope(shield=True):
            await anyio.sleep_forever()

    monkeypatch.setattr(waiting, "CLEAN_UP_SECONDS", 0.05)
    with anyio.move_on_after(0.01) as scope:
        await cancelled_once(stubborn)
    assert scope.cancelled_caught


async def test_a_reused_task_lets_go_of_its_work_and_ends_with_its_group():
    ran, before = [], asyncio.all_tasks()

    async def note():
        ran.append(asyncio.current_task())

    async with open_tasks() as tasks:
        for _ in range(2):
            work = partial(note)
            held = weakref.ref(work)
            tasks.start_reusing("noting", work)
            del work
            await anyio.wait_all_tasks_blocked()
            assert ran[-1] is ran[0] and held() is None
    assert len(ran) == 2 and asyncio.all_tasks() <= before


async def test_two_ways_into_modules_that_import_each_other_both_succeed(tmp_path, monkeypatch):
    pause = "import time; time.sleep(0.05)"
    (tmp_path / "ring_a.py").write_text(f"{pause}; A = 1; import ring_b; B = ring_b.B")
    (tmp_path / "ring_b.py").write_text("import ring_a; A = ring_a.A; B = 2")
    monkeypatch.syspath_prepend(tmp_path)

    async def second():
        while "ring_a" not in sys.modules:
            await anyio.sleep(0.001)
        return await import_in_thread("ring_b")

    a, b = await together([partial(import_in_thread, "ring_a"), second])
    assert (a.B, b.A) == (2, 1)
