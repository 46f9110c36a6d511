"""OAuth for MCP servers: client credentials, and a sign-in for each user."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from starlette.testclient import TestClient
from typer.testing import CliRunner

from orchestrator import Agent, App, MCPServer
from orchestrator.audit.verify.rules import breaches
from orchestrator.calls.mcp.oauth.reach import OAuthUnreachable, client_for
from orchestrator.cli import app as cli
from orchestrator.core import events as ev
from orchestrator.core.fold import fold
from orchestrator.core.problems import Problem
from orchestrator.testing import Reply, ScriptedEngine, tool_call
from tests.support.oauth_server import (
    CLIENT_SECRET,
    OAuthServer,
    agreement_in,
    browser,
    sign_in,
    to_an_application,
)
from tests.support.postgres import free_port, fresh_database
from tests.support.processes import ServerProcess
from tests.support.server import SECRET, Served, wait_until
from tests.support.storage import report_of
from tests.support.tenants import bearer, everything_stored, make_key

_USERS = (f"user-{number}" for number in count())


def calls_what_it_is_told(body):
    last = body["messages"][-1]
    offered = [tool["function"]["name"] for tool in body.get("tools", [])]
    if last["role"] == "user" and last["content"] in offered:
        arguments = {"input": "pay"} if last["content"] == "clerk" else {}
        return Reply(tool_call(last["content"], **arguments))
    return Reply(f"I read: {last['content']}")


@pytest.fixture(scope="module")
def site(postgres):
    """Two replicas. Browsers reach the second."""
    with ExitStack() as stack:
        engine = stack.enter_context(ScriptedEngine())
        engine.respond(calls_what_it_is_told)
        bank = stack.enter_context(OAuthServer())
        robot = {"issuer": bank.origin, "client_id": "robot", "client_secret": CLIENT_SECRET}
        ways = {
            "bank": True,
            "robot": robot | {"grant": "client_credentials"},
            "wrong": robot | {"grant": "client_credentials", "client_secret": "not-the-secret"},
            "app": to_an_application(bank),
        }
        port = free_port()
        settings = {
            "engine": engine.url,
            "mode": "chat",
            "database": stack.enter_context(fresh_database(postgres)),
            "public_url": f"http://127.0.0.1:{port}",
            "allow_mcp": [bank.url],
            "mcp_servers": {name: {"url": bank.url, "oauth": way} for name, way in ways.items()},
        }
        second = stack.enter_context(Served(port=port, **settings))
        first = stack.enter_context(Served(**settings))
        key = make_key(first, "acme")
        yield SimpleNamespace(
            engine=engine, bank=bank, first=first, second=second, key=key, settings=settings
        )


@pytest.fixture
def bank(site):
    site.bank.reset()
    return site.bank


class User:
    def __init__(self, site, name=None, key=None, label="bank"):
        self.name = name or next(_USERS)
        self.site = site
        self.headers = bearer(key or site.key)
        self.tool = {"type": "mcp", "server_label": label, "require_approval": "never"}

    def post(self, said, on=None, **more):
        body = {"input": said, "tools": [self.tool], "user": self.name} | more
        reply = (on or self.site.first).http.post("/v1/responses", json=body, headers=self.headers)
        assert not [secret for secret in self.site.bank.secrets if secret in reply.text]
        return reply.json()

    def answer(self, paused, approve=True, on=None):
        given = {"type": "mcp_approval_response", "approve": approve}
        said = [given | {"approval_request_id": paused["output"][-1]["id"]}]
        return self.post(said, on, previous_response_id=paused["id"])

    def signed_in(self):
        sign_in(url_of(self.post("Hello"))).raise_for_status()
        return self

    def sign_ins(self, **query):
        reply = self.site.first.http.get("/v1/mcp/sign_ins", params=query, headers=self.headers)
        return reply.json()["data"]


def url_of(paused):
    request = paused["output"][-1]
    assert (request["type"], request["name"]) == ("mcp_approval_request", "sign_in")
    return json.loads(request["arguments"])["url"]


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def sending(site, response):
    kinds = (ev.Dispatched, ev.CallRejected, ev.CallReturned, ev.CallSuspended)
    return [type(event) for event in site.first.events(response["id"]) if type(event) in kinds]


def test_a_listing_waits_for_a_sign_in_and_goes_on_at_another_replica(site, bank):
    user = User(site)
    paused = user.post("pay")
    again = user.answer(paused)  # too early
    assert "You are signed in to bank" in sign_in(url_of(again)).text
    assert text_of(user.answer(again, on=site.second)) == "I read: Done with [redacted]."
    assert len(bank.ran) == 1


def test_a_sign_in_ends_all_of_its_users_earlier_links(site, bank):
    user = User(site)
    unopened, begun, used = (url_of(user.post("pay")) for _ in range(3))
    with browser() as late:
        agreed = late.get(agreement_in(late.get(begun)), follow_redirects=False)
        sign_in(used).raise_for_status()
        for url in (unopened, used, agreed.headers["location"]):
            assert late.get(url).status_code == 404
    assert bank.grants == ["authorization_code"]


def test_a_call_waits_for_a_sign_in_and_runs_once_however_often_it_is_approved(site, bank):
    bank.lists_for_anybody = True
    user = User(site)
    paused = user.post("pay")
    assert sending(site, paused) == [ev.Dispatched, ev.CallRejected, ev.CallSuspended]
    sign_in(url_of(paused))
    texts = {text_of(user.answer(paused, on=replica)) for replica in (site.second, site.first)}
    assert (texts, len(bank.ran)) == ({"I read: Done with [redacted]."}, 1)


def test_an_approval_outlasts_a_sign_in_that_comes_between(site, bank):
    user = User(site).signed_in()
    user.tool["require_approval"] = "always"
    asking = user.post("pay")
    bank.access.clear()
    bank.refresh.clear()
    paused = user.answer(asking, on=site.second)
    sign_in(url_of(paused))
    assert text_of(user.answer(paused)) == "I read: Done with [redacted]."
    assert len(bank.ran) == 1


@pytest.mark.parametrize("at_the_call", [False, True])
def test_the_model_is_told_if_the_user_declines(site, bank, at_the_call):
    bank.lists_for_anybody = at_the_call
    user = User(site)
    assert text_of(user.answer(user.post("pay"), approve=False)).startswith("I read")
    assert "did not sign in to" in json.dumps(site.engine.requests[-1]["messages"])
    assert bank.ran == []


def test_a_user_who_declines_is_not_asked_again_until_their_next_message(site, bank):
    user = User(site)
    tools = [user.tool, {"type": "function", "name": "look"}]

    def after(response, said):
        return user.post(said, tools=tools, previous_response_id=response["id"])

    paused = user.post("look", tools=tools)
    denial = {"type": "mcp_approval_response", "approve": False}
    calling = after(paused, [denial | {"approval_request_id": paused["output"][-1]["id"]}])
    output = {"type": "function_call_output", "output": "seen"}
    answered = after(calling, [output | {"call_id": calling["output"][-1]["call_id"]}])
    assert text_of(answered) == "I read: seen"
    assert url_of(after(answered, "pay"))


def test_two_replicas_refresh_once_and_log_each_second_send(site, bank):
    user = User(site).signed_in()
    replicas = (site.first, site.second)
    for replica in replicas:
        user.post("Hello", replica)
    bank.reset()
    bank.access.clear()
    both = threading.Barrier(2)
    bank.before_refusing = lambda: both.wait(30)
    with ThreadPoolExecutor() as threads:
        responses = list(threads.map(lambda replica: user.post("pay", replica), replicas))
    assert (bank.grants, len(bank.ran)) == (["refresh_token"], 2)
    for response in responses:
        twice = [ev.Dispatched, ev.CallRejected, ev.Dispatched, ev.CallReturned]
        assert sending(site, response) == twice

    events = site.first.events(responses[0]["id"])
    at = [type(event) for event in events].index(ev.CallRejected)
    before = fold(events[:at])
    assert list(breaches(before, events[at + 1], content=True)) == [
        "A call is dispatched a second time."
    ]
    assert list(breaches(before, replace(events[at], status=500), content=True)) == [
        "A call counts as not run, though only a 401 shows that."
    ]


def test_a_401_after_a_calls_first_round_does_not_begin_it_again(site, bank):
    user = User(site).signed_in()
    bank.expires_between_rounds = True
    response = user.post("pay")
    assert "401" in text_of(response)
    assert (sending(site, response), len(bank.ran)) == ([ev.Dispatched, ev.CallReturned], 1)


def test_a_task_that_outlasts_its_token_is_polled_with_a_new_one(site, bank):
    user = User(site).signed_in()
    bank.expires_during_a_task = True
    response = user.post("pay")
    assert text_of(response) == "I read: Done with [redacted]."
    assert (bank.grants[-1], len(bank.ran)) == ("refresh_token", 1)
    assert sending(site, response) == [ev.Dispatched, ev.CallReturned]


def test_erasing_cancels_a_task_with_its_users_token_after_its_replica_has_gone(site, bank):
    user = User(site).signed_in()
    bank.expires_during_a_task = True
    bank.tasks_end = False
    with Served(**site.settings, drain_seconds=0.01) as leaving, ThreadPoolExecutor() as threads:
        body = {"input": "pay", "tools": [user.tool], "user": user.name}
        body["conversation"] = leaving.http.post(
            "/v1/conversations", json={}, headers=user.headers
        ).json()["id"]
        threads.submit(leaving.http.post, "/v1/responses", json=body, headers=user.headers)
        wait_until(lambda: "refresh_token" in bank.grants)
        leaving.stop()
    assert bank.cancelled == []
    site.first.http.delete(f"/v1/conversations/{body['conversation']}", headers=user.headers)
    assert [token in bank.access for token in bank.cancelled] == [True]


def test_a_call_that_lacks_a_scope_is_left_for_the_model_to_make_again(site, bank):
    user = User(site).signed_in()
    paused = user.post("wipe")
    sign_in(url_of(paused))
    assert "call it again" in text_of(user.answer(paused))
    assert bank.ran == []
    assert text_of(user.post("wipe")) == "I read: Done with [redacted]."


def test_client_credentials_need_no_user_and_send_a_call_at_most_twice(site, bank):
    robot = User(site, label="robot")
    assert text_of(robot.post("pay", user=None)) == "I read: Done with [redacted]."
    bank.refuses_calls = True
    refused = robot.post("pay", user=None)
    assert sending(site, refused).count(ev.Dispatched) == 2
    assert (bank.grants, len(bank.ran)) == (["client_credentials"] * 2, 1)
    assert User(site, label="wrong").post("pay")["error"]["code"] == "mcp_oauth_failed"


def test_tokens_serve_only_their_tenant_and_user_and_no_claim_gets_a_proven_users(site, bank):
    name = next(_USERS)
    User(site, name, make_key(site.first, "acme", user=name)).signed_in()
    rival = make_key(site.first, "rival", user=name)
    for other in (User(site, name), User(site, name, rival), User(site)):
        assert url_of(other.post("pay"))
    assert User(site).post("pay", user=None)["error"]["code"] == "user_required"
    assert bank.ran == []


def test_a_link_says_who_gets_access_and_ends_only_in_the_browser_that_agreed(site, bank):
    user = User(site, "<i>ada</i>")
    with browser() as own, browser() as other:
        page = own.get(url_of(user.post("pay")))
        assert "&lt;i&gt;ada&lt;/i&gt;" in page.text
        assert "close the page" in other.get(agreement_in(page)).text
        at_the_issuer = own.get(agreement_in(page), follow_redirects=False).headers["location"]
        assert other.get(at_the_issuer).status_code == 403
    assert user.sign_ins(user=user.name) == []


def test_a_sender_cannot_pass_a_link_off_as_its_readers_own(site, bank):
    own_key = make_key(site.first, "acme", user="grace")
    with browser() as reader:
        claimed, proven = (
            reader.get(url_of(sender.post("pay"))).text
            for sender in (User(site, "grace"), User(site, key=own_key))
        )
    assert ">grace<" in claimed and "not verified" in claimed
    assert ">grace<" in proven and "not verified" not in proven


def test_an_application_finishes_a_sign_in_only_as_the_user_who_began_it(site, bank):
    user = User(site, label="app")
    paused = user.post("pay")
    back = str(sign_in(url_of(paused)).url)
    assert site.second.http.post("/v1/mcp/sign_ins", json={"callback_url": back}).status_code == 401
    for name, status in (("another", 403), (user.name, 200)):
        body = {"callback_url": back, "user": name}
        reply = site.second.http.post("/v1/mcp/sign_ins", json=body, headers=user.headers)
        assert reply.status_code == status
    assert text_of(user.answer(paused)) == "I read: Done with [redacted]."


def test_a_sign_in_is_listed_and_revoked_by_its_user_or_tenant_alone(site, bank):
    user = User(site).signed_in()
    [listed] = user.sign_ins(user=user.name)
    assert (listed["server_label"], listed["status"]) == ("bank", "active")
    path = f"/v1/mcp/sign_ins/{listed['id']}"
    for key in (make_key(site.first, "rival"), make_key(site.first, "acme", user="colleague")):
        assert listed not in User(site, key=key).sign_ins()
        assert site.first.http.delete(path, headers=bearer(key)).status_code == 404
    user.post("Hello")
    assert site.second.http.delete(path, headers=user.headers).json()["revoked_by_issuer"]
    assert url_of(user.post("pay"))


def test_the_command_lists_and_revokes(site, bank):
    user = User(site).signed_in()

    def run(*words):
        env = {"ORCHESTRATOR_DATABASE": site.settings["database"], "ORCHESTRATOR_SECRET": SECRET}
        whose = ["--tenant", "acme", "--user", user.name]
        return CliRunner().invoke(cli, ["sign-ins", *words, *whose], env=env).output

    assert re.search(rf"signin_\w+ +acme +{user.name} +bank +active", run("list"))
    assert "Its issuer has revoked it" in run("revoke")
    assert json.loads(run("list", "--json")) == []


def test_a_response_that_cannot_pause_gives_the_link_to_the_user_or_the_model(site, bank):
    user = User(site)
    error = user.post("pay", store=False)["error"]
    assert (error["code"], "/mcp/sign-in/" in error["message"]) == ("mcp_sign_in_required", True)
    bank.lists_for_anybody = True
    sign_in(re.search(r"http://\S+", text_of(user.post("pay", store=False)))[0])
    assert text_of(user.post("pay", store=False)) == "I read: Done with [redacted]."


def test_messages_cannot_pause_and_gives_the_link(site, bank):
    user = User(site)
    body = {
        "model": "scripted",
        "max_tokens": 999,
        "messages": [{"role": "user", "content": "pay"}],
        "mcp_servers": [{"type": "url", "name": "bank"}],
        "metadata": {"user_id": user.name},
    }

    def reply():
        return site.first.http.post("/v1/messages", json=body, headers=user.headers).json()

    error = reply()["error"]
    assert (error["code"], "/mcp/sign-in/" in error["message"]) == ("mcp_sign_in_required", True)
    bank.lists_for_anybody = True
    sign_in(re.search(r"http://\S+", reply()["content"][-1]["text"])[0])
    assert (reply()["content"][-1]["text"], len(bank.ran)) == ("I read: Done with [redacted].", 1)


@pytest.fixture(scope="module")
def shop(site):
    """Served agents: one with a server of its own, and one whose sub-agent has it."""
    oauth = {"issuer": site.bank.origin, "client_id": "the-shop", "client_secret": CLIENT_SECRET}
    teller = Agent(tools=[MCPServer(site.bank.url, label="till", oauth=oauth)])
    agents = {"teller": teller, "manager": Agent(tools=[teller.as_tool("clerk", "Pays.")])}
    shared = {name: site.settings[name] for name in ("engine", "mode", "database")}
    app = App(agents=agents, secret=SECRET, public_url="http://localhost", **shared)
    with TestClient(app, base_url="http://localhost", headers=bearer(site.key)) as http:
        yield http


def sign_in_at(shop, url):
    """Returns our page, and the issuer's URL."""
    page = shop.get(url)
    at_the_issuer = shop.get(str(agreement_in(page)), follow_redirects=False).headers["location"]
    with browser() as own:
        shop.get(own.get(at_the_issuer, follow_redirects=False).headers["location"])
    return page.text, at_the_issuer


