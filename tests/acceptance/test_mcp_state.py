"""State in an MCP server belongs to the response that first called it, and to its descendants."""

import gc
import json
import sys
import threading
import time
import uuid
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import psutil
import pytest
from mcp.server.mcpserver import Context

from orchestrator import Agent, MCPServer
from orchestrator.audit.inspect.generations import prompt_of
from orchestrator.calls.mcp import slots
from orchestrator.calls.mcp.connection import McpConnection
from orchestrator.testing import CHATML, Reply
from tests.support import mcp_browser
from tests.support.faults import Proxy
from tests.support.mcp_server import ToolServer
from tests.support.server import openai_client, wait_until
from tests.support.tenants import make_key
from tests.support.wire import call, prompt

COMMAND = [sys.executable, "-S", mcp_browser.__file__]
STDIO = {"command": COMMAND[0], "args": COMMAND[1:]}
BROWSER = {
    "type": "mcp",
    "server_label": "browser",
    "require_approval": {"never": {"tool_names": ["sign_in", "whoami", "pid"]}},
}
LOST = "was lost, and this call ran in a new one"


class User:
    """Each turn makes one call."""

    def __init__(self, client, engine, tool=BROWSER, **fields):
        self.client = client
        self._engine = engine
        self._fields = {"tools": [tool]} | fields

    def turn(self, text=None, after=None, **fields):
        self._engine.reset()
        if text:
            self._engine.says(text)
        self._engine.says("Done.")
        parent = {"previous_response_id": after.id} if after else {}
        return self.client.responses.create(**{"input": "Go"} | self._fields | parent | fields)

    def sign_in(self, name="ada", **fields):
        return self.turn(call("sign_in", user=name), **fields)

    def whoami(self, after=None, **fields):
        return made(self.turn(call("whoami"), after, **fields)).output

    def approve(self, asked, **fields):
        answer = {"type": "mcp_approval_response", "approve": True}
        answer["approval_request_id"] = asked.output[-1].id
        return self.turn(**{"after": asked, "input": [answer]} | fields)


def made(response):
    [item] = [item for item in response.output if item.type == "mcp_call"]
    return item


def resent(*responses):
    items = [item.to_dict() for response in responses for item in response.output]
    return [*items, {"role": "user", "content": "Go on"}]


def processes():
    children = psutil.Process().children()
    found = []
    for child in children:
        try:
            if mcp_browser.__file__ in child.cmdline():
                found.append(child)
        except psutil.Error:
            continue
    return found


@pytest.fixture
def start(serve, engine):
    """A server with the browser as a command, and a user of it."""

    def start(browser=None, **settings):
        server = serve(mcp_servers={"browser": STDIO | (browser or {})}, **settings)
        return User(server.client, engine)

    return start


