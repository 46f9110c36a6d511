"""Quotas, on two replicas that share a Postgres."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import AsyncMock, patch

import anthropic
import anyio
import openai
import pytest

from orchestrator import Problem, clock
from orchestrator.audit.verify.proof import verify_log
from orchestrator.config import load_settings
from orchestrator.core.access import Caller
from orchestrator.intake.quotas.sharing import SharedMeters
from orchestrator.log.api_keys import id_of
from orchestrator.log.usage.charges import DAY_MS
from orchestrator.settings import QuotaSettings
from orchestrator.testing import CHATML, Reply
from tests.support.auditing import KEYS
from tests.support.clients import HI, anthropic_client, connect, mcp_servers, turn
from tests.support.faults import Proxy, query
from tests.support.postgres import fresh_database
from tests.support.server import Served, openai_client, wait_until
from tests.support.tenants import bearer, make_key
from tests.support.wire import call

HUNDRED = (90, 10)  # tokens in and out
DAILY = 100_000
QUOTAS = {
    "user": {"rpm": 2},
    "tenants": {
        "burst": {"rpm": 20},
        "small": {"rpm": 1},
        "wordy": {"tpm": 150},
        "staff": {"users": {"boss": {"rpm": "unlimited"}}},
    },
}


@pytest.fixture(autouse=True)
def _engine_answers(engine):
    engine.respond(lambda _: Reply("Fine.", usage=HUNDRED))


@pytest.fixture(scope="module")
def replicas(postgres, shared_engine, shared_tools):
    with ExitStack() as stack:
        settings = {"engine": shared_engine.url, "chat_template": CHATML, "quotas": QUOTAS}
        settings["database"] = stack.enter_context(fresh_database(postgres))
        settings["allow_mcp"] = [shared_tools.url]
        both = [stack.enter_context(Served(**settings)) for _ in range(2)]
        wait_until(lambda: both[0].services.quotas._shared.others)
        yield both


def ask(server, key, **body):
    return server.http.post("/v1/responses", json={"input": "Hi"} | body, headers=bearer(key))


def left(reply, unit):
    return int(reply.headers[f"x-ratelimit-remaining-{unit}"])


def knows_it_is_used_up(server, tenant, key=None, user=None):
    """Asked inside, since a request would count."""

    async def check():
        return server.services.quotas.refusal(Caller(tenant, key and id_of(key), user=user))

    return wait_until(lambda: server.call(check()))


@contextmanager
def later(seconds):
    now = clock.now
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "now", lambda: now() + seconds * 1000)
        yield


def test_a_keys_requests_are_counted_down_and_then_refused_on_every_replica(replicas, engine):
    one, other = replicas
    key = make_key(one, "acme", rpm=3)
    replies = [ask(one, key, stream=stream) for stream in (False, True, False)]
    assert [left(reply, "requests") for reply in replies] == [2, 1, 0]
    assert replies[0].headers["x-ratelimit-limit-requests"] == "3"
    assert 0 < int(replies[0].headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    assert "x-ratelimit-limit-tokens" not in replies[0].headers

    knows_it_is_used_up(other, "acme", key)
    for server in replicas:
        refused = ask(server, key)
        assert (refused.status_code, left(refused, "requests")) == (429, 0)
        assert 0 < int(refused.headers["retry-after"]) <= 60
        assert "This key has used its quota of 3 requests a minute" in refused.text
    assert len(engine.requests) == 3
    assert other.http.get("/v1/responses", headers=bearer(key)).status_code == 200
    free = ask(other, make_key(one, "acme"))
    assert free.status_code == 200 and "x-ratelimit-limit-requests" not in free.headers


def test_each_api_refuses_in_its_own_shape_without_reading_the_body(replicas):
    server = replicas[0]
    key = make_key(server, "small")
    choices = {"messages": HI, "n": 3}  # one request
    assert server.http.post("/v1/chat/completions", json=choices, headers=bearer(key)).is_success

    with openai_client(server.url, key) as client:
        for send in (
            lambda: client.responses.create(input="Hi"),
            lambda: client.responses.compact(model="scripted", input="Hi"),
            lambda: client.chat.completions.create(model="scripted", messages=HI, stream=True),
        ):
            with pytest.raises(openai.RateLimitError, match="This tenant") as caught:
                send()
            assert caught.value.code == "rate_limit_exceeded"
    with pytest.raises(anthropic.RateLimitError) as caught:
        anthropic_client(server, api_key=key).messages.create(
            model="scripted", messages=HI, max_tokens=9
        )
    assert caught.value.body["error"]["type"] == "rate_limit_error"
    assert "retry-after" in caught.value.response.headers
    with connect(server, additional_headers=bearer(key)) as socket:
        assert turn(socket, input="Hi")[-1]["status"] == 429
    assert server.http.post("/v1/responses", content="{", headers=bearer(key)).status_code == 429


def test_a_user_has_one_quota_whether_proven_or_claimed(replicas):
    one, other = replicas
    service = make_key(one, "staff")
    own = make_key(one, "staff", user="ada")
    assert left(ask(one, service, user="ada"), "requests") == 1
    assert left(ask(one, own, user="somebody else"), "requests") == 0
    knows_it_is_used_up(other, "staff", user="ada")
    refused = ask(other, service, safety_identifier="ada")
    assert (refused.status_code, left(refused, "requests")) == (429, 0)
    assert ask(other, own).status_code == 429
    assert ask(other, make_key(one, "elsewhere"), user="ada").status_code == 200
    assert [ask(other, service, user="boss").status_code for _ in range(3)] == [200] * 3


def test_a_burst_on_both_replicas_gets_the_quota_once(replicas):
    key = make_key(replicas[0], "burst")
    with ThreadPoolExecutor(16) as threads:
        statuses = list(threads.map(lambda n: ask(replicas[n % 2], key).status_code, range(80)))
    assert set(statuses) == {200, 429}
    assert 20 <= statuses.count(200) < 30  # benchmarks/quotas.py measures it


def test_tokens_of_both_replicas_add_up_and_a_failure_costs_none(replicas, engine):
    one, other = replicas
    key = make_key(one, "wordy")
    engine.fails(400)
    assert ask(one, key, input="word " * 80).status_code == 400
    assert ask(one, key, model="unknown").status_code == 404
    assert left(ask(one, key), "tokens") == 50
    assert ask(other, key).status_code == 200
    knows_it_is_used_up(one, "wordy")
    assert "150 tokens a minute" in ask(one, key).text


def test_the_input_of_a_running_request_counts_already(replicas, engine):
    server = replicas[0]
    key = make_key(server, "acme", tpm=1000)
    hold = threading.Event()
    engine.says("Slowly.", hold=hold, usage=HUNDRED)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(ask, server, key, input="word " * 1000)
        wait_until(lambda: engine.requests)
        assert ask(server, key).status_code == 429
        hold.set()
        assert left(running.result(), "tokens") == 900


def test_the_history_and_the_output_of_a_running_request_count_on_every_replica(replicas, engine):
    one, other = replicas
    key = make_key(one, "acme", tpm=3000)
    engine.says("Fine.", usage=HUNDRED)
    first = ask(one, key, input="word " * 1600).json()["id"]
    hold = threading.Event()
    engine.says(["word "] * 1600, hold=hold, usage=HUNDRED)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(ask, one, key, previous_response_id=first)
        try:
            knows_it_is_used_up(other, "acme", key)
        finally:
            hold.set()
        assert running.result().json()["status"] == "completed"
        assert left(running.result(), "tokens") == 2800


@pytest.mark.parametrize("limit", ["tpm", "tokens_per_day"])
def test_a_generation_is_cut_once_all_have_written_far_past_the_quota(replicas, engine, limit):
    one, other = replicas
    key = make_key(one, "acme", **{limit: 1000})
    caller = Caller("acme", id_of(key))
    long = ["word"] * 3500  # either could end, if it were alone
    never = threading.Event()
    engine.says(long, hold=never)

    async def write_on_the_other():
        await other.services.keys.catch_up()
        return (await other.services.quotas.admit(caller)).write(long)

    one.call(one.services.keys.catch_up())
    tab = one.call(one.services.quotas.admit(caller))
    assert other.call(write_on_the_other()) is None
    knows_it_is_used_up(one, "acme", key)
    with pytest.MonkeyPatch.context() as patch:  # it was admitted before the other wrote
        patch.setattr(one.services.quotas, "refusal", lambda _: None)
        patch.setattr(one.services.quotas, "admit", AsyncMock(return_value=tab))
        response = ask(one, key).json()
    assert (response["status"], response["error"]["code"]) == ("failed", "rate_limit_exceeded")
    assert 1500 < response["usage"]["output_tokens"] <= 3500
    assert response["output"][0]["content"][0]["text"].startswith("wordword")
    wait_until(lambda: engine.aborted)
    assert one.call(verify_log(one.services.reader.database, KEYS)).intact


@pytest.mark.parametrize("limit", ["tpm", "tokens_per_day"])
def test_a_running_loop_is_stopped_and_keeps_its_work(replicas, engine, tools, limit):
    server = replicas[0]
    engine.respond(lambda _: Reply(call("ping"), usage=HUNDRED))
    response = ask(server, make_key(server, "acme", **{limit: 250}), tools=[tools.spec]).json()
    assert (response["status"], response["error"]["code"]) == ("failed", "rate_limit_exceeded")
    assert [item["status"] for item in response["output"][1:]] == ["completed"] * 3
    assert (len(tools.calls), response["usage"]["total_tokens"]) == (3, 300)

    body = {"messages": HI, "max_tokens": 999, "mcp_servers": mcp_servers(tools)}
    key = make_key(server, "acme", **{limit: 50})
    reply = server.http.post("/v1/messages", json=body, headers=bearer(key))
    assert (reply.status_code, reply.headers["x-should-retry"]) == (429, "false")
    assert "retry-after" in reply.headers and reply.json()["partial_message"]["content"]
    assert server.call(verify_log(server.services.reader.database, KEYS)).intact


def test_a_retry_gets_its_lost_reply_although_that_used_the_quota_up(replicas, engine, tools):
    server = replicas[0]
    key = make_key(server, "acme", rpm=1)
    engine.says(call("pay", amount=1))
    with Proxy(server.url) as proxy, openai_client(proxy.url, key) as client:
        proxy.lose_reply_to = b"POST"
        response = client.with_options(max_retries=1).responses.create(
            input="Pay", tools=[tools.spec]
        )
    assert (response.output_text, proxy.lost_replies, len(tools.calls)) == ("Fine.", 1, 1)


def test_quotas_survive_a_restart_and_come_back_in_time(serve, database):
    quotas = {"tenant": {"rpm": 2}, "user": {"tokens_per_day": 100}}
    with later(-clock.now() // 1000 % 86_400 + 3600):  # far from midnight
        first = serve(database=database, quotas=quotas)
        assert [ask(first, "none", user=user).status_code for user in "ab"] == [200, 200]
        first.stop()
        second = serve(database=database, quotas=quotas)
        assert "2 requests a minute" in ask(second, "none").text
        with later(60):
            assert ask(second, "none").status_code == 200
        second.stop()

        plain = serve(database=database)
        query(plain, "DELETE FROM quota_notes")  # as they are after a minute
        third = serve(database=database, quotas=quotas)
        refused = ask(third, "none", user="a")
        assert "100 tokens a day" in refused.text
        assert 22 * 3600 < int(refused.headers["retry-after"]) < 24 * 3600
        with later(24 * 3600):
            assert ask(third, "none", user="a").status_code == 200


@contextmanager
def notes_stalled(server):
    notes = server.services.quotas._shared._notes
    swap, stalled, released = notes.swap, threading.Event(), threading.Event()

    async def stall(own):
        stalled.set()
        while not released.is_set():
            await anyio.sleep(0.01)
        return await swap(own)

    with patch.object(notes, "swap", stall):
        try:
            assert stalled.wait(20)
            yield
        finally:
            released.set()


def exchange(*servers):
    """The first may be under way, and the second may send a note that was begun earlier."""
    for server in servers:
        for _ in range(3):
            server.call(server.services.quotas._shared.next_exchange())


def read_usage(server):
    server.call(server.services.quotas._shared._read_usage())


def used_today(server, key):
    return DAILY - left(ask(server, key, input=[]), "tokens")  # a bad request spends none


@pytest.fixture
def daily_key(replicas):
    key = make_key(replicas[0], "acme", tokens_per_day=DAILY)
    replicas[1].call(replicas[1].services.keys.catch_up())
    return key


@pytest.mark.parametrize(("late", "readings"), [("written", 1), ("written", 20), ("read", 20)])
def test_tokens_that_both_the_usage_and_a_note_tell_of_count_once(
    replicas, daily_key, late, readings
):
    one, other = replicas
    with notes_stalled(one if late == "written" else other):
        for _ in range(readings):
            ask(one, daily_key)
            read_usage(other)
        ask(one, daily_key)  # of which only a note tells
        time.sleep(0.6)  # several exchanges
    exchange(one, other)
    assert used_today(other, daily_key) == 100 * (readings + 1)


def test_usage_that_no_note_tells_of_hides_no_later_tokens(replicas, daily_key):
    one, other = replicas
    shared = other.services.quotas._shared

    async def forget():
        shared.end_tallies(shared._tallying)
        for meter in shared.meters.of_caller(Caller("acme", id_of(daily_key))):
            meter.today = 0

    ask(one, daily_key)
    exchange(one, other)
    other.call(forget())
    read_usage(other)
    exchange(one)
    ask(one, daily_key)
    exchange(one, other)
    assert used_today(other, daily_key) == 200


def test_a_note_from_yesterday_does_not_stand_for_todays_usage(
    serve, postgres_database, monkeypatch
):
    # A reading before midnight would account for that note.
    monkeypatch.setattr(SharedMeters, "keep_reading_usage", lambda _: anyio.sleep_forever())
    quotas = {"tenant": {"tokens_per_day": DAILY}}
    with later(-clock.now() // 1000 % 86_400 - 3600), ExitStack() as tomorrow:
        one, other = (serve(database=postgres_database, quotas=quotas) for _ in range(2))
        exchange(one)
        with notes_stalled(other):
            ask(one, "none")
            exchange(one)
            # Notes are dated by their age, so the clock must not jump past midnight.
            tomorrow.enter_context(later(-clock.now() % DAY_MS // 1000))
            wait_until(lambda: clock.now() % DAY_MS < DAY_MS // 2)
            ask(one, "none")
            exchange(one)
            read_usage(other)
        exchange(other)
        assert used_today(other, "none") == 100


def test_a_new_quota_counts_what_was_used_today_and_no_quota_writes_nothing(serve):
    server = serve()
    assert "x-ratelimit-limit-tokens" not in ask(server, "none").headers
    assert query(server, "SELECT * FROM quota_notes") == []

    async def configure(**tenant):
        server.services.quotas.configure(QuotaSettings(tenant=tenant))

    server.call(configure(tokens_per_day=250))
    assert left(ask(server, "none"), "tokens") == 50
    server.call(configure(tokens_per_day=200))
    assert ask(server, "none").status_code == 429
    server.call(configure(tokens_per_day="unlimited"))
    assert ask(server, "none").status_code == 200


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[quotas]\nrpm = 5", r"quotas.rpm is not a setting.*\[quotas.tenant\]"),
        ("[quotas.user]\nrpd = 5", "quotas.user.rpd is not a setting.*tokens_per_day"),
        ("[quotas.key]\nrpm = 0", 'quotas.key.rpm: it must be a whole number above 0, or "unl'),
        ("[quotas.tenants.a]\ntpm = true", "quotas.tenants.a.tpm: it must be"),
        ("[quotas.user]\nport = 5", "Move it above"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, text, error):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(Problem, match=error):
        load_settings(tmp_path / "config.toml")