def test_a_served_agents_sub_agent_signs_in_with_its_own_client(site, bank, shop):
    body = {"model": "manager", "user": next(_USERS)}
    paused = shop.post("/v1/responses", json=body | {"input": "clerk"}).json()
    assert "client_id=the-shop" in sign_in_at(shop, url_of(paused))[1]
    answer = {"type": "mcp_approval_response", "approve": True}
    body["input"] = [answer | {"approval_request_id": paused["output"][-1]["id"]}]
    done = shop.post("/v1/responses", json=body | {"previous_response_id": paused["id"]}).json()
    assert (text_of(done), len(bank.ran)) == ("I read: I read: Done with [redacted].", 1)

    [listed] = User(site).sign_ins(user=body["user"])  # at a replica that has no such agent
    gone = site.first.http.delete(f"/v1/mcp/sign_ins/{listed['id']}", headers=bearer(site.key))
    assert gone.json()["revoked_by_issuer"] and bank.secrets[-1] not in bank.refresh
    assert url_of(shop.post("/v1/responses", json=body | {"input": "clerk"}).json())


def test_a_served_agent_gives_the_link_in_chat_and_goes_on_after_it(site, bank, shop):
    body = {"model": "teller", "user": next(_USERS)}
    messages = [{"role": "user", "content": "pay"}]

    def reply():
        completion = shop.post("/v1/chat/completions", json=body | {"messages": messages}).json()
        return completion["choices"][0]["message"]

    asking = reply()
    page, _ = sign_in_at(shop, re.search(r"http://\S+", asking["content"])[0])
    assert "Sign in to teller/till" in page
    messages += [asking, {"role": "user", "content": "pay"}]
    assert (reply()["content"], len(bank.ran)) == ("I read: Done with [redacted].", 1)


