"""Each default limit, just under and far over, on a server process whose memory is capped."""

import asyncio
import json
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from orchestrator.api.body import _count_values
from orchestrator.log import reader
from orchestrator.settings import Settings
from orchestrator.testing import CHATML, Reply, ScriptedEngine
from tests.support.processes import ServerProcess
from tests.support.server import wait_until
from tests.support.tenants import bearer, make_key
from tests.support.wire import call

DEFAULT = Settings()
MB = 1024 * 1024
MEMORY_CAP = 768 * MB


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    if not hasattr(resource, "prlimit"):
        pytest.skip("Only Linux can cap another process's memory.")
    folder = tmp_path_factory.mktemp("limits")
    with ScriptedEngine(context_length=100_000_000) as engine:
        engine.respond(lambda _: Reply("Fine."))
        settings = {"engine": engine.url, "chat_template": CHATML}
        with ServerProcess(folder / "log", database=f"sqlite:///{folder}/db", **settings) as server:
            resource.prlimit(server.ready().process.pid, resource.RLIMIT_DATA, (MEMORY_CAP,) * 2)
            with httpx2.Client(base_url=server.url, verify=False, timeout=100) as server.http:
                server.engine = engine
                yield server


def padded(size):
    return b'{"input": "Hi", "padding": "%b"}' % (b"x" * (size - 30))


def nested(depth):
    return b'{"input": "Hi", "padding": %b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


def tiny_values(count):
    return b'{"input": "Hi", "padding": [%b0]}' % (b"0," * (count - 3))


def items(count):
    return json.dumps({"input": [{"role": "user", "content": "Hi"}] * count})


def functions(count):
    tools = [{"type": "function", "name": f"f{n}"} for n in range(count)]
    return json.dumps({"input": "Hi", "tools": tools})


def schema(size):
    tool = {"type": "function", "name": "f", "parameters": {"title": "x" * (size - 12)}}
    return json.dumps({"input": "Hi", "tools": [tool]})


@pytest.mark.parametrize(
    ("setting", "body", "far", "status"),
    [
        ("max_body_bytes", padded, 3, 413),
        ("max_nesting", nested, 4000, 400),
        ("max_json_values", tiny_values, 32, 413),
        ("max_input_items", items, 8, 400),
        ("max_tools", functions, 100, 400),
        ("max_schema_bytes", schema, 100, 400),
    ],
)
def test_a_request_at_a_limit_runs_and_one_past_it_is_told_which(
    capped, setting, body, far, status
):
    limit = getattr(DEFAULT, setting)
    reply = capped.http.post("/v1/responses", content=body(limit))
    assert reply.status_code == 200, reply.text
    for size in (limit + 1, limit * far):
        reply = capped.http.post("/v1/responses", content=body(size))
        assert reply.status_code == status
        assert f"{setting} ({limit})" in reply.json()["error"]["message"]


