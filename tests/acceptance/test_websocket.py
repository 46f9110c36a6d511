"""WebSocket mode of /v1/responses."""

import json
import threading

import pytest
from openai.types.responses import ResponseSteerFailedEvent
from openai.types.responses.responses_server_event import ResponseWsError
from websockets.exceptions import ConnectionClosedError

from tests.support.clients import connect, next_turn, strict_stream, strictly, turn
from tests.support.server import wait_until
from tests.support.wire import WEATHER, events_of, prompt


def create(socket, **fields):
    socket.send(json.dumps({"type": "response.create", **fields}))


def error_of(events):
    error = strictly(ResponseWsError, events[-1])
    return error.status, error.error.code


def test_the_sdk_gets_the_events_that_a_replay_gives(server, engine, tools):
    engine.calls("add", a=1, b=2)
    engine.says("<think>So.</think>It is 3.")
    events = []
    with server.client.responses.connect() as connection:
        connection.response.create(input="1+2?", tools=[tools.spec])
        while not events or events[-1]["type"] != "response.completed":
            events.append(json.loads(connection.recv_bytes()))
    session = strict_stream(events)["id"]
    assert events_of(server.http.get(f"/v1/responses/{session}?stream=true").content) == events


def test_unstored_turns_chain_in_their_connection_and_nowhere_else(server, engine):
    engine.calls("weather", city="Oslo")
    engine.says("Sunny.")
    common = {"store": False, "tools": [WEATHER]}
    with connect(server) as socket, connect(server) as other:
        warm = strict_stream(turn(socket, input="Warm", generate=False, **common))
        assert (warm["output"], warm["status"], engine.requests) == ([], "completed", [])
        first = strict_stream(turn(socket, input="Ask", previous_response_id=warm["id"], **common))
        call_id = first["output"][0]["call_id"]
        output = {"type": "function_call_output", "call_id": call_id, "output": "sun"}
        common |= {"input": [output], "previous_response_id": first["id"]}
        assert error_of(turn(other, **common)) == (400, "previous_response_not_found")
        strict_stream(turn(socket, **common))
    places = [prompt(engine).index(text) for text in ("Warm", "Ask", "Oslo", "sun")]
    assert places == sorted(places) and "Oslo" not in repr(server.events(first["id"]))


def test_an_unstored_approval_runs_once(server, engine, tools):
    engine.calls("pay", amount=5)
    engine.says("Paid.")
    common = {"store": False, "tools": [tools.spec | {"require_approval": "always"}]}
    with connect(server) as socket:
        asked = strict_stream(turn(socket, input="Pay", **common))
        answer = {"type": "mcp_approval_response", "approve": True}
        answer["approval_request_id"] = asked["output"][-1]["id"]
        done = turn(socket, input=[answer], previous_response_id=asked["id"], **common)
    assert (strict_stream(done)["output"][0]["output"], len(tools.calls)) == ("paid 5", 1)


def test_a_failed_turn_evicts_its_parent(server, engine):
    engine.says("One.")
    stray = {"type": "function_call_output", "call_id": "call_nobody_made", "output": "x"}
    with connect(server) as socket:
        first = strict_stream(turn(socket, input="Hi", store=False))
        chained = {"store": False, "previous_response_id": first["id"]}
        assert turn(socket, input=[stray], **chained)[0]["error"]["param"] == "input[0].call_id"
        assert error_of(turn(socket, input="Hi", **chained))[1] == "previous_response_not_found"


def test_a_stored_turn_cannot_continue_an_unstored_one(server):
    with connect(server) as socket:
        first = strict_stream(turn(socket, input="Private", store=False, generate=False))
        [refusal] = turn(socket, input="Hi", previous_response_id=first["id"])
    assert refusal["error"]["param"] == "store"


def test_erasing_a_stored_ancestor_drops_what_the_connection_holds(server):
    with connect(server) as socket:

        def hold(parent, store=False):
            return turn(socket, input="x", generate=False, store=store, previous_response_id=parent)

        root, unrelated = (strict_stream(hold(None, store=True))["id"] for _ in range(2))
        child = strict_stream(hold(root))["id"]
        server.client.responses.delete(unrelated)
        child = strict_stream(hold(child))["id"]
        server.client.responses.delete(root)
        assert error_of(hold(child))[1] == "previous_response_not_found"


def test_a_lane_runs_in_order_while_another_goes_ahead(server, engine):
    engine.says("Slow one.", hold=(release := threading.Event()))
    engine.says("Other lane.")
    engine.says("Slow two.")
    with connect(server) as socket:
        create(socket, input="1", stream_id="slow")
        create(socket, input="2", stream_id="slow")
        wait_until(lambda: engine.requests)
        other = turn(socket, input="3", stream_id="other")[-1]
        release.set()
        ends = [other, next_turn(socket)[-1], next_turn(socket)[-1]]
    texts = [(e["stream_id"], e["response"]["output"][0]["content"][0]["text"]) for e in ends]
    assert texts == [("other", "Other lane."), ("slow", "Slow one."), ("slow", "Slow two.")]


def test_leaving_cancels_what_runs_and_drops_what_waits(server, engine):
    engine.says("Going on", hold=threading.Event())
    with connect(server) as socket:
        create(socket, input="1")
        create(socket, input="2")
        session = json.loads(socket.recv())["response"]["id"]
    wait_until(lambda: server.client.responses.retrieve(session).status == "cancelled")
    wait_until(lambda: engine.aborted)
    assert len(engine.requests) == 1


def test_bad_frames_get_errors_and_the_connection_goes_on(server, engine):
    with connect(server) as socket:
        for frame, code in [
            ("{", "invalid_json"),
            (b"\xff", "invalid_json"),
            ("[" * 5000 + "]" * 5000, "limit_exceeded"),
            ("{}", "missing_required_parameter"),
            ('{"type": "response.cancel"}', "unsupported_parameter"),
            (
                '{"type": "response.create", "input": "x", "background": true}',
                "unsupported_parameter",
            ),
            ('{"type": "response.create", "previous_response_id": []}', "invalid_value"),
        ]:
            socket.send(frame)
            assert error_of(next_turn(socket)) == (400, code)
        [unknown] = turn(socket, input="x", model="other", stream_id="a")
        assert (error_of([unknown]), unknown["stream_id"]) == ((404, "model_not_found"), "a")
        socket.send('{"type": "response.steer", "previous_response_id": "r", "input": "Stop"}')
        refusal = strictly(ResponseSteerFailedEvent, json.loads(socket.recv()))
        assert refusal.error.code == "steering_not_supported"
        engine.says("Still here.")
        assert strict_stream(turn(socket, input="Hi"))["status"] == "completed"


def test_a_connection_holds_a_bounded_amount(serve, engine):
    server = serve(max_body_bytes=10_000)
    with connect(server) as socket:
        parent = None
        for _ in range(3):
            fields = {"store": False, "generate": False, "previous_response_id": parent}
            parent = strict_stream(turn(socket, input="x" * 4000, **fields))["id"]
        too_long = turn(socket, input="x", store=False, previous_response_id=parent)
        assert error_of(too_long)[1] == "previous_response_not_found"
        engine.says("Going on", hold=threading.Event())
        for _ in range(65):
            create(socket, input="x")
        assert error_of(next_turn(socket)) == (429, "rate_limit_exceeded")
        with pytest.raises(ConnectionClosedError, match="1009"):
            turn(socket, input="x" * 10_001)