def test_a_rerun_uses_no_sign_in_but_that_of_its_originals_user(site, bank, shop):
    def post(said, user, key=site.key):
        body = {"model": "teller", "input": said, "user": user}
        return shop.post("/v1/responses", json=body, headers=bearer(key)).json()

    def rerun(response, **fork):
        return shop.post(f"/v1/audit/sessions/{response['id']}/rerun", json=fork).json()

    ada, bob = next(_USERS), next(_USERS)
    own_key = make_key(site.first, "acme", user=ada)
    sign_in_at(shop, url_of(post("Hello", bob)))
    sign_in_at(shop, url_of(post("Hello", ada, own_key)))
    naming_bob = post("Hello", bob, own_key)  # which her own key overrides
    assert "sign_in" in str(rerun(naming_bob, live_tools=True)["after"])
    assert rerun(naming_bob)["diff"] == []
    assert rerun(post("Hello", bob), live_tools=True)["diff"] == []


def test_a_rerun_with_live_tools_lists_them_as_its_originals_user(site, bank):
    user = User(site).signed_in()
    path = f"/v1/audit/sessions/{user.post('pay')['id']}/rerun"
    reply = site.first.http.post(path, json={"live_tools": True}, headers=user.headers)
    assert reply.json()["diff"] == []


def test_doctor_finds_the_issuer_and_tries_client_credentials(site, bank, tmp_path):
    robot = f'grant = "client_credentials", issuer = "{bank.origin}", client_id = "robot"'
    ways = {
        "bank": "true",
        "robot": f'{{ {robot}, client_secret = "{CLIENT_SECRET}" }}',
        "wrong": f'{{ {robot}, client_secret = "not-the-secret" }}',
        "astray": f'{{ issuer = "{bank.origin}/other" }}',
    }
    config = tmp_path / "orchestrator.toml"
    sections = (f'[mcp_servers.{n}]\nurl = "{bank.url}"\noauth = {w}\n' for n, w in ways.items())
    config.write_text('public_url = "https://agents.example"\n' + "".join(sections))
    flags = [
        "--config",
        config,
        "--engine",
        site.engine.url,
        "--database",
        site.settings["database"],
    ]
    done = CliRunner().invoke(
        cli, ["doctor", *map(str, flags)], env={"ORCHESTRATOR_SECRET": SECRET}
    )
    told = dict(zip(ways, done.stdout.split("MCP server ")[1:5], strict=False))
    assert done.exit_code == 1
    assert f"issuer: {bank.origin}" in told["bank"]
    assert "tools (2): pay, wipe" in told["robot"]
    assert "invalid_grant" in told["wrong"]
    assert "OAuth failed" in told["astray"]
    assert not [secret for secret in bank.secrets if secret in done.output]


