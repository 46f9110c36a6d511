"""SIGHUP is logged, and the server serves on."""

import os
import signal
import threading

import psutil
import pytest

from orchestrator.testing import CHATML
from tests.support.processes import ServerProcess
from tests.support.server import wait_until


def hangups(server):
    assert server.process.poll() is None
    return server.log.read_text().count("SIGHUP")


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_cuts_no_stream_whoever_gets_it(engine, sqlite_database, tmp_path, workers):
    settings = {"engine": engine.url, "database": sqlite_database, "chat_template": CHATML}
    with ServerProcess(tmp_path / "server.log", workers=workers, **settings) as server:
        leader = server.process.pid
        wait_until(lambda: "starting" in server.log.read_text(), 90)

        def serving():
            """Each look also signals the group, so that every stage of starting gets one."""
            os.killpg(leader, signal.SIGHUP)
            assert server.process.poll() is None, server.log.read_text()
            return server.health() == 200

        wait_until(serving, 90)
        family = psutil.Process(leader).children()
        hold = threading.Event()
        engine.says("All of it.", hold=hold)
        stream = server.client.responses.create(input="Hi", stream=True)
        next(event for event in stream if event.type == "response.output_text.delta")
        for target in (leader, *(worker.pid for worker in server.workers()), -leader):
            seen = hangups(server)
            os.kill(target, signal.SIGHUP)
            wait_until(lambda seen=seen: hangups(server) > seen, 60)
        hold.set()
        assert list(stream)[-1].response.output_text == "All of it."
        assert all(child.status() != psutil.STATUS_ZOMBIE for child in family)
        server.process.terminate()
        assert server.process.wait(60) == 0
    log = server.log.read_text()
    assert "Traceback" not in log and "restarting" not in log
