"""An engine that ignores the token limit is stopped, and one that obeys it never is."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.generation import overrun
from orchestrator.testing import CHATML
from tests.support.generating import function
from tests.support.server import Served, wait_until


class Deaf(BaseHTTPRequestHandler):
    """Sends its server's `choices`, whatever the request's limit."""

    def do_GET(self):
        self.begin()
        self.wfile.write(b'{"data": [{"id": "deaf", "owned_by": "vllm"}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if "completions" not in self.path:
            return self.send_error(404)
        server = self.server
        self.begin()
        events = [{"choices": [choice]} for choice in server.choices]
        if server.tokens:
            usage = {"prompt_tokens": 1, "completion_tokens": server.tokens}
            events.append({"choices": [{"finish_reason": "stop"}], "usage": usage})
        try:
            self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())
            if server.tokens:
                return
            self.connection.settimeout(5)
            server.dropped = not self.connection.recv(1)
        except ConnectionError:
            server.dropped = True

    def begin(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def deaf():
    with ThreadingHTTPServer(("127.0.0.1", 0), Deaf) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        engine.url = f"http://127.0.0.1:{engine.server_port}"
        yield engine
        engine.shutdown()


@pytest.fixture(scope="module")
def servers(deaf, tmp_path_factory):
    def served(**settings):
        database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
        return Served(engine=deaf.url, database=database, **settings)

    with (
        served(mode="raw", chat_template=CHATML, context_length=400) as raw,
        served(mode="chat", context_length=400) as chat,
        served(mode="chat") as unknown,
    ):
        yield {"raw": raw, "chat": chat, "unknown context": unknown}


def ask(deaf, server, choices, tokens=None, **fields):
    """Without `tokens`, the engine never finishes."""
    deaf.choices = choices
    deaf.tokens = tokens
    deaf.dropped = False
    return server.client.responses.create(input="Hi", tools=[function("note")], **fields)


def raw(text):
    return {"text": text}


def said(text, key="content"):
    return {"delta": {key: text}}


def call(index=0, **function):
    return {"delta": {"tool_calls": [{"index": index, "function": function}]}}


FLOODS = {
    "raw tokens": ("raw", [raw("a")] * 9000),
    "raw words in one chunk": ("raw", [raw("word " * 200_000)]),
    "raw letters in one chunk": ("raw", [raw("x" * 1_000_000)]),
    "raw reasoning": ("raw", [raw("<think>")] + [raw(" hm")] * 9000),
    "raw call": ("raw", [raw('<tool_call>{"name": "note", "arguments": {"')] + [raw("a")] * 9000),
    "chat tokens": ("chat", [said(" word")] * 9000),
    "chat words in one chunk": ("chat", [said("word " * 200_000)]),
    "chat reasoning": ("chat", [said("hm", "reasoning_content")] * 9000),
    "chat fragments": ("chat", [call(name="note")] + [call(arguments="[")] * 9000),
    "chat empty fragments": ("chat", [call(name="note", arguments="{}")] + [call()] * 9000),
    "chat one fragment": ("chat", [call(name="note", arguments="[" * 1_000_000)]),
    "chat one name": ("chat", [call(name="n" * 1_000_000)]),
}


@pytest.mark.parametrize("limit", [100, None])
@pytest.mark.parametrize("flood", FLOODS)
def test_an_engine_that_ignores_the_limit_is_stopped(deaf, servers, flood, limit):
    mode, choices = FLOODS[flood]
    server = servers[mode]
    response = ask(deaf, server, choices, max_output_tokens=limit)
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.output_tokens >= (limit or 400)
    wait_until(lambda: deaf.dropped)
    assert len(repr(server.events(response.id))) < 1500 * (limit or 400)
    if "word" in repr(choices[0]):
        assert 1 <= len(response.output_text.split()) / (limit or 400) < 3
    assert server.http.get(f"/v1/audit/sessions/{response.id}/verify").json()["intact"]


def test_there_is_a_bound_where_the_context_is_unknown(deaf, servers, monkeypatch):
    monkeypatch.setattr(overrun, "LONGEST_OUTPUT", 500)
    response = ask(deaf, servers["unknown context"], [said(" word")] * 9000)
    assert response.status == "incomplete"
    assert 500 <= len(response.output_text.split()) < 1500


HONEST = {
    "a token a chunk": ("raw", [raw(" word")] * 100),
    "all tokens in one chunk": ("raw", [raw(" word" * 100)]),
    "the longest tokens": ("raw", [raw("-" * 128)] * 100),
    "tokens of two words": ("chat", [said(" of the")] * 100),
    "a letter a chunk": ("chat", [said(letter) for letter in " letters" * 100]),
    "a token in several fragments": (
        "chat",
        [call(name="note"), *(call(arguments=c) for c in json.dumps({"a": "é" * 95}))],
    ),
}


@pytest.mark.parametrize("output", HONEST)
def test_an_engine_that_ends_just_within_its_limit_is_not_cut(deaf, servers, output):
    mode, choices = HONEST[output]
    response = ask(deaf, servers[mode], choices, tokens=100, max_output_tokens=101)
    assert (response.status, response.usage.output_tokens) == ("completed", 100)
