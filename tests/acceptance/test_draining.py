"""SIGTERM and --workers, with real processes."""

import json
import resource
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import anyio
import openai
import psutil
import pytest

from orchestrator.concurrency.waiting import CLEAN_UP_SECONDS
from orchestrator.core import events as ev
from orchestrator.intake.first_commit import FirstCommit
from orchestrator.server.process import Server
from orchestrator.settings import Settings
from orchestrator.testing import CHATML
from tests.support.postgres import free_port, sql
from tests.support.processes import ServerProcess
from tests.support.server import wait_until
from tests.support.wire import check_stream, events_of


@pytest.fixture
def spawn(engine, sqlite_database, tmp_path):
    defaults = {"engine": engine.url, "database": sqlite_database, "chat_template": CHATML}
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            ServerProcess(tmp_path / "server.log", **defaults | settings)
        )


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigterm_refuses_new_work_finishes_the_foreground_and_exits_cleanly(spawn, engine):
    server, hold = spawn().ready(), threading.Event()
    engine.says("Finished in time.", hold=hold)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.client.responses.create, input="Hi")
        wait_until(lambda: engine.requests)
        server.process.terminate()
        wait_until(lambda: server.health() == 503)
        assert server.health("/health/live") == 200
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.client.responses.create(input="More")
        hold.set()
        assert running.result().output_text == "Finished in time."
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log.read_text()


def test_a_drain_hands_a_generation_over_without_waiting_for_the_lease(serve, database, engine):
    leaving = serve(database=database, lease_seconds=600, max_takeovers=0)
    engine.says("Half a thou", hold=threading.Event())
    engine.says("A whole thought.")
    stream = leaving.client.responses.create(input="Hi", background=True, stream=True)
    response_id = next(stream).response.id
    next(event for event in stream if event.type == "response.output_text.delta")
    staying = serve(database=database, lease_seconds=600)
    leaving.stop()
    with pytest.raises(openai.APIError, match="Resume the stream"):
        list(stream)
    whole = staying.http.get(f"/v1/responses/{response_id}?stream=true")
    final = check_stream(events_of(whole.content))
    assert [item["status"] for item in final["output"]] == ["incomplete", "completed"]
    assert final["status"] == "completed"  # a handover is no crash: max_takeovers does not count it
    assert engine.prompts[1] == engine.prompts[0]


def test_a_drain_lets_a_sent_call_finish_before_the_handover(serve, engine, tools):
    leaving, staying = serve(drain_seconds=60), serve()
    engine.calls("wait")
    engine.says("Done.")
    begun = leaving.client.responses.create(input="Go", tools=[tools.spec], background=True)
    wait_until(lambda: tools.calls)
    with ThreadPoolExecutor() as threads:
        threads.submit(leaving.stop)
        wait_until(lambda: leaving.runtime.unready == "shutting down")
        tools.release.set()
    *_, last = staying.client.responses.retrieve(begun.id, stream=True)
    assert (last.response.output[1].output, last.response.output_text) == ("released", "Done.")
    kinds = [type(event) for event in staying.events(begun.id)]
    assert kinds.index(ev.CallReturned) < kinds.index(ev.HandedOver) < kinds.index(ev.TakenOver)
    assert len(tools.calls) == 1


def test_foreground_work_that_outlasts_the_drain_fails_and_keeps_its_results(serve, engine, tools):
    server = serve(drain_seconds=0.05)
    engine.calls("pay", amount=3)
    engine.says("Never ending", hold=threading.Event())
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.client.responses.create, input="Go", tools=[tools.spec])
        wait_until(lambda: len(engine.requests) == 2)
        server.stop()
    response = running.result()
    assert (response.status, response.error.code) == ("failed", "shutting_down")
    assert response.output[1].output == "paid 3"


