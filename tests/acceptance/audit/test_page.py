"""The audit page, in headless Chromium. Each test is a tenant of its own on a shared server."""

import base64
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import pytest
import uvicorn
from playwright.sync_api import expect
from sqlalchemy import select, update
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator import Agent, Deny, Guard, MCPServer, Tool
from orchestrator.log.api_keys import id_of, revoke_key
from orchestrator.log.leases import Leases
from orchestrator.log.schema import log_rows
from orchestrator.server.app import create_app
from orchestrator.settings import Settings
from orchestrator.testing import CHATML, Reply, tool_call
from tests.acceptance.audit.test_unfinished import cut
from tests.support.auditing import HOSTILE, command, load
from tests.support.browser import chromium, find_chromium
from tests.support.mcp_asking import AskingServer
from tests.support.mcp_server import PNG
from tests.support.postgres import fresh_database
from tests.support.server import SECRET, Served, wait_until
from tests.support.tenants import bearer, make_key
from tests.support.wire import WEATHER

expect.set_options(timeout=20_000)
on_both_databases = pytest.mark.parametrize("site", ["postgres", "sqlite"], indirect=True)
CUT_CALL = '<tool_call>\n{"name": "pay", "arguments": {"amount": 12'
IMAGE = {
    "type": "input_image",
    "image_url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}",
}
NUMBERS = count()
SHORTER_WAITS = """{
    const later = setTimeout;
    setTimeout = (work, ms) => later(work, ms / 4);
}"""

SIGN_OUT = """() => {
    const button = document.querySelector(".top button");
    button?.click();
    return Boolean(button);
}"""
GO = """(url) => {
    history.pushState(null, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
}"""


