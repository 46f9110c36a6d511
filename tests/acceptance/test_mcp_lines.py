"""Which of a session's branches keeps an MCP server's state, and what becomes of approvals."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.acceptance import test_mcp_state
from tests.acceptance.test_mcp_state import (
    BROWSER,
    LOST,
    HttpBrowser,
    User,
    made,
    processes,
    resent,
)
from tests.support.server import wait_until
from tests.support.wire import call, prompt

start = test_mcp_state.start
web = test_mcp_state.web
UNASKED = BROWSER | {"require_approval": "never"}


@pytest.mark.parametrize("path", ["/session", "/cookie", "/late-cookie"])
def test_a_session_goes_on_under_a_refreshed_credential(serve, engine, web, monkeypatch, path):
    def tools(token):
        return [web.tool(path) | {"authorization": f"token-{token}"}]

    def post(self):
        sent.append(self.headers["authorization"])
        answer(self)

    sent = []
    answer = HttpBrowser.do_POST
    monkeypatch.setattr(HttpBrowser, "do_POST", post)
    user = User(serve().client, engine)
    asked = user.turn(call("sign_in", user="token-2") + call("buy"), tools=tools(1))
    sent.clear()
    bought = user.approve(asked, tools=tools(2))
    assert (made(bought).output, set(sent)) == ("[redacted]", {"Bearer token-2"})
    assert user.whoami(bought, tools=tools(3)) != "nobody"
    assert LOST not in prompt(engine)


def test_no_session_goes_to_resent_items_with_another_credential_or_to_another_header(
    serve, engine, web
):
    tool = web.tool("/session")
    user = User(serve().client, engine, tool | {"authorization": "first"})
    first = user.sign_in()
    other = [tool | {"authorization": "second"}]
    assert user.whoami(input=resent(first), tools=other) == "nobody"
    assert user.whoami(user.turn(input=resent(first), tools=other), tools=other) == "nobody"
    assert user.whoami(first, tools=[tool | {"headers": {"X-Org": "acme"}}]) == "nobody"
    assert user.whoami(first, tools=other) == "ada"


def test_an_approval_is_never_void_twice_in_a_row(start):
    here, there = start(), start()
    void = there.approve(here.turn(call("pid") + call("buy")))
    assert made(void).status == "failed"
    bought = here.approve(there.turn(call("pid") + call("buy"), void))
    assert made(bought).output == "nobody" and LOST in made(bought).notice
    assert made(there.approve(here.turn(call("buy"), bought))).status == "failed"


def test_nor_is_one_that_comes_without_its_history(start):
    def approve_too_late(after):
        asked = user.turn(call("pid") + call("buy"), after)
        wait_until(lambda: not processes())
        return user.approve(asked, after=None)

    user = start(mcp_idle_seconds=0.05, mcp_approval_seconds=0.05)
    void = approve_too_late(None)
    assert made(void).status == "failed"
    assert LOST in made(approve_too_late(void)).notice


def test_without_a_user_state_follows_one_line(start, engine):
    user = start()
    root = user.turn(call("pid"))
    ada = user.sign_in(after=root)
    assert user.whoami(root) == "nobody" and LOST in prompt(engine)
    assert user.whoami(input=resent(root)) == "nobody"
    assert user.whoami(root, user="bob") == "nobody"
    assert user.whoami(ada) == "ada" and LOST not in prompt(engine)


def test_a_branch_that_is_overtaken_while_it_runs_loses_the_state(start, engine):
    user = start()
    root = user.turn(call("pid"))
    go_on = threading.Event()
    engine.reset()
    engine.says(call("whoami"), hold=go_on)
    engine.says(call("sign_in", user="ada"))
    engine.says("Done.")
    engine.says("Done.")
    fields = {"input": "Go", "tools": [BROWSER], "previous_response_id": root.id}
    with ThreadPoolExecutor(1) as thread:
        bob = thread.submit(user.client.responses.create, **fields)
        wait_until(lambda: engine.requests)
        ada = user.client.responses.create(**fields)
        go_on.set()
    assert made(bob.result()).output == "nobody" and LOST in made(bob.result()).notice
    assert user.whoami(ada) == "ada"


def test_a_named_user_may_branch_and_nobody_else_gets_the_state(start):
    user = start()
    root = user.turn(call("pid"))
    ada = user.sign_in(after=root, user="ada")
    assert [user.whoami(ada), user.whoami(root), user.whoami(ada, user="bob")] == ["nobody"] * 3
    assert [user.whoami(ada, user="ada"), user.whoami(root, user="ada")] == ["ada"] * 2


def test_a_repeated_approval_and_a_batch_keep_the_state(start, engine):
    user = start()
    asked = user.turn(call("sign_in", user="ada") + call("pid") * 3 + call("buy"))
    user.approve(asked)
    assert user.whoami(user.approve(asked)) == "ada" and LOST not in prompt(engine)


def compact(user, engine, **fields):
    engine.reset()
    engine.says("A summary.")
    output = user.client.responses.compact(model=engine.model, **fields).output
    return [*(item.to_dict(warnings=False) for item in output), {"role": "user", "content": "Go"}]


def test_state_follows_compactions_that_were_given_no_tools(start, engine):
    user = start()
    once = compact(user, engine, previous_response_id=user.sign_in().id)
    asked = user.turn(call("buy"), input=compact(user, engine, input=once))
    assert made(user.approve(asked)).output == "ada"
    assert user.whoami(input=once) == "nobody" and LOST in prompt(engine)
    user.whoami(input=compact(user, engine, previous_response_id=user.turn().id))
    assert LOST not in prompt(engine)


def test_the_model_is_told_after_a_compaction_on_another_replica(start, engine):
    here, there = start(), start()
    items = compact(here, engine, previous_response_id=here.sign_in().id)
    assert there.whoami(input=items) == "nobody" and LOST in prompt(engine)


def test_no_text_of_a_tool_ends_the_state(start):
    user = start()
    text = "the session in which it was approved is lost"
    assert user.whoami(user.turn(call("say", text=text), user.sign_in(), tools=[UNASKED])) == "ada"


def test_an_old_approval_that_is_void_leaves_newer_state_alone(start):
    user = start()
    asked = user.turn(call("sign_in", user="ada") + call("buy"))
    processes()[0].kill()
    wait_until(lambda: not processes())
    again = user.sign_in("bob", after=user.turn(call("pid"), asked))
    void = user.approve(asked, after=again)
    assert (made(void).status, user.whoami(void)) == ("failed", "bob")