def test_a_requests_own_token_that_has_expired_has_a_code_and_is_sent_once(site, bank):
    user = User(site, label="own")
    user.tool |= {"server_url": bank.url, "authorization": "an-expired-token"}
    assert user.post("pay")["error"]["code"] == "mcp_unauthorized"
    bank.lists_for_anybody = True
    response = user.post("pay")
    [error] = [item["error"] for item in response["output"] if item["type"] == "mcp_call"]
    assert (error["type"], error["code"]) == ("http_error", 401)
    assert sending(site, response) == [ev.Dispatched, ev.CallReturned]


@pytest.mark.parametrize(
    ("server", "trusts_issuer", "allows_prefix", "is_reached"),
    [
        ("https://mcp.example/mcp", False, False, False),
        ("https://mcp.example/mcp", True, False, True),
        ("https://mcp.example/mcp", False, True, True),
        ("http://localhost:1/mcp", False, False, True),
    ],
)
@pytest.mark.anyio
async def test_a_server_cannot_name_an_address_that_the_operator_has_not(
    bank, server, trusts_issuer, allows_prefix, is_reached
):
    by_name = bank.origin.replace("127.0.0.1", "localhost")
    issuer = by_name if trusts_issuer else None
    refusal = pytest.raises(OAuthUnreachable, match="not one that this server may call")
    async with client_for(server, issuer, [by_name] if allows_prefix else []) as client:
        with nullcontext() if is_reached else refusal:
            await client.post(f"{by_name}/token", data={"grant_type": "client_credentials"})
    assert bool(bank.grants) == is_reached


