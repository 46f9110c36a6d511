"""With default settings, a slip in the config, a revoked key or a runaway model does no harm."""

import threading

import pytest

from orchestrator import Agent, Problem, ToolError
from orchestrator.config import gather, load_settings
from orchestrator.core import events as ev
from orchestrator.log import api_keys
from orchestrator.log.api_keys import revoke_key
from orchestrator.testing import Reply
from tests.support.faults import Crashes, fence, final
from tests.support.server import openai_client, wait_until
from tests.support.tenants import bearer, make_key
from tests.support.wire import call

CONFIG = """
api_key = "${THE_KEY}"
secret = "${THE_SECRET}"
previous_secrets = ["$${THE_SECRET}"]
database = "sqlite:///${FOLDER:-data}/log.db"
port = "${THE_PORT}"
allow_mcp = ["https://${THE_HOST}/mcp"]

[models.coder]
engine = "http://${THE_HOST}"
template_kwargs = { notes = ["${THE_HOST}", 7] }

[mcp_servers.crm]
command = "crm"
args = ["$${KEPT}", "${THE_PORT}", 7]
tenants = ["${THE_HOST}"]
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name, value in {"KEY": "k", "SECRET": "s", "PORT": "81", "HOST": "h"}.items():
        monkeypatch.setenv(f"THE_{name}", value)
    (tmp_path / "orchestrator.toml").write_text(CONFIG)
    return tmp_path / "orchestrator.toml"


def test_variables_are_filled_in_in_every_string(config):
    settings = load_settings(config)
    secrets = [settings.api_key, settings.secret, *settings.previous_secrets]
    assert [each.get_secret_value() for each in secrets] == ["k", "s", "${THE_SECRET}"]
    assert settings.database == f"sqlite:///{config.parent}/data/log.db"
    assert (settings.port, settings.allow_mcp) == (81, ["https://h/mcp"])
    model, server = settings.models["coder"], settings.mcp_servers["crm"]
    assert (model.engine, model.template_kwargs) == (["http://h"], {"notes": ["h", 7]})
    assert (server.args, server.tenants) == (["${KEPT}", "81", "7"], ["h"])


@pytest.mark.parametrize("name", ["THE_KEY", "THE_SECRET"])
def test_a_key_or_secret_whose_variable_is_unset_or_empty_is_an_error(config, monkeypatch, name):
    monkeypatch.setenv(name, "")
    with pytest.raises(Problem, match="is empty"):
        load_settings(config)
    monkeypatch.delenv(name)
    with pytest.raises(Problem, match=name):
        load_settings(config)


def test_a_variable_need_not_be_set_for_what_is_not_used(config, monkeypatch):
    monkeypatch.delenv("THE_KEY")
    assert load_settings(config, api_key="given").api_key.get_secret_value() == "given"
    assert gather(config, {}, str, calls_out=False).port == 81


@pytest.mark.parametrize("text", ["${KEY}", "$(KEY)", "$API_KEY", "{{api_key}}", "sk-${KEY}"])
def test_a_placeholder_is_no_key_even_if_it_was_once_seeded(serve, monkeypatch, text):
    with pytest.raises(Problem, match="name of a variable"):
        serve(api_key=text)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(api_keys, "is_placeholder", lambda _: False)
        serve(api_key=text)
    assert serve().http.get("/v1/models", headers=bearer(text)).status_code == 401


@pytest.mark.parametrize("secret", ["changeme", "a" * 40, "${ORCHESTRATOR_SIGNING_SECRET}"])
def test_a_new_database_refuses_a_weak_secret(serve, secret):
    with pytest.raises(Problem, match="openssl rand"):
        serve(secret=secret)
    assert serve().http.get("/health").status_code == 200


def test_revoking_a_key_cancels_its_responses_and_no_others(serve, engine, tools):
    server = serve(allow_mcp=[tools.url])
    engine.respond(lambda _: Reply(call("wait")))
    keys = [make_key(server, "acme") for _ in range(2)]
    clients = [openai_client(server.url, key) for key in keys]
    ids = [c.responses.create(input="Go", tools=[tools.spec], background=True).id for c in clients]
    wait_until(lambda: len(tools.calls) == 2)
    server.call(revoke_key(server.services.reader.database, keys[0]))
    wait_until(lambda: clients[1].responses.retrieve(ids[0]).status == "cancelled", 10)
    assert clients[1].responses.retrieve(ids[1]).status == "in_progress"
    assert clients[1].responses.cancel(ids[1]).status == "cancelled"


def test_a_revoked_keys_response_is_not_carried_on_after_a_crash(serve, engine, tools):
    dying = serve(allow_mcp=[tools.url])
    key = make_key(dying, "default")
    Crashes(dying, {"ada": (ev.BatchJudged, False)})
    engine.respond(lambda _: Reply(call("pay", amount=1)))
    client = openai_client(dying.url, key)
    response = client.responses.create(input="Go", tools=[tools.spec], background=True, user="ada")
    wait_until(lambda: not dying.runtime.running)
    dying.call(revoke_key(dying.services.reader.database, key))
    fence(dying)
    survivor = serve(allow_mcp=[tools.url])
    survivor.http.headers.update(bearer(make_key(survivor, "default")))
    assert (final(survivor, response.id)["status"], tools.calls) == ("cancelled", [])


def test_a_batch_is_bounded_and_so_are_its_calls_in_flight(engine, sqlite_database):
    lock, running, most = threading.Lock(), set(), []
    full = threading.Event()

    def work(n: int) -> int:
        with lock:
            running.add(n)
            most.append(len(running))
        if len(running) == 32:
            full.set()
        full.wait(20)
        running.remove(n)
        return n

    engine.says(["".join(call("work", n=n) for n in range(300))])
    engine.says("Done.")
    with Agent(engine=engine.url, database=sqlite_database, mode="chat", tools=[work]) as agent:
        calls = agent.run_sync("Go").calls
    assert [each.output for each in calls[:256]] == [str(n) for n in range(256)]
    assert {each.error for each in calls[256:]} == {
        "Not run: at most 256 calls are taken at a time. Make it again."
    }
    assert (len(calls), len(most), max(most)) == (300, 256, 32)


def test_a_slow_call_holds_up_no_other_and_a_cancel_leaves_the_waiting_ones_not_run(
    serve, engine, tools
):
    server = serve(max_calls_in_flight=2)
    engine.says(call("wait") + call("ping") + call("ping") + call("wait") + call("pay", amount=1))
    response = server.client.responses.create(input="Go", tools=[tools.spec], background=True)
    wait_until(lambda: len(tools.calls) == 4)
    calls = server.client.responses.cancel(response.id).output[1:]
    told = [each.output or each.error.message.partition(".")[0] for each in calls]
    assert told == ["Outcome unknown", "pong", "pong", "Outcome unknown", "Not run"]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ToolError("No such order."), "No such order."),
        (ValueError("A date is YYYY-MM-DD."), "ValueError: A date is YYYY-MM-DD."),
        (ConnectionError("postgresql://app:hunter2@db"), "ConnectionError"),
        (KeyError("hunter2"), "KeyError"),
    ],
)
def test_the_model_reads_only_the_exceptions_that_are_meant_for_it(
    engine, sqlite_database, caplog, error, told
):
    def look_up() -> str:
        raise error

    engine.says(call("look_up"))
    engine.says("Sorry.")
    with Agent(engine=engine.url, database=sqlite_database, mode="chat", tools=[look_up]) as agent:
        assert agent.run_sync("Go").calls[0].error == told
    assert "hunter2" not in engine.prompts[-1] and str(error) in caplog.text