class HttpBrowser(BaseHTTPRequestHandler):
    """The path says how it knows a caller: by `session`, by a cookie, or not at all."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen[message["method"]] += 1
        key = self.headers["mcp-session-id"] or self.headers.get("cookie", "").removeprefix("id=")
        issued_by = "tools/call" if self.path == "/late-cookie" else "initialize"
        self.send_response(200 if "id" in message else 202)
        if not key and message["method"] == issued_by and self.path != "/stateless":
            key = uuid.uuid4().hex
            is_session = self.path == "/session"
            self.send_header(
                *("mcp-session-id", key) if is_session else ("set-cookie", f"id={key}")
            )
        self.end_headers()
        if "id" in message:
            reply = mcp_browser.answer(message, self.server.memories[key] if key else {})
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), HttpBrowser) as web:
        web.seen = Counter()
        web.memories = defaultdict(dict)
        web.tool = lambda path: (
            BROWSER | {"server_url": f"http://127.0.0.1:{web.server_port}{path}"}
        )
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield web
        web.shutdown()


def check_state_is_private(user):
    first = user.sign_in("ada")
    assert user.whoami() == "nobody"
    second = user.sign_in("bob")
    assert (user.whoami(first), user.whoami(second)) == ("ada", "bob")


def test_a_process_belongs_to_one_session(start):
    check_state_is_private(start())


@pytest.mark.parametrize("path", ["/session", "/cookie", "/late-cookie"])
def test_a_session_or_a_cookie_of_a_server_named_by_url_belongs_to_one(serve, engine, web, path):
    check_state_is_private(User(serve().client, engine, web.tool(path)))
    assert web.seen["tools/list"] == 1


@pytest.mark.parametrize("transport", ["session", "sse"])
def test_a_session_of_the_sdks_server_belongs_to_one(serve, engine, transport):
    users = {}

    def key(context):
        request = context.request_context.request
        return request.headers.get("mcp-session-id") or request.query_params["session_id"]

    with ToolServer(transport) as tools:

        @tools.shop.tool(structured_output=False)
        def sign_in(user: str, context: Context):
            users[key(context)] = user

        @tools.shop.tool(structured_output=False)
        def whoami(context: Context):
            return users.get(key(context), "nobody")

        config = {"url": tools.url, "transport": "sse" if transport == "sse" else "http"}
        server = serve(mcp_servers={"browser": config})
        check_state_is_private(User(server.client, engine))
        server.stop()


def test_a_server_without_state_has_one_connection_and_nothing_to_lose(serve, engine, web):
    here, there = (User(serve().client, engine, web.tool("/stateless")) for _ in range(2))
    for _ in range(3):
        last = here.sign_in()
    assert (web.seen["initialize"], web.seen["tools/list"], web.seen["ping"]) == (1, 1, 0)
    there.whoami(last)
    assert LOST not in prompt(engine)


def test_a_listing_opens_nothing_of_its_own_and_branches_before_a_call_share_nothing(start):
    user = start()
    for _ in range(3):
        root = user.turn()
    assert len(processes()) == 1
    first = user.sign_in(after=root)
    assert len(processes()) == 1  # the one that listed
    assert (user.whoami(root), user.whoami(user.turn(after=first))) == ("nobody", "ada")


def test_state_follows_a_conversation_and_a_websocket(start, engine):
    user = start()
    conversation = user.client.conversations.create().id
    user.sign_in(conversation=conversation)
    assert user.whoami(conversation=conversation) == "ada"
    assert user.whoami(conversation=user.client.conversations.create().id) == "nobody"

    with user.client.responses.connect() as socket:

        def turn(text, **fields):
            engine.says(text)
            engine.says("Done.")
            socket.response.create(input="Go", tools=[BROWSER], store=False, **fields)
            return next(e.response for e in socket if e.type == "response.completed")

        first = turn(call("sign_in", user="bob"))
        assert made(turn(call("whoami"), previous_response_id=first.id)).output == "bob"
        assert made(turn(call("whoami"))).output == "nobody"


def test_state_follows_a_resent_history_but_no_other_users_or_made_up_id(start, engine):
    user = start()
    first = user.sign_in(user="ada", store=False)
    history = resent(first)
    assert user.whoami(input=history, user="ada", store=False) == "ada"
    assert user.whoami(input=history, user="bob") == "nobody"
    assert user.whoami(input=history) == "nobody"
    made_up = json.loads(json.dumps(history).replace(made(first).id, made(first).id[:-1] + "f"))
    assert user.whoami(input=made_up, user="ada") == "nobody"
    assert LOST in prompt(engine)
    laundered = user.turn(input=history, user="bob")
    assert user.whoami(laundered, user="bob") == "nobody"


def test_a_whole_resent_history_takes_no_state_to_another_credential(serve, engine, web):
    tool = web.tool("/session")
    user = User(serve().client, engine, tool | {"authorization": "first"})
    history = [{"role": "user", "content": "Go"}, *resent(user.sign_in())]
    assert user.whoami(input=history, tools=[tool | {"authorization": "second"}]) == "nobody"


def test_state_follows_a_messages_history(start, engine):
    url = str(start().client.base_url).removesuffix("/v1/")
    servers = [{"type": "url", "name": "browser"}]

    def turn(text, *before):
        engine.says(text)
        engine.says("Done.")
        messages = [*before, {"role": "user", "content": "Go"}]
        reply = client.beta.messages.create(
            model=engine.model, max_tokens=99, messages=messages, mcp_servers=servers
        )
        return [*messages, {"role": "assistant", "content": reply.to_dict()["content"]}]

    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        first = turn(call("sign_in", user="ada"))
        assert "nobody" in json.dumps(turn(call("whoami"))[-1])
        assert "ada" in json.dumps(turn(call("whoami"), *first)[-1])


def test_state_follows_a_retried_request(serve, engine):
    server = serve(mcp_servers={"browser": STDIO})
    reporting, go_on = threading.Event(), threading.Event()

    def respond(body):
        if "ada\n</tool_response>" not in body["prompt"]:
            return Reply(call("sign_in", user="ada"))
        hold = None if reporting.is_set() else go_on
        reporting.set()
        return Reply("Done.", hold=hold)

    engine.respond(respond)
    with Proxy(server.url) as proxy, ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: reporting.wait(20) and proxy.cut())
        with openai_client(proxy.url).with_options(max_retries=2) as client:
            first = client.responses.create(input="Go", tools=[BROWSER])
    go_on.set()
    assert server.events(first.id)[0].continues
    user = User(server.client, engine)
    assert (user.whoami(first), user.whoami()) == ("ada", "nobody")


@pytest.mark.parametrize(
    ("config", "seen_by"),
    [
        ({}, []),
        ({"scope": "user"}, ["same user"]),
        ({"scope": "tenant"}, ["same user", "other user", "no user"]),
        ({"shared": True}, ["same user", "other user", "no user", "other tenant"]),
        ({"shared": True, "scope": "user"}, ["same user"]),
    ],
)
def test_scope_says_who_else_shares_the_state(serve, engine, config, seen_by):
    server = serve(mcp_servers={"browser": STDIO | config}, api_key="the-first-tenants-key")
    ours = User(openai_client(server.url, "the-first-tenants-key"), engine)
    theirs = User(openai_client(server.url, make_key(server, "other")), engine)
    first = ours.sign_in(user="ada")
    answers = {
        "same user": ours.whoami(safety_identifier="ada"),
        "other user": ours.whoami(user="bob"),
        "no user": ours.whoami(),
        "other tenant": theirs.whoami(user="ada", input=resent(first)),
    }
    assert [who for who, answer in answers.items() if answer == "ada"] == seen_by


def test_a_users_key_cannot_reach_a_colleagues_state_by_naming_them(serve, engine):
    server = serve(mcp_servers={"browser": STDIO | {"scope": "user"}})
    ada, bob = (
        User(openai_client(server.url, make_key(server, "acme", user=name)), engine)
        for name in ("ada", "bob")
    )
    first = ada.sign_in()
    assert (bob.whoami(user="ada", input=resent(first)), ada.whoami()) == ("nobody", "ada")


def test_requests_without_a_user_share_nothing_under_the_scope_user(start):
    check_state_is_private(start({"scope": "user"}))


@pytest.mark.parametrize(("options", "stranger"), [({}, "nobody"), ({"scope": "tenant"}, "ada")])
def test_an_agents_runs_share_state_only_if_they_say_so(engine, sqlite_database, options, stranger):
    def run(text, **session):
        engine.says(text)
        engine.says("Done.")
        return agent.run_sync("Go", **session)

    tools = [MCPServer(COMMAND, **options)]
    with Agent(engine.url, tools=tools, database=sqlite_database, chat_template=CHATML) as agent:
        first = run(call("sign_in", user="ada"))
        assert run(call("whoami")).calls[0].output == stranger
        assert run(call("whoami"), session=first.id).calls[0].output == "ada"


@pytest.mark.parametrize("cause", ["replica", "death", "eviction", "idleness"])
def test_the_model_is_told_once_where_state_cannot_follow(serve, engine, cause):
    settings = {"eviction": {"max_mcp_processes": 1}, "idleness": {"mcp_idle_seconds": 0.5}}
    server = serve(mcp_servers={"browser": STDIO}, **settings.get(cause, {}))
    user = User(server.client, engine)
    first = user.sign_in()
    if cause == "replica":
        user = User(serve(mcp_servers={"browser": STDIO}).client, engine)
    elif cause == "eviction":
        user.sign_in("bob")
    else:
        if cause == "death":
            processes()[0].kill()
        wait_until(lambda: not processes())
    second = user.turn(call("whoami"), first)
    told = prompt(engine)
    assert (made(second).output, told.count(LOST)) == ("nobody", 1)
    assert LOST in made(user.client.responses.retrieve(second.id)).notice
    assert server.call(prompt_of(server.services.reader, second.id, 2)).text == told
    if cause != "idleness":
        user.whoami(second)
        assert prompt(engine).count(LOST) == 1


def test_a_session_that_ends_is_freed_without_the_collector(serve, engine, monkeypatch):
    """Or a busy server would stall while it frees thousands of them."""
    parts = []
    use = McpConnection.use

    async def use_and_note(connection, client):
        parts.extend(map(weakref.ref, (connection, client.session, client.session._dispatcher)))
        await use(connection, client)

    monkeypatch.setattr(McpConnection, "use", use_and_note)
    server = serve(mcp_idle_seconds=0.05)
    gc.disable()
    try:
        with ToolServer("session") as tools:
            engine.says(call("echo", text="hello"))
            engine.says("Done.")
            server.client.responses.create(input="Go", tools=[tools.spec])
            assert tools.calls and parts
            wait_until(lambda: not any(part() for part in parts), seconds=10)
    finally:
        gc.enable()


def test_state_is_kept_while_an_approval_waits_and_is_the_last_to_go(start):
    user = start(mcp_idle_seconds=0.2, max_mcp_processes=2)
    asked = user.turn(call("sign_in", user="ada") + call("buy"))
    for name in ("bob", "cy"):
        user.sign_in(name)
    wait_until(lambda: len(processes()) == 1)
    time.sleep(0.2)
    assert made(user.approve(asked)).output == "ada"
    wait_until(lambda: not processes())


@pytest.mark.parametrize("history", [True, False])
def test_an_approved_call_is_not_run_without_the_state_that_it_was_approved_for(
    start, engine, history
):
    user = start(mcp_idle_seconds=0.05, mcp_approval_seconds=0.2)
    asked = user.turn(call("sign_in", user="ada") + call("buy"))
    wait_until(lambda: not processes())
    refused = user.approve(asked, after=asked if history else None)
    assert (made(refused).status, made(refused).output) == ("failed", None)
    assert "not sent to the MCP server: the session in which it was approved" in prompt(engine)
    asked_again = user.turn(call("buy"), refused)
    assert made(user.approve(asked_again)).output == "nobody"


@pytest.mark.parametrize(("scope", "output"), [("session", None), ("tenant", "nobody")])
def test_an_approval_on_another_replica(start, scope, output):
    here, there = start({"scope": scope}), start({"scope": scope})
    asked = here.turn(call("buy"), here.sign_in())
    assert made(there.approve(asked)).output == output
    # With no call before it, there was no state to lose.
    assert made(there.approve(here.turn(call("buy")))).output == "nobody"


def test_erasing_a_response_ends_its_state_and_no_other(start):
    user = start()
    erased, kept = user.turn(call("pid")), user.turn(call("pid"))
    user.client.responses.delete(erased.id)
    wait_until(lambda: [str(process.pid) for process in processes()] == [made(kept).output])


def test_many_short_responses_take_turns_at_few_processes(serve, engine):
    server = serve(mcp_servers={"browser": STDIO}, max_mcp_processes=2)
    counts = []

    def respond(body):
        counts.append(len(processes()))
        return Reply("Done." if "<tool_response>" in body["prompt"] else call("pid"))

    def ask(_):
        return made(server.client.responses.create(input="Go", tools=[BROWSER])).output

    engine.respond(respond)
    with ThreadPoolExecutor(6) as threads:
        pids = set(threads.map(ask, range(12)))
    assert len(pids) == 12 and None not in pids and max(counts) <= 2
    server.stop()
    assert not processes()


def test_a_call_is_not_run_if_every_process_stays_in_use(serve, engine, monkeypatch):
    monkeypatch.setattr(slots, "PROCESS_WAIT_SECONDS", 0.05)
    server = serve(mcp_servers={"browser": STDIO}, max_mcp_processes=1)
    go_on = threading.Event()
    engine.says(call("pid"))
    engine.says("Done.", hold=go_on)
    server.client.responses.create(input="Go", tools=[BROWSER], background=True)
    wait_until(lambda: len(engine.requests) == 2)
    engine.says(call("pid"))
    engine.says("Done.")
    second = server.client.responses.create(input="Go", tools=[BROWSER])
    go_on.set()
    assert (
        "not sent to the MCP server: all 1 MCP processes are in use" in made(second).error.message
    )