@pytest.mark.parametrize(("seconds", "code"), [(20, None), (0, "shutting_down")])
def test_a_drain_waits_for_a_request_that_is_making_its_first_commit(
    serve, engine, monkeypatch, seconds, code
):
    server = serve()
    make, committed, went_on = FirstCommit.make, threading.Event(), threading.Event()

    async def make_slowly(*arguments):
        made = await make(*arguments)
        committed.set()
        while not server.runtime._worker.draining:
            await anyio.sleep(0.01)
        await anyio.sleep(0.1)
        went_on.set()
        return made

    monkeypatch.setattr(FirstCommit, "make", make_slowly)
    engine.says("In time.")
    keyed = {"json": {"input": "Hi"}, "headers": {"idempotency-key": "k"}}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(server.http.post, "/v1/responses", **keyed)
        assert committed.wait(20)
        server.call(server.runtime.drain(seconds))
        assert went_on.is_set()
        assert (reply.result().json()["error"] or {}).get("code") == code


def test_who_follows_a_stream_on_a_draining_replica_is_told_to_resume(serve, engine):
    running, leaving, hold = serve(), serve(), threading.Event()
    engine.says("Slowly", hold=hold)
    begun = running.client.responses.create(input="Hi", background=True)
    stream = leaving.client.responses.retrieve(begun.id, stream=True)
    next(stream)
    leaving.stop()
    with pytest.raises(openai.APIError, match="Resume the stream"):
        list(stream)
    hold.set()


def test_workers_share_a_port_are_replaced_and_all_drain(spawn, engine, postgres_database):
    server = spawn(workers=2, database=postgres_database, lease_seconds=600).ready()

    def leases():
        return len(sql(postgres_database, "SELECT FROM leases"))

    wait_until(lambda: leases() == 2, 90)
    first, second = server.workers()
    for paused in (first, second):
        paused.suspend()
        engine.says("From the other one.")
        with server.client.copy(default_headers={"connection": "close"}).responses.stream(
            model="scripted", input="Hi"
        ) as stream:
            assert stream.get_final_response().output_text == "From the other one."
        paused.resume()
    first.kill()
    wait_until(lambda: leases() == 3, 90)
    workers = server.workers()
    assert len(workers) == 2 and first not in workers
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert all(map(has_ended, workers))
    assert leases() == 1  # only the killed worker has not given its lease back


def test_workers_may_open_many_files_and_do_not_outlive_a_killed_supervisor(spawn):
    server = spawn(workers=2)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE, (256, hard))
    assert server.ready().workers()[0].rlimit(resource.RLIMIT_NOFILE) == (hard, hard)
    children = psutil.Process(server.process.pid).children()
    assert len(children) >= 2
    server.process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, children)), 60)
    assert server.health() is None


@pytest.mark.parametrize("workers", [1, 2])
def test_a_start_up_error_is_one_line_and_a_failing_exit(spawn, workers):
    server = spawn(workers=workers, database=f"postgresql://me@127.0.0.1:{free_port()}/log")
    assert server.process.wait(90) == 2
    *before, error = server.log.read_text().splitlines()
    assert error.startswith("Error: The database is not available: postgresql://me@127.0.0.1")
    assert {json.loads(line)["level"] for line in before} == {"info"}


def test_sigterm_ends_a_server_whose_sqlite_file_is_locked(spawn, engine, sqlite_database):
    server = spawn(drain_seconds=0.1, lease_seconds=2).ready()
    with closing(sqlite3.connect(sqlite_database.removeprefix("sqlite:///"))) as other:
        other.execute("BEGIN IMMEDIATE")
        time.sleep(1)  # for a renewal of the lease to be waiting
        server.process.terminate()
        time.sleep(CLEAN_UP_SECONDS + 1)
    assert server.process.wait(30) == 0


async def test_a_signal_drops_no_connection_that_is_being_accepted(engine):
    class Signalled(Server):
        async def _adopt(self, accepted):
            self.handle_exit(signal.SIGTERM, None)
            await anyio.sleep(0.01)  # a busy loop
            await super()._adopt(accepted)

    server = Signalled(Settings(engine=engine.url))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        server._listeners = [listener]
        with socket.create_connection(listener.getsockname()):
            await server.main_loop()
            (connection,) = server.server_state.connections
            connection.transport.abort()
            await anyio.lowlevel.checkpoint()
