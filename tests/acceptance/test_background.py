"""Background responses, cancelling, resuming, and callers who leave or lag."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from orchestrator.core import events as ev
from tests.support.faults import final, query
from tests.support.server import wait_until
from tests.support.wire import call, check_stream, events_of


@pytest.fixture
def replicas(serve, database):
    return serve(database=database), serve(database=database)


def send(server, body):
    """A request whose reply nobody reads."""
    data = json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = b"POST /v1/responses HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    connection.sendall(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(data), data))
    return connection


def only_id(server):
    return wait_until(lambda: query(server, "SELECT id FROM responses"))[0].id


def test_a_background_response_is_polled_and_continued_on_another_replica(replicas, engine, tools):
    here, there = replicas
    engine.calls("wait")
    engine.says("Done.")
    engine.says("Again.")
    begun = here.client.responses.create(input="Go", tools=[tools.spec], background=True)
    assert (begun.status, begun.background, begun.output) == ("queued", True, [])
    wait_until(lambda: tools.calls)
    running = there.client.responses.retrieve(begun.id)
    assert (running.status, running.output[-1].status) == ("in_progress", "in_progress")
    tools.release.set()
    assert final(here, begun.id)["status"] == "completed"
    child = there.client.responses.create(input="More", previous_response_id=begun.id)
    assert child.output_text == "Again."
    assert "released" in engine.prompts[-1]


def test_a_background_response_must_be_stored(client):
    with pytest.raises(openai.BadRequestError, match="store"):
        client.responses.create(input="Go", background=True, store=False)


def test_a_stream_resumes_from_any_number_live_ended_and_after_a_restart(
    replicas, serve, database, engine, tools
):
    here, there = replicas
    hold = threading.Event()
    engine.says(["<think>", "Add.", "</think>", call("add", a=1, b=2)])
    engine.says(["It ", "is ", "3."], hold=hold)
    body = {"input": "Go", "tools": [tools.spec], "background": True, "stream": True}
    seen = []
    with here.http.stream("POST", "/v1/responses", json=body) as reply:
        for line in reply.iter_lines():
            seen += events_of(line.encode())
            if seen and seen[-1].get("delta") == "3.":
                break  # leaving a background stream cancels nothing
    url = f"/v1/responses/{seen[0]['response']['id']}?stream=true&starting_after="
    places = range(-1, len(seen) + 2)  # some are still to come
    live = [
        server.http.send(server.http.build_request("GET", f"{url}{after}"), stream=True)
        for after, server in zip(places, replicas * len(places), strict=False)
    ]
    hold.set()
    streams = [events_of(reply.read()) for reply in live]
    whole = streams[0]
    assert check_stream(whole)["status"] == "completed"
    assert whole[: len(seen)] == seen
    assert streams == [whole[after + 1 :] for after in places]
    assert events_of(there.http.get(f"{url}3").content) == whole[4:]
    here.stop()
    there.stop()
    restarted = serve(database=database)
    for after in range(-1, len(whole) + 1):
        assert events_of(restarted.http.get(f"{url}{after}").content) == whole[after + 1 :]


def test_a_cancel_from_another_replica_aborts_the_engine_and_keeps_results(replicas, engine, tools):
    here, there = replicas
    engine.calls("pay", amount=5)
    engine.says(["Then ", call("pay", amount=6)], hold=threading.Event())
    stream = here.client.responses.create(
        input="Go", tools=[tools.spec], background=True, stream=True
    )
    response_id = next(stream).response.id
    next(event for event in stream if event.type == "response.output_text.delta")
    cancelled = there.client.responses.cancel(response_id)
    assert (cancelled.status, cancelled.output[1].output) == ("cancelled", "paid 5")
    *_, last = stream
    assert (last.type, last.response) == ("response.incomplete", cancelled)
    wait_until(lambda: engine.aborted == 1)
    assert tools.calls == [("pay", {"amount": 5})]
    assert here.client.responses.cancel(response_id) == cancelled


def test_after_a_cancel_during_a_call_the_model_is_told_that_it_may_have_run(serve, engine, tools):
    server = serve()
    engine.says(call("pay", amount=5) + call("wait"))
    engine.says("I see.")
    begun = server.client.responses.create(input="Go", tools=[tools.spec], background=True)
    wait_until(lambda: any(type(event) is ev.CallReturned for event in server.events(begun.id)))
    cancelled = server.client.responses.cancel(begun.id)
    assert [item.status for item in cancelled.output[1:]] == ["completed", "failed"]
    server.client.responses.create(input="So?", previous_response_id=begun.id, tools=[tools.spec])
    assert "paid 5" in engine.prompts[-1] and "may have run" in engine.prompts[-1]
    assert len(tools.calls) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_cancels_the_generation(serve, engine, stream):
    server = serve()
    engine.says("On and on", hold=threading.Event())
    with send(server, {"input": "Go", "stream": stream}):
        wait_until(lambda: engine.requests)
    assert final(server, only_id(server))["status"] == "cancelled"
    wait_until(lambda: engine.aborted == 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_sent_for_a_caller_who_leaves_finishes_and_is_recorded(serve, engine, tools, stream):
    server = serve()
    engine.calls("wait")
    with send(server, {"input": "Go", "tools": [tools.spec], "stream": stream}):
        wait_until(lambda: tools.calls)
    response_id = only_id(server)
    wait_until(lambda: type(server.events(response_id)[-1]) is ev.StopRequested)
    tools.release.set()
    response = final(server, response_id)
    assert (response["status"], response["output"][1]["output"]) == ("cancelled", "released")
    assert len(engine.requests) == 1


def test_a_reader_who_stalls_is_not_buffered_for_and_delays_nobody(serve, engine):
    server, chunk = serve(), "x" * 4000
    engine.says([chunk] * 2500)
    engine.says("Quick.")
    with send(server, {"input": "Go", "stream": True}) as stalled:
        response_id = only_id(server)
        wait_until(lambda: query(server, "SELECT 1 FROM responses WHERE status = 'completed'"), 60)
        assert server.client.responses.create(input="Hi").output_text == "Quick."
        transports = [each.transport for each in server._server.server_state.connections]
        assert 0 < max(each.get_write_buffer_size() for each in transports) < 2_000_000
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += stalled.recv(1 << 20)
    assert received.count(b"event: response.output_text.delta") == 2500
    assert response_id.encode() in received


def test_a_stream_that_the_engine_cuts_off_fails_and_keeps_its_text(serve, engine):
    server = serve()
    engine.says("Half a sent", finish=None)
    response = final(server, server.client.responses.create(input="Go", background=True).id)
    assert response["status"] == "failed"
    assert response["output"][0]["content"][0]["text"] == "Half a sent"


def test_a_response_can_be_continued_elsewhere_the_moment_it_completes(replicas, engine):
    def converse(number):
        parent = None
        for turn in range(4):
            stream = replicas[turn % 2].client.responses.create(
                input=f"Turn {number}.{turn}", previous_response_id=parent, stream=True
            )
            parent = next(e for e in stream if e.type == "response.completed").response.id

    for _ in range(16):
        engine.says("Yes.")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, range(4)))
    assert sorted(each.count("Yes.") for each in engine.prompts) == sorted([0, 1, 2, 3] * 4)