def test_a_program_signs_its_user_in_through_loopback(site, bank, sqlite_database):
    def approve(call):
        return "You are signed in" in sign_in(call.sign_in_url).text

    settings = {"engine": site.engine.url, "mode": "chat", "database": sqlite_database}
    tools = [MCPServer(bank.url, label="bank", oauth=True)]
    with Agent(tools=tools, approve=approve, **settings) as agent:
        assert agent.run_sync("pay").text == "I read: Done with [redacted]."
    with Agent(tools=tools, **settings) as later:
        assert later.run_sync("pay").text == "I read: Done with [redacted]."
        assert later.run_sync("pay", user="guest").approvals[0].sign_in_url
    with pytest.raises(Problem, match="client_id needs the issuer"):
        MCPServer(bank.url, oauth={"client_id": "robot"})


def test_a_kill_during_a_sign_in_ends_with_the_tool_run_once(site, bank, tmp_path):
    bank.lists_for_anybody = True
    config = tmp_path / "orchestrator.toml"
    config.write_text(f'[mcp_servers.bank]\nurl = "{bank.url}"\noauth = true\n')
    flags = {name: site.settings[name] for name in ("engine", "mode", "database", "public_url")}
    user = User(site)
    with ServerProcess(tmp_path / "log", config=config, log_level="debug", **flags) as process:
        process.ready()
        with browser() as http:
            http.base_url = process.url
            doomed = SimpleNamespace(http=http)
            other = User(site)
            sign_in(url_of(other.post("pay", doomed)))
            bank.access.clear()
            other.post("pay", doomed)  # so that it has held tokens, and refreshed one
            bank.ran.clear()
            paused = user.post("pay", doomed)
        process.kill()
    sign_in(url_of(paused))
    assert text_of(user.answer(paused)) == "I read: Done with [redacted]."
    assert len(bank.ran) == 1
    assert not [secret for secret in bank.secrets if secret in process.log.read_text()]


def test_the_log_verifies_and_no_row_holds_a_token(site, bank):
    User(site).signed_in().post("pay")
    stored = everything_stored(site.first).decode("latin-1")
    assert "Done with [redacted]" in stored
    assert not [secret for secret in bank.secrets if secret in stored]
    assert report_of(site.first).findings == []