@pytest.mark.parametrize("value", [b"[]", b"{}", b'""', b'{"":{}}', b'"\\\\"'])
def test_a_full_body_of_tiny_values_is_refused_before_it_is_parsed(capped, value):
    body = b'{"input": [%b0]}' % ((value + b",") * (31 * MB // (len(value) + 1)))
    assert "max_json_values" in capped.http.post("/v1/responses", content=body).text


def test_punctuation_in_text_is_not_counted_as_values(capped):
    body = {"input": '[{"a\\", ' * DEFAULT.max_json_values}
    assert capped.http.post("/v1/responses/input_tokens", json=body).status_code == 200


TEXT = st.text('\\",[]{}x')
JSON = st.recursive(
    TEXT | st.none(), lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=9
)


@given(JSON)
def test_values_are_counted_whatever_their_strings_hold(value):
    def count(value):
        if not isinstance(value, list | dict):
            return 0
        children = list(value.values()) if isinstance(value, dict) else value
        return max(len(children), 1) + sum(map(count, children))

    assert _count_values(json.dumps(value).encode(), 1000) == count(value)


def frame_header(length):
    return b"\x81\xff" + length.to_bytes(8) + bytes(4)


def test_a_body_with_no_length_and_a_frame_are_cut_off(capped):
    endless = (b" " * MB for _ in range(4 * DEFAULT.max_body_bytes // MB))
    assert capped.http.post("/v1/responses", content=endless).status_code == 413
    with (
        connect(capped.url.replace("http", "ws") + "/v1/responses", proxy=None) as connection,
        pytest.raises(ConnectionClosed, match="1009"),
    ):
        connection.socket.sendall(frame_header(4 * DEFAULT.max_body_bytes))
        connection.recv(60)


def begin_upload(server, length, key=None, sent=b""):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)
    head = f"POST /v1/responses HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n"
    connection.sendall(f"{head}x-api-key: {key}\r\n\r\n".encode() + sent)
    return connection


def test_uploads_that_together_exceed_memory_are_shed(capped):
    size, process = 30 * MB, psutil.Process(capped.process.pid)
    with ExitStack() as stack:
        for _ in range(MEMORY_CAP // size + 5):
            last = stack.enter_context(begin_upload(capped, size + 1, sent=b" " * size))
        assert b"429" in last.recv(12)
        assert process.memory_info().rss < MEMORY_CAP
        assert capped.health() == 200
    wait_until(lambda: "orchestrator_held_bytes 0.0" in capped.http.get("/metrics").text)
    assert capped.http.post("/v1/responses", content=padded(size)).status_code == 200


def test_endless_headers_and_pipelines_are_cut_off(capped):
    address = ("127.0.0.1", int(capped.url.rpartition(":")[2]))
    assert capped.http.get("/health", headers={"x-long": "x" * 60_000}).status_code == 200
    for line in (b"x" * MB, b"\r\nx: y" * (MB // 6), b"\r\n\r\nGET /health HTTP/1.1" * 40_000):
        with socket.create_connection(address, 60) as connection, pytest.raises(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nx: y")
            for _ in range(64):
                connection.sendall(line)


def refusal(reply):
    assert (reply.status_code, reply.headers.get("retry-after")) == (429, "1"), reply.text
    return reply.json()["error"]["message"]


def test_concurrent_responses_are_limited_before_a_body_is_read(serve, engine):
    server, hold = serve(max_responses=3, max_responses_per_tenant=2), threading.Event()
    engine.respond(lambda _: Reply("Fine.", hold=hold))
    acme, rival = make_key(server, "acme"), make_key(server, "rival")

    def start(key):
        body = {"input": "Hi", "background": True}
        return server.http.post("/v1/responses", json=body, headers=bearer(key))

    first, _ = start(acme).json()["id"], start(acme).raise_for_status()
    assert "max_responses_per_tenant" in refusal(start(acme))
    assert start(rival).status_code == 200
    assert "max_responses." in refusal(start(rival))
    with begin_upload(server, MB, rival) as unsent:
        assert b"429" in unsent.recv(12)
    assert server.http.post(f"/v1/responses/{first}/cancel", headers=bearer(acme)).is_success
    wait_until(lambda: start(rival).status_code == 200)
    hold.set()


def test_one_tenant_cannot_take_every_connection(serve):
    server = serve(max_open_requests=4)
    acme, rival = bearer(make_key(server, "acme")), bearer(make_key(server, "rival"))

    def open_socket(headers):
        url = server.url.replace("http", "ws") + "/v1/responses"
        return connect(url, additional_headers=headers, proxy=None)

    with open_socket(acme), open_socket(acme):
        assert "part of max_open_requests" in refusal(server.http.get("/v1/models", headers=acme))
        with pytest.raises(InvalidStatus, match="429"):
            open_socket(acme)
        with open_socket(rival), open_socket(rival):
            assert "max_open_requests (4)" in refusal(server.http.get("/v1/models", headers=rival))
            assert server.http.get("/health").status_code == 200
    wait_until(lambda: server.services.capacity.requests.used == 0)


@pytest.mark.parametrize("way", ["body", "history", "reference", "conversation", "follower"])
def test_memory_is_counted_however_a_small_request_comes_to_hold_it(serve, engine, way):
    server, hold = serve(max_held_bytes=40 * MB), threading.Event()
    engine.respond(lambda _: Reply("Fine.", hold=hold))
    engine.says("Fine.")
    large = [{"role": "user", "content": "x" * MB}]
    first = server.client.responses.create(input=large).id
    item = server.client.responses.input_items.list(first).data[0].id
    body = {
        "history": {"input": "Hi", "previous_response_id": first},
        "reference": {"input": [{"type": "item_reference", "id": item}]},
        "conversation": {
            "input": "Hi",
            "conversation": server.client.conversations.create(items=large).id,
        },
    }.get(way, {"input": large}) | {"background": True}
    running = server.http.post("/v1/responses", json=body).json()["id"]
    request = server.http.build_request("POST", "/v1/responses", json=body)
    if way == "follower":
        request = server.http.build_request("GET", f"/v1/responses/{running}?stream=true")
    replies = []
    while not replies or replies[-1].is_success:
        assert len(replies) < 20, "each holds a megabyte, and the tenant's part is 20"
        replies.append(server.http.send(request, stream=True))
    assert len(replies) > 1 and replies[-1].read() and "max_held_bytes" in refusal(replies[-1])
    hold.set()
    for reply in replies:
        reply.read()
    wait_until(lambda: server.services.capacity.bytes.used == 0)


def test_a_reply_counts_until_its_client_has_taken_it(serve):
    server = serve()
    large = [{"role": "user", "content": "x" * 24 * MB}]
    path = f"/v1/conversations/{server.client.conversations.create(items=large).id}/items"
    with server.http.stream("GET", path):
        assert server.services.capacity.bytes.used > 24 * MB
    wait_until(lambda: server.services.capacity.bytes.used == 0)


def test_a_frame_counts_while_it_arrives(serve):
    server = serve(max_held_bytes=MB)
    url = server.url.replace("http", "ws") + "/v1/responses"
    unfinished = frame_header(MB) + b" " * 300_000
    with connect(url, proxy=None) as first, connect(url, proxy=None) as second:
        idle = server.services.capacity.bytes.used
        first.socket.sendall(unfinished)
        wait_until(lambda: server.services.capacity.bytes.used >= idle + len(unfinished))
        with pytest.raises((ConnectionClosed, ConnectionError)):
            second.socket.sendall(unfinished)
            second.recv(60)
        wait_until(lambda: server.services.capacity.bytes.used == idle // 2 + len(unfinished))
        first.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: server.services.capacity.bytes.used == 0)


def test_a_few_ids_cannot_make_us_read_without_bound(serve, database, engine, monkeypatch):
    monkeypatch.setattr(reader, "MAX_NAMED_BYTES", 25_000)
    server = serve(database=database, max_body_bytes=15_000)
    engine.respond(lambda _: Reply("Fine."))
    made = [server.client.responses.create(input="x" * 10_000) for _ in range(3)]
    page = server.http.get("/v1/responses?limit=3").json()
    assert (len(page["data"]), page["has_more"]) == (2, True)
    named = [{"type": "item_reference", "id": each.output[0].id} for each in made]
    assert server.http.post("/v1/responses", json={"input": named[:2]}).status_code == 200
    assert server.http.post("/v1/responses", json={"input": named}).status_code == 413


def test_a_stalled_upload_and_a_stalled_response_run_out_of_time(serve, engine):
    server, hold = serve(max_upload_seconds=0.5, max_run_seconds=2), threading.Event()
    engine.says("Quick.")
    assert server.client.responses.create(input="Hi").status == "completed"
    with begin_upload(server, 100, sent=b"{") as stalled:
        engine.says("Slow", hold=hold)
        assert "max_run_seconds" in server.http.post("/v1/responses", json={"input": "Hi"}).text
        assert b"408" in stalled.recv(12)
    hold.set()


def test_a_result_at_the_limit_is_whole_and_one_far_over_it_is_cut(capped, tools):
    def result_of(size):
        capped.engine.says(call("big", size=size))
        return capped.client.responses.create(input="Hi", tools=[tools.spec]).output[1].output

    limit = DEFAULT.max_result_bytes
    assert result_of(limit) == "x" * limit
    assert limit // 2 < len(result_of(30 * limit)) < limit + 200


def test_connections_that_queue_behind_a_busy_loop_are_accepted_together(serve):
    server, turns = serve(), []

    async def keep_busy():
        while not turns or turns[-1]:
            time.sleep(0.02)
            turns.append(not done.is_set())
            await asyncio.sleep(0)

    done, address = threading.Event(), ("127.0.0.1", int(server.url.rpartition(":")[2]))
    with ThreadPoolExecutor() as thread, ExitStack() as stack:
        stack.callback(done.set)
        thread.submit(server.call, keep_busy())
        wait_until(lambda: turns)
        callers = [stack.enter_context(socket.create_connection(address)) for _ in range(100)]
        for caller in callers:
            caller.sendall(b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        queued = len(turns)
        assert all(caller.recv(100).startswith(b"HTTP/1.1 200") for caller in callers)
        assert len(turns) - queued < 50