def apart(work, *arguments):
    """Playwright holds this thread's event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()


def containing(*texts):
    return [re.compile(text) for text in texts]


@pytest.fixture(scope="module")
def sites(shared_engine, shared_tools, postgres, tmp_path_factory):
    with ExitStack() as stack:
        databases = {
            "sqlite": f"sqlite:///{tmp_path_factory.mktemp('page')}/log.db",
            "postgres": stack.enter_context(fresh_database(postgres)),
        }
        settings = {
            "engine": shared_engine.url,
            "chat_template": CHATML,
            "allow_mcp": [shared_tools.url],
        }
        yield {
            kind: stack.enter_context(Served(database=database, **settings))
            for kind, database in databases.items()
        }


@pytest.fixture(params=["postgres", pytest.param("sqlite", marks=pytest.mark.opt_in)])
def site(request, sites):
    return sites[request.param]


@pytest.fixture(scope="module")
def tab(sites, original_tables):
    """The fixtures that it names run an event loop, so they must come first."""
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs chromium on PATH.")
    with chromium() as browser:
        clipboard = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(
            timezone_id="Asia/Tokyo", permissions=clipboard, reduced_motion="reduce"
        )
        context.add_init_script(SHORTER_WAITS)
        yield context.new_page()


@pytest.fixture
def page(tab):
    """It fails the test on a script error or a breach of the content security policy."""
    errors = []

    def note(message):
        if "Failed to load resource" not in str(message):
            errors.append(str(message))

    tab.on("pageerror", note)
    tab.on("console", note)
    yield tab
    if not tab.evaluate(SIGN_OUT):
        tab.goto("about:blank")
    tab.remove_listener("pageerror", note)
    tab.remove_listener("console", note)
    assert errors == []


class Tenant:
    def __init__(self, server, engine, page, name=None, **terms):
        self.name = name or f"team{next(NUMBERS)}"
        self.key = make_key(server, self.name, **terms)
        self.server = server
        self._engine = engine
        self._page = page
        wait_until(lambda: server.http.get("/v1/audit/me").status_code == 401)

    def send(self, method, path, **body):
        headers = bearer(self.key)
        reply = self.server.http.request(method, f"/v1/{path}", json=body or None, headers=headers)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def asks(self, text, *script, after=None, finish="stop", **body):
        for said in script:
            self._engine.says(said, finish=finish)
        self._engine.respond(lambda body: Reply("Noted."))
        body |= {"previous_response_id": after["id"]} if after else {}
        return self.send("POST", "responses", input=text, **body)

    def sign_in(self):
        self._page.get_by_label("API key").fill(self.key)
        self._page.keyboard.press("Enter")

    def opens(self, response=None, query=""):
        """A load costs more than most tests, so the page that the last test left is used again."""
        page = self._page
        url = f"{self.server.url}/audit?{query}#{response['id'] if response else ''}"
        is_loaded = page.url == f"{self.server.url}/audit"
        if not is_loaded:
            page.goto(url)
        self.sign_in()
        if is_loaded:
            page.wait_for_selector(".me")
            page.evaluate(GO, url)


@pytest.fixture
def team(site, engine, page):
    return Tenant(site, engine, page)


@pytest.fixture
def rows(page):
    return page.locator(".rows a")


@pytest.fixture
def said(page):
    return page.locator(".said > .body > .prose")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name)


def test_nothing_that_a_revoked_key_read_stays_on_the_page(page, team, site, engine, rows, said):
    other = Tenant(site, engine, page, user="kim")
    other.asks("Their plan")
    team.opens(team.asks("Our secret"), "search=secret")
    expect(said).to_have_text(["Our secret", "Noted."])
    expect(page.locator(".me")).to_have_text(f"Tenant {team.name} · {id_of(team.key)}")
    site.call(revoke_key(site.services.reader.database, team.key))
    expect(page.get_by_role("alert")).to_have_text("That key was refused.")
    expect(page.locator("body")).not_to_contain_text("secret")
    other.sign_in()
    expect(rows).to_have_text(containing("Their plan"))
    expect(page.locator(".me")).to_contain_text("kim")
    assert page.url == f"{site.url}/audit"
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("body")).not_to_contain_text("Their plan")
    Tenant(site, engine, page, role="metrics").sign_in()
    expect(page.get_by_role("alert")).to_contain_text("metrics")


@on_both_databases
def test_a_phrase_or_any_id_finds_its_session(page, team, tools, rows, said):
    long = team.asks("Filler. " * 400 + "The purple heron left.")
    echoed = team.asks("Echo", tool_call("echo", text="walrus"), tools=[tools.spec])
    talk = team.send("POST", "conversations", metadata={})
    team.asks("In a conversation", conversation=talk["id"])
    team.opens()
    search = page.get_by_label("Search")
    search.fill('"purple heron"')
    expect(rows).to_have_text(containing("The purple heron left"))
    rows.click()
    expect(page.locator("main mark")).to_have_text("purple heron")
    expect(page.locator("main mark")).to_be_in_viewport()
    search.fill("ostrich")
    expect(page.locator(".list")).to_contain_text("No session matches")
    search.fill(talk["id"])
    expect(said.first).to_have_text("In a conversation")
    search.fill(f' "{long["id"]}", ')
    expect(said.first).to_contain_text("Filler.")
    search.fill(next(item["id"] for item in echoed["output"] if item["type"] == "mcp_call"))
    expect(page.locator(".call[open] .code")).to_have_text(['{"text": "walrus"}', "walrus"])


def test_a_match_is_marked_wherever_the_server_finds_it(page, team, tools, rows):
    text = "Line\nwalrus at the Café Noël 请给我退款吧"
    team.opens(team.asks("Echo", tool_call("echo", text=text), tools=[tools.spec]))
    for typed, marked in [("walruses", "walrus"), ("“cafe noel”", "Café Noël"), ("退款", "退款")]:
        page.get_by_label("Search").fill(typed)
        expect(rows.locator("mark")).to_have_text(marked)
        expect(page.locator(".pane mark")).to_have_text([marked, marked])


def test_a_coding_agents_notes_do_not_bury_what_was_typed(page, team, said):
    notes = f"<system-reminder>{'Mind the style. ' * 300}</system-reminder>"
    parts = [{"type": "input_text", "text": text} for text in (notes, "Why is it flaky?")]
    setup = team.asks([{"role": "developer", "content": "Be brief."}], "Ready.")
    asked = team.asks([{"role": "user", "content": parts}], after=setup, user='{"device": 1}')
    team.opens(team.asks("Thanks", after=asked))
    expect(said).to_have_text(["Ready.", "Why is it flaky?", "Noted.", "Thanks", "Noted."])
    expect(page.locator(".rows .title")).to_have_text("Why is it flaky?")
    expect(page.locator(".user h4")).to_have_text(["user", "user"])
    page.get_by_text("client's note").click()
    expect(page.locator(".aside .prose")).to_contain_text("Mind the style.")


def test_each_filter_narrows_the_list_and_is_in_the_address(page, team, tools, rows, said):
    asking = tools.spec | {"require_approval": "always"}
    team.asks("Served", tool_call("pay", amount=1), tools=[tools.spec], user="ada")
    team.asks("Client", tool_call("weather", city="Oslo"), tools=[WEATHER], metadata={"env": "a=b"})
    team.asks("Waiting", tool_call("add", a=1, b=1), tools=[asking])
    team.asks("Cut", CUT_CALL, finish="length", tools=[tools.spec])
    team.opens()
    for name, title in [
        ("Awaits approval", "Waiting.*awaits approval"),
        ("Refused batch", "Cut.*refused batch"),
        ("Client calls", "Client"),
    ]:
        page.get_by_label(name).check()
        expect(rows).to_have_text(containing(title))
        page.get_by_label(name).uncheck()
    button(page, "Filters").click()
    expect(page.locator("#known-tool option[value=add]")).to_be_attached()
    for name, text, titles in [
        ("Tool", "weather", ["Client"]),
        ("Tool", "shop.pay", ["Cut", "Served"]),
        ("Tool", "add", ["Waiting"]),
        ("Tool", "Weather ", ["Client"]),
        ("User", "ada", ["Served"]),
        ("Metadata", "env=a=b", ["Client"]),
        ("Key", "key_0", []),
        ("Model", "another", []),
        ("Agent", "another", []),
        ("Until", "2020-01-01T09:00", []),
    ]:
        field = page.locator(".fields").get_by_label(name)
        field.fill(text)
        field.press("Tab")
        expect(page.locator(".chip")).to_have_count(1)
        expect(rows if titles else page.locator(".list h2")).to_have_text(
            containing(*titles or ["No session matches"])
        )
        address = page.url
        link(page, "Clear all").click()
        expect(field).to_have_value("")
    assert "until=2020-01-01T00%3A00" in address
    page.get_by_label("Time").select_option("Last hour")
    page.get_by_label("Status").select_option("incomplete")
    expect(rows).to_have_count(1)
    rows.click()
    page.reload()
    expect(page.locator(".rows [aria-current]")).to_contain_text("Cut")
    expect(page.locator("main .callout")).to_contain_text("Batch refused: truncated")
    expect(page.get_by_label("Time")).to_have_value("1h")
    page.go_back()
    page.go_back()
    expect(rows).to_have_count(4)


def test_rows_far_down_the_list_are_kept_fresh(page, team, engine, rows, said):
    secret = team.asks("A secret")
    hold = threading.Event()
    engine.says("Slowly", hold=hold)
    team.asks("The slow one", background=True)
    wait_until(lambda: len(engine.requests) == 2)
    for number in range(50):
        team.asks(f"Question {number}")
    team.opens()
    button(page, "Show older sessions").click()
    rows.nth(51).click()
    page.reload()
    expect(rows.nth(51)).to_be_in_viewport()
    expect(rows.nth(50)).to_contain_text("running")
    expect(said.first).to_have_text("A secret")
    hold.set()
    team.send("DELETE", f"responses/{secret['id']}")
    expect(page.locator("body")).not_to_contain_text(re.compile("running|A secret"))
    expect(rows).to_have_count(51)


def test_a_long_chain_is_one_row_and_reads_as_a_conversation(page, team, rows, said):
    turns = [None]
    for number in range(1, 46):
        if number == 30:
            team.opens(turns[5])
            expect(said).to_have_count(2 * 29)
        turns.append(team.asks(f"Q{number}", f"A{number}", after=turns[-1], instructions="Be kind"))
        if number == 5:
            branch = team.asks("Aside", after=turns[4])
    expect(said).to_have_count(2 * 45)  # it was shown to its end, and has grown
    page.reload()
    expect(rows).to_have_text(containing("Q1.*46 turns.*Q45"))
    expect(page.locator(".stepper")).to_contain_text("Turn 5 of 45")
    expect(page.locator(".opened")).to_be_in_viewport()
    button(page, "5 later turns").click()
    expect(said).to_have_text([f"{who}{number}" for number in range(1, 46) for who in "QA"])
    expect(page.get_by_text("Be kind")).to_have_count(1)
    link(page, "Latest turn").click()
    expect(said.last).to_be_in_viewport()
    link(page.get_by_label("Turn 4", exact=True), "Another branch").click()
    expect(said.nth(8)).to_have_text("Aside")
    assert page.url.endswith(branch["id"])


@on_both_databases
def test_a_resent_history_is_one_row_and_is_not_repeated(page, team, engine, rows, said):
    messages = []
    for number in range(1, 4):
        engine.says(f"A{number}")
        messages.append({"role": "user", "content": f"Q{number}"})
        body = {"model": "scripted", "max_tokens": 99, "system": "Be kind", "messages": messages}
        messages.append(
            {"role": "assistant", "content": team.send("POST", "messages", **body)["content"]}
        )
    team.opens()
    expect(rows).to_have_text(containing("Q1.*3 turns"))
    rows.click()
    expect(said).to_have_text(["Q1", "A1", "Q2", "A2", "Q3", "A3"])
    expect(page.get_by_text("Be kind")).to_have_count(1)


def test_a_rerun_is_reached_from_its_original_and_does_not_crowd_the_list(page, team, rows, said):
    original = team.asks("Once", "First answer")
    team.send("POST", f"audit/sessions/{original['id']}/rerun", instructions="Be brief")
    team.opens(original)
    link(page.locator("main"), "Re-run").click()
    expect(said).to_have_text(["Once", "Noted."])
    result = page.get_by_label("Result of the re-run")
    expect(result).to_contain_text(re.compile("another answer.*First answer.*Noted.", re.S))
    expect(rows).to_have_count(1)
    page.get_by_label("Re-runs").check()
    expect(rows).to_have_text(containing("Once.*re-run"))
    link(result, "Open the original").click()
    expect(said).to_have_text(["Once", "First answer"])


def test_a_search_says_how_far_back_an_unfinished_index_reaches(page, team):
    index = {"complete": False, "reaches": 86_400_000, "behind": False}
    found = {"sessions": [], "has_more": False, "next": None, "index": index}
    with page.route(re.compile("/sessions\\?search"), lambda route: route.fulfill(json=found)):
        team.opens(query="search=heron")
        expect(page.locator(".reach")).to_contain_text("reaches back to 2 Jan, 09:00 GMT+9")
    expect(page.locator(".reach")).to_have_count(0)


def test_a_long_search_says_how_far_it_has_looked_and_goes_on_by_itself(page, team):
    team.asks("An egret")
    short = {"sessions": [], "has_more": True, "next": "resq", "searched_to": 86_400_000}
    asked = []

    def answer(route):
        asked.append(route)
        if len(asked) < 8:
            route.fulfill(json=short)
        elif len(asked) > 8:
            route.continue_()

    with page.route(re.compile("/sessions\\?search"), answer):
        team.opens(query="search=egret")
        expect(page.locator(".reach")).to_contain_text("So far back to 2 Jan, 09:00 GMT+9")
        wait_until(lambda: page.title() and len(asked) == 8)  # a call lets the routes run
        asked[7].continue_()
        expect(page.locator(".rows mark")).to_have_text("egret")
        expect(page.get_by_text("Still looking")).to_have_count(0)


def test_what_was_added_to_a_conversation_is_in_its_place(page, team, said):
    talk = team.send("POST", "conversations", metadata={})["id"]
    first = team.asks("One", conversation=talk)
    team.send("POST", f"conversations/{talk}/items", items=[{"role": "user", "content": "Between"}])
    team.asks("Two", conversation=talk)
    team.opens(first)
    expect(said).to_have_text(["One", "Noted.", "Between", "Two", "Noted."])
    team.send("POST", f"conversations/{talk}/items", items=[{"role": "user", "content": [IMAGE]}])
    expect(page.locator(".added img")).to_have_js_property("naturalWidth", 1)


def test_an_approval_says_who_answered_it_and_when(page, team, tools):
    asking = [tools.spec | {"require_approval": "always"}]
    asked = team.asks("Pay 5", tool_call("pay", amount=5), tools=asking)
    team.opens(asked)
    approval = page.locator(".approval")
    expect(approval).to_contain_text("awaits approval")
    answer = {"approval_request_id": asked["output"][-1]["id"], "approve": True, "reason": "Owed"}
    team.asks([{"type": "mcp_approval_response", **answer}], after=asked, tools=asking, user="ada")
    by = rf"Approved by ada \({id_of(team.key)}\), \d+ \w+ \d+, [\d:]+ GMT\+9"
    expect(approval).to_contain_text(re.compile(by))
    link(approval, "in turn 2").click()
    expect(page.locator(".opened .call")).to_contain_text(re.compile("shop.pay.*ok"))
    expect(page.locator(".opened")).to_contain_text("Owed")


def test_a_tools_question_is_shown_as_its_form(page, site, engine, rows):
    settings = {"database": site.settings.database, "secret": SECRET, "chat_template": CHATML}
    engine.calls("book", table="<b>big</b>")
    engine.says("Booked.")
    with AskingServer() as shop:
        agent = Agent(engine.url, tools=[MCPServer(shop.url, label="shop")], **settings)
        paused = apart(agent.run_sync, "Book")
        Tenant(site, engine, page, "default").opens({"id": paused.id})
        question = page.locator(".approval")
        asked = "shop.book.*Who is the <b>big</b> table for.*awaits an answer"
        expect(question).to_contain_text(re.compile(asked))
        question.locator("summary").click()
        fields = ["string, required", "integer, default 2"]
        expect(question.locator("dd")).to_have_text(fields)
        apart(partial(agent.resume_sync, paused.id, answer={"name": "Grace"}))
        apart(agent.close)
    expect(question).to_contain_text("Answered")
    link(question, "in turn 2").click()
    expect(page.locator(".opened")).to_contain_text("Grace")
    expect(rows.first).to_contain_text("Answer: Who is the")


def test_a_sub_agent_and_its_caller_lead_to_each_other(page, site, engine, rows, said):
    settings = {"database": site.settings.database, "secret": SECRET, "chat_template": CHATML}
    translator = Agent(engine.url, name="translator", **settings)
    writer = Agent(engine.url, tools=[translator.as_tool("translate", "To French.")], **settings)
    engine.calls("translate", input="Good day")
    engine.says("Bonjour")
    engine.says("I said bonjour.")
    result = apart(writer.run_sync, "Greet Paris")
    apart(writer.close)
    Tenant(site, engine, page, "default").opens({"id": result.id})
    link(page.locator("main"), "Sub-agent").click()
    expect(said).to_have_text(["Good day", "Bonjour"])
    link(page, "another session").click()
    expect(said).to_have_text(["Greet Paris", "I said bonjour."])
    expect(rows.first).to_contain_text("Greet Paris")
    page.get_by_label("Time").select_option("Last hour")
    expect(rows.first).to_contain_text(re.compile("Good day.*sub-agent"))


def test_a_handoff_a_guard_and_a_suspended_call_are_told(page, site, engine):
    def pay(amount: int) -> str:
        return "paid"

    settings = {"database": site.settings.database, "secret": SECRET, "chat_template": CHATML}
    clerk = Agent(engine.url, tools=[Tool(pay, needs_approval=True)], **settings)
    limit = Guard(
        name="limit",
        call=lambda _, call: Deny("Too much") if "900" in str(call.arguments) else None,
    )
    billing = Agent(
        name="billing",
        instructions="Pay",
        tools=[pay, clerk.as_tool("clerk", "Pays.")],
        guards=[limit],
    )
    triage = Agent(engine.url, name="triage", instructions="Sort", handoffs=[billing], **settings)
    engine.calls("transfer_to_billing")
    engine.calls("pay", amount=900)
    engine.calls("clerk", input="Pay 5")
    engine.calls("pay", amount=5)
    result = apart(triage.run_sync, "Pay the bill")
    apart(triage.close)
    Tenant(site, engine, page, "default").opens({"id": result.id})
    expect(page.locator(".generation h4")).to_have_text(["triage", "billing", "billing"])
    expect(page.locator(".aside .line")).to_have_text("Sort")
    notes = containing(
        "Handed off to billing", "Guard limit denied.*Too much", "out of the log", "suspended"
    )
    expect(page.locator(".step.note")).to_have_text(notes)
    expect(page.locator(".call .badge")).to_have_text(
        ["ok", "rejected", "suspended", "awaits approval"]
    )


def test_raw_text_verdicts_and_the_exact_prompt_are_there_on_demand(page, team, tools):
    text = "Line one\r\nline two \x1b é😀 " * 1500
    script = "<think>A sum.</think>" + tool_call("add", a=1, b=2)
    response = team.asks(text, script, tools=[tools.spec])
    team.opens(response)
    button(page, "Details").click()
    expect(page.locator(".lane .label")).to_have_text(["Generation 1", "add", "Generation 2"])
    button(page, "Inspect").first.click()
    expect(page.locator(".raw .code")).to_have_text(script)
    expect(page.locator(".generation .facts")).to_contain_text("add: allowed")
    prompt = page.locator(".prompt")
    prompt.locator("summary").click()
    expect(prompt).to_contain_text("matches the logged hash")
    exact = team.send("GET", f"audit/sessions/{response['id']}/prompt")["text"]
    assert text.strip() in exact
    button(prompt, "Copy").click()
    expect(button(prompt, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == exact
    with page.expect_download() as download:
        button(prompt, "Download").click()
    assert download.value.path().read_bytes() == exact.encode()


def test_a_long_stream_is_followed_and_nothing_closes(page, team, engine, said):
    hold = threading.Event()
    lines = [f"Line {number} of a long answer.\n" for number in range(1500)]
    engine.says(["<think>Long.</think>", *lines, "The end."], delay=0.001, hold=hold)
    team.opens()
    team.asks("Write a lot", background=True)
    link(page, "Write a lot").click()
    expect(said.last).to_contain_text("Line 1 of")
    inspect = button(page, "Inspect")
    inspect.evaluate("button => { button.focus({preventScroll: true}); button.click() }")
    expect(said.last).to_have_text("".join(lines) + "The end.")
    expect(page.locator(".raw .code")).to_have_text(f"<think>Long.</think>{''.join(lines)}The end.")
    for _ in range(3):  # what is on the page is not sent again
        with page.expect_response(re.compile("/news")) as poll:
            pass
        assert len(poll.value.body()) < 100
    expect(page.locator(".ending")).to_be_in_viewport()
    expect(page.locator(".proof")).to_contain_text("Not sealed yet")
    page.locator("main").evaluate("main => main.scrollTop = 3000")
    hold.set()
    expect(page.locator(".proof")).to_contain_text("Verified")
    expect(said.last).to_contain_text("The end.")
    expect(inspect).to_be_focused()
    expect(inspect).to_have_attribute("aria-expanded", "true")
    assert abs(page.locator("main").evaluate("main => main.scrollTop") - 3000) < 100


def test_an_export_says_beforehand_how_it_will_verify(page, team, tools, rows):
    running = team.asks("Wait", tool_call("wait"), tools=[tools.spec], background=True)
    team.opens(running)
    expect(page.locator(".call")).to_contain_text("running")
    button(page, "Export").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("verifies as “unfinished”")
    wait_until(lambda: tools.calls)
    team.send("POST", f"responses/{running['id']}/cancel")
    with page.expect_download() as download:
        button(dialog, "Download").click()
    _, verb, file, *options = dialog.locator("code").inner_text().split()
    assert file == download.value.suggested_filename
    assert apart(partial(command, secret=None), verb, download.value.path(), *options).code == 0
    page.keyboard.press("Escape")
    expect(page.locator(".call")).to_contain_text("outcome unknown")
    page.get_by_label("Outcome unknown").check()
    expect(rows).to_have_text(containing("outcome unknown"))


def test_a_forged_turn_is_marked_in_place(page, team, site):
    first = team.asks("Balance?", "You owe 100.")
    team.opens(team.asks("Thanks", after=first))
    proof = page.locator(".proof")
    expect(proof).to_contain_text(re.compile("Verified.*Checked by this server, .*GMT"))
    with page.expect_request(re.compile("/verify")):
        button(proof, "Check again").click()
    database = site.services.reader.database
    its_row = log_rows.c.log_id == first["id"]
    [(content,)] = site.call(database.run(select(log_rows.c.content).where(its_row)))
    forged = bytes(content).replace(b"Balance?", b"Refund!!")
    assert forged != content
    site.call(database.run(update(log_rows).where(its_row).values(content=forged)))
    button(proof, "Check again").click()
    expect(proof).to_contain_text(re.compile("Not intact.*Turn 1: The content was changed"))
    expect(page.locator(".forged")).to_have_text(containing("Do not trust this turn.*Refund!!"))
    site.call(database.run(update(log_rows).where(its_row).values(content=b"[")))
    button(proof, "Check again").click()
    expect(page.locator("main")).to_contain_text(re.compile("cannot be shown.*Not intact"))


def test_a_finding_about_a_later_event_is_marked_at_its_step(page, team, tools):
    response = team.asks("Pay", tool_call("pay", amount=1), tools=[tools.spec])
    steps = team.send("GET", f"audit/sessions/{response['id']}")["responses"][0]["steps"]
    (seq,) = (step["seq"] for step in steps if step["type"] == "call")

    def add_finding(route):
        finding = {"place": response["id"], "event": seq + 1, "problem": "It was changed."}
        found = {"status": "tampered", "intact": False, "finding_count": 1, "findings": [finding]}
        route.fulfill(json=route.fetch().json() | found)

    with page.route(re.compile("/verify"), add_finding):
        team.opens(response)
        expect(page.locator(".finding + .step")).to_contain_text("shop.pay")


def test_each_figure_of_the_overview_leads_to_its_sessions(page, team, engine, tools, rows):
    team.asks("Paid", tool_call("pay", amount=1) + tool_call("ping"), tools=[tools.spec])
    team.asks("Cut", CUT_CALL, finish="length", tools=[tools.spec])
    engine.fails(400)
    broken = team.asks("Broken", background=True)
    wait_until(lambda: team.send("GET", f"responses/{broken['id']}")["status"] == "failed")
    team.send("GET", "audit/sessions?tool=pay")  # which starts the index
    team.opens()
    link(page, "Overview").click()
    totals = ["^3$", r"^\d", r"^[\d.]+ m?s$", "^1$", "^1$", "^0$"]
    expect(page.locator(".total")).to_have_text(containing(*totals))
    for figure, titles in [
        (page.get_by_label("Failures").locator(".total"), ["Broken"]),
        (page.get_by_label("Refused batches").locator(".bars a"), ["Cut"]),
        (page.get_by_label("By tool").locator("td a").first, ["Cut", "Paid"]),
        (page.get_by_label("By model").locator("td a").first, ["Broken", "Cut", "Paid"]),
        (page.get_by_label("Latency").locator(".total"), ["."]),
    ]:
        figure.click()
        expect(rows).to_have_text(containing(*titles))
        expect(page.locator(".tally")).to_contain_text(f"{len(titles)} session")
        page.go_back()
    page.get_by_label("Search").fill("broken")
    expect(page.locator(".total").first).to_have_text("1")
    page.get_by_label("Search").fill("")
    link(page.get_by_label("By tool"), "pay").click()
    expect(page.locator(".total").first).to_have_text("2")
    expect(page.get_by_label("By tool").locator("tbody th")).to_have_text(["pay"])
    assert page.get_by_label("Failures").locator(".total").get_attribute("href") is None
    page.get_by_label("Search").fill("paid")
    expect(page.locator(".total").first).to_have_text("1")


def test_an_auditor_sees_every_tenant_and_what_was_erased(page, team, site, engine, rows):
    erased = team.asks("A secret")
    team.asks("Go on", after=erased)
    team.send("DELETE", f"responses/{erased['id']}")
    Tenant(site, engine, page, auditor=True).opens(query="view=overview")
    expect(page.locator(".me")).to_contain_text("Auditor")
    tenant = page.get_by_label("By tenant").get_by_role("row", name=f"{team.name} ")
    tenant.locator("td a").first.click()
    rows.click()
    expect(page.locator(".notice")).to_contain_text("was erased")
    expect(page.locator(".proof")).to_contain_text("Verified")
    expect(page.locator("body")).not_to_contain_text("A secret")


def test_images_are_shown_from_the_log_until_they_are_erased(page, team, site, engine, tools):
    engine.calls("picture")
    seeing = Served(
        engine=engine.url, database=site.settings.database, mode="chat", allow_mcp=[tools.url]
    )
    with seeing as team.server:
        response = team.asks([{"role": "user", "content": [IMAGE]}], tools=[tools.spec])
    team.server = site
    team.opens(response)
    page.locator(".call summary").click()
    for place in (".said img", ".call img"):
        expect(page.locator(place)).to_have_js_property("naturalWidth", 1)
    path = f"/v1/audit/sessions/{response['id']}/image?item=0"
    assert site.http.get(path, headers=bearer(team.key)).content == PNG
    assert site.http.get(f"{path}&number=2", headers=bearer(team.key)).status_code == 404
    team.send("DELETE", f"responses/{response['id']}")
    assert site.http.get(path, headers=bearer(team.key)).status_code == 404
    expect(page.locator("main img")).to_have_count(0)


def test_it_says_when_the_server_is_away_and_recovers(page, team, site, engine, rows, said):
    hold = threading.Event()
    engine.says("Half", hold=hold)
    running = team.asks("Go", background=True)
    team.asks("Other")
    settings = {"engine": engine.url, "database": site.settings.database, "chat_template": CHATML}
    with Served(**settings) as team.server:
        team.opens(running)
        expect(rows).to_have_count(2)
        expect(said.last).to_have_text("Half")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator(".heading")).to_contain_text("running when last seen")
    page.get_by_label("Refused batch").check()
    expect(page.locator(".list")).to_have_text("The server cannot be reached.")
    hold.set()
    with Served(port=int(team.server.url.rpartition(":")[2]), **settings):
        expect(page.locator(".list")).to_contain_text("No session matches")
        expect(page.locator(".proof")).to_contain_text("Verified")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_silence_is_told_and_a_late_reply_is_not_shown_to_the_next_key(
    page, team, site, engine, rows
):
    other = Tenant(site, engine, page)
    other.asks("Their plan")
    team.asks("Our secret")
    team.opens()
    expect(rows).to_have_count(1)
    held = []

    def hold_ours(route):
        if team.key in route.request.headers["authorization"]:
            held.append(route)
        else:
            route.continue_()

    with page.route(re.compile("/sessions"), hold_ours):
        expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
        button(page, "Sign out").click()
        other.sign_in()
        expect(rows).to_have_text(containing("Their plan"))
        held[0].fulfill(json=team.send("GET", "audit/sessions?by=session"))
        expect(page.get_by_role("alert")).to_have_count(0)
        assert "secret" not in page.inner_text("body")


def test_it_works_by_keyboard_wide_and_narrow(page, team, rows, said):
    for title in ("First", "Second", "Third"):
        team.asks(title)
    team.opens()
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        expect(rows).to_have_count(3)
        for key in ("/", "ArrowDown", "Home", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(said.first).to_have_text("Second")
        expect(page.locator("main")).to_be_focused()
        assert page.locator("main").evaluate("main => main.scrollWidth") <= width
        page.keyboard.press("Escape")
        expect(rows.nth(1)).to_be_focused()
    page.keyboard.press("Tab")
    expect(button(page, "Export")).to_be_focused()


def test_arabic_reads_from_the_right_and_leaves_json_in_order(page, team, tools):
    arguments = {"text": "أحمد", "مبلغ": 120}
    call = tool_call("echo", **arguments)
    team.opens(team.asks("الطلب 15 وصل", call, tools=[tools.spec]))
    page.locator(".call summary").click()
    left_of = """(node, words) => words.map((word) => {
        const texts = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
        while (!texts.nextNode().data.includes(word));
        const range = new Range();
        range.setStart(texts.currentNode, texts.currentNode.data.indexOf(word));
        range.setEnd(texts.currentNode, range.startOffset + word.length);
        return range.getBoundingClientRect().left;
    })"""
    for place, words in [
        (".user .prose", ["وصل", "15", "الطلب"]),
        (".rows .title", ["وصل", "15", "الطلب"]),
        (".call .code", ["أحمد", "مبلغ", "120"]),
    ]:
        lefts = page.locator(place).first.evaluate(left_of, words)
        assert lefts == sorted(lefts), place


def test_text_stays_text_and_nothing_comes_from_elsewhere(page, team, site, tools):
    origins = set()
    page.goto("about:blank")
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    team.opens(team.asks(HOSTILE, tool_call("echo", text=HOSTILE), HOSTILE, tools=[tools.spec]))
    page.locator(".call summary").click()
    for place in (".heading > h2", ".user", ".pane:last-child", ".generation .prose", ".title"):
        expect(page.locator(place)).to_contain_text(HOSTILE[:38] + " \\u001b[2J")
    expect(page.locator(".title")).to_contain_text("\\u202eevil")
    assert page.locator(".split img").count() == 0
    assert origins == {site.url.split("/")[2]}
    for scheme, colour in (("dark", "rgb(14, 16, 21)"), ("light", "rgb(246, 247, 249)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    with page.context.new_page() as other, pytest.raises(Exception, match="TrustedHTML"):
        other.goto(page.url).frame.evaluate("document.body.innerHTML = '<b>'")


def test_a_kind_of_step_that_the_page_does_not_know_is_shown(page, team):
    def add_step(route):
        session = route.fetch().json()
        session["turns"][0]["steps"].append({"type": "new_kind", "seq": 99, "at": 0, "why": "So"})
        route.fulfill(json=session)

    with page.route(re.compile("/turns"), add_step):
        team.opens(team.asks("Hello"))
        expect(page.locator(".step summary")).to_have_text(re.compile("new kind.*So"))


@contextmanager
def mounted(settings, prefix):
    inner = create_app(settings)
    outer = Starlette(routes=[Mount(prefix, inner)], lifespan=inner.router.lifespan_context)
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        finally:
            server.should_exit = True
            thread.join()


def test_under_a_prefix_and_with_no_keys_it_tells_a_crash_from_tampering(
    page, engine, raw, tables, sqlite_database, monkeypatch
):
    async def adopt_none(*_, **__):
        return []

    monkeypatch.setattr(Leases, "adopt", adopt_none)  # or the server would recover it at once
    cut(tables, raw["slow"])
    database = apart(load, sqlite_database, tables)
    settings = Settings(engine=engine.url, database=database, secret=SECRET)
    with mounted(settings, "/team/agents") as url:
        page.goto(f"{url}/audit/#{raw['slow']}")
        expect(page.locator(".proof.warn")).to_contain_text(
            re.compile("Unfinished.*Start a server")
        )
        expect(page.locator(".rows [aria-current]")).to_contain_text("Take it slowly")
        page.goto(f"{url}/audit#resp_none")
        expect(page.locator("main")).to_contain_text("This session cannot be shown")
        page.goto("about:blank")


def test_an_answer_lists_the_sources_that_it_cites(page, team):
    ours = team.asks("Hi")["output"][-1]["id"].replace("msg_", "ws_")
    found = {"source": "S1", "url": "javascript:alert(1)", "title": "<b>Dances</b>"}
    search = {"type": "web_search_call", "id": ours, "status": "completed", "results": [found]}
    team.opens(team.asks([{"role": "user", "content": "Bees?"}, search], "They dance [S1]."))
    source = page.locator(".generation .source")
    expect(source).to_contain_text("cites S1<b>Dances</b> javascript:alert(1)")
    source.get_by_text("cites S1").click()
    expect(source.locator(".pane")).to_contain_text("Cited forThey dance")
    expect(source.locator("a")).to_have_count(0)
