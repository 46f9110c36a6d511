"""Random scripts of chunk cuts, finish reasons, broken calls and engine faults."""

import json
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import count

import pytest

from orchestrator.api.responses.view import ResponsesView
from orchestrator.core.events import Dispatched
from orchestrator.core.fold import fold
from orchestrator.testing import CHATML
from tests.support.server import wait_until
from tests.support.wire import WEATHER, call, check_stream, events_of, without_ids

BROKEN = ['{"text": "a",,}}\n</tool_call>', '{"text": "cut sho', "{'text': 1}}\n</tool_call>"]


@dataclass
class Generation:
    text: str
    finish: str | None  # "refused": the engine answers 400
    sound: bool
    served: list[str]
    handed_back: int

    @property
    def passes(self):
        return self.finish == "stop" and self.sound


def random_script(rng):
    script, serial = [], count()
    while not script or (script[-1].passes and script[-1].served and not script[-1].handed_back):
        text = rng.choice(["", "<think>\nIs a < b?\n</think>\n\n"])
        text += rng.choice(["", "Well, <b>é</b>.", "Line\n\nnext <tool"])
        served, handed_back, sound = [], 0, True
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3]) if len(script) < 4 else 0):
            kind = rng.choices(["server", "client", "broken"], [12, 2, 2])[0]
            if kind == "server":
                served.append(f"</tool_call> {next(serial)}")
                text += "\n" + call("echo", text=served[-1])
            elif kind == "client":
                handed_back += 1
                text += call("weather", city="Oslo")
            else:
                name = rng.choice(["echo", "weather"])
                text += f'<tool_call>\n{{"name": "{name}", "arguments": {rng.choice(BROKEN)}'
                sound = False
                break
        faults = ["length", "abort", "error", None] + ["refused"] * bool(script)
        finish = "stop" if rng.random() < 0.75 else rng.choice(faults)
        script.append(Generation(text or "Done.", finish, sound, served, handed_back))
    return script


def perform(script, engine, rng):
    for generation in script:
        if generation.finish == "refused":
            engine.fails(400)
            continue
        text = generation.text
        cuts = sorted(rng.sample(range(1, len(text)), rng.randrange(len(text) // 2)))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        engine.says(chunks, finish=generation.finish, delay=rng.choice([0, 0.0002]))


def frames_in_log(server, response_id):
    changes = []
    state = fold(server.events(response_id), changes)
    return b"".join(ResponsesView(state).frames(changes))


@pytest.mark.parametrize("seed", range(4))
def test_random_scripts_keep_the_guarantees(server, engine, tools, seed):
    rng = random.Random(seed)
    for _ in range(10):
        script = random_script(rng)
        passed = [text for generation in script if generation.passes for text in generation.served]
        body = {"input": "Go", "tools": [tools.spec, WEATHER]}
        tools.reset()
        perform(script, engine, rng)
        live = b""
        with server.http.stream("POST", "/v1/responses", json=body | {"stream": True}) as reply:
            response_id = reply.headers["x-request-id"]
            for data in reply.iter_bytes():
                # Logged first: what has arrived, and what has been called, is already on disk.
                live, called = live + data, len(tools.calls)
                assert frames_in_log(server, response_id).startswith(live)
                assert sum(isinstance(e, Dispatched) for e in server.events(response_id)) >= called
        streamed = check_stream(events_of(live))

        # The gate: only the calls of batches that passed were sent or handed back.
        assert sorted(arguments["text"] for _, arguments in tools.calls) == sorted(passed), script
        handed_back = sum(item["type"] == "function_call" for item in streamed["output"])
        assert handed_back == (script[-1].handed_back if script[-1].passes else 0), script

        # Earlier work is kept, however it ended.
        assert [item["output"] for item in streamed["output"] if item.get("output")] == passed

        # One answer: stored, replayed, and whole from other cuts of the same text.
        assert server.http.get(f"/v1/responses/{response_id}").json() == streamed
        assert frames_in_log(server, response_id) == live
        perform(script, engine, rng)
        whole = server.http.post("/v1/responses", json=body).json()
        assert without_ids(whole["output"]) == without_ids(streamed["output"]), json.dumps(whole)
        assert (whole["status"], whole["ended_by"]) == (streamed["status"], streamed["ended_by"])


def test_nothing_is_shown_or_sent_while_the_log_cannot_be_written(serve, engine, tools, tmp_path):
    server = serve()
    engine.says("Paying." + call("pay", amount=1))
    engine.says("Paid.")
    body = {"input": "Go", "tools": [tools.spec], "stream": True}
    server.http.post("/v1/responses/input_tokens", json=body)
    server.call(server.services.store.keep_template(CHATML.read_text()))
    with closing(sqlite3.connect(tmp_path / "log.db")) as blocker, ThreadPoolExecutor() as thread:
        blocker.execute("BEGIN IMMEDIATE")
        request = server.http.build_request("POST", "/v1/responses", json=body)
        head = thread.submit(server.http.send, request, stream=True)
        runs = server.runtime._worker.running
        wait_until(lambda: any(run.state.dispatched for run in list(runs.values())))
        wait_until(lambda: server.writer.stalled_for > 0.3)
        assert (head.done(), tools.calls) == (False, [])
        blocker.rollback()
        assert b"response.completed" in head.result().read()
    assert tools.calls == [("pay", {"amount": 1})]
