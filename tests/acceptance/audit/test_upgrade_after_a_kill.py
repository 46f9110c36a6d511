"""Today's server takes over a database whose server, of an earlier release, was killed at work.

tests/fixtures/record_killed.py says what each name stands for. If one of these fails, mend the
code: never record it again.
"""

import gzip
import json
from pathlib import Path

import pytest

from orchestrator.testing import CHATML, Reply
from tests.support import usage
from tests.support.auditing import command
from tests.support.server import wait_until
from tests.support.snapshots import events_in_view, restore_snapshot
from tests.support.wire import check_stream, events_of

pytestmark = pytest.mark.unmigrated
FOLDER = Path(__file__).parents[2] / "fixtures" / "killed"
RUNNING = ("writing", "calling", "foreground")
CENTURY_SECONDS = 100 * 365 * 86_400


class Killed:
    """The database as it was left, and what its clients and auditors hold."""

    def __init__(self, name, database, folder):
        fixture = json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
        for lease in fixture["tables"]["leases"]:
            lease["expires_at"] = 0  # also by a clock that is behind the recorder's
        restore_snapshot(database, fixture)
        self.database = database
        self.ids = fixture["ids"]
        self.streams = fixture["streams"]
        self.bodies = fixture["bodies"]
        self.events = fixture["events"]
        self.key = f"--public-key={fixture['public_key']}"
        self.files = {}
        for title, text in {"checkpoint": fixture["checkpoint"], **fixture["bundles"]}.items():
            self.files[title] = folder / title
            self.files[title].write_text(text, encoding="utf-8")

    def run(self, *arguments, code=0):
        ran = command(*arguments, database=self.database, secret=None)
        assert ran.code == code, arguments
        return ran.text

    def verify(self, code=0):
        checkpoint = self.files["checkpoint"]
        report = self.run("verify", self.key, "--checkpoint", checkpoint, "--json", code=code)
        return json.loads(report)

    def output(self, name):
        return events_of(self.streams[name].encode())[-1]["response"]["output"]


@pytest.fixture(params=["0001-sqlite", "0001-postgres"])
def killed(request, tmp_path):
    database = request.getfixturevalue(f"{request.param.partition('-')[2]}_database")
    return Killed(request.param, database, tmp_path)


@pytest.fixture
def successor(killed, serve, engine, tools):
    """Today's server on the upgraded database, once it has ended all that was left running."""
    killed.run("db", "upgrade")
    engine.respond(lambda body: Reply("Done."))
    is_chat = killed.database.startswith("sqlite")
    server = serve(
        database=killed.database,
        mode="chat" if is_chat else "raw",
        chat_template=None if is_chat else CHATML,
        mcp_servers={"shop": {"url": tools.url}},
        max_run_seconds=CENTURY_SECONDS,  # it counts from the day of the recording
        lease_seconds=2,
    )
    retrieve = server.client.responses.retrieve
    wait_until(lambda: all(retrieve(killed.ids[name]).status != "in_progress" for name in RUNNING))
    return server


def stream_of(server, response_id):
    return server.http.get(f"/v1/responses/{response_id}", params={"stream": True}).text


def post(server, body, headers=None):
    reply = server.http.post("/v1/responses", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return check_stream(events_of(reply.content)) if body.get("stream") else reply.json()


def assert_in_order(prompt, *parts):
    rest = prompt
    for part in parts:
        assert part in rest, prompt
        rest = rest.partition(part)[2]


def test_the_upgrade_alone_changes_no_event_and_no_proof(killed):
    assert events_in_view(killed.database) == killed.events
    killed.run("db", "upgrade")
    assert events_in_view(killed.database) == killed.events

    report = killed.verify(code=3)
    assert report["findings"] == []
    unfinished = {finding["place"] for finding in report["unfinished"]}
    assert unfinished == {killed.ids[name] for name in RUNNING}
    killed.run("verify", killed.files["second"], killed.key)
    killed.run("verify", killed.files["writing"], killed.key, code=3)
    assert killed.run("replay", killed.files["second"], "--sse") == killed.streams["second"]
    assert killed.run("replay", killed.files["writing"], "--sse") == killed.streams["writing"]


def test_running_responses_are_ended_and_no_call_is_sent_again(killed, successor, engine, tools):
    ended = {}
    for name in RUNNING:
        stream = stream_of(successor, killed.ids[name])
        assert stream.startswith(killed.streams[name])
        ended[name] = check_stream(events_of(stream.encode()))
    assert tools.calls == []

    for name in ("writing", "calling"):
        assert ended[name]["status"] == "completed"
        assert ended[name]["output"][-1]["content"][0]["text"] == "Done."
    (added,) = (item for item in ended["writing"]["output"] if item["type"] == "mcp_call")
    assert added["output"] == "7"
    (waited,) = (item for item in ended["calling"]["output"] if item["type"] == "mcp_call")
    assert waited["status"] == "failed" and "unknown" in str(waited["error"])
    assert ended["foreground"]["error"]["code"] == "interrupted"

    writing, calling = sorted(engine.prompts, key=lambda prompt: "I am Lee." in prompt)
    assert_in_order(writing, "Rule 99", "Add 1 and 2", "Sure?", "Add 3 and 4", "\n7\n")
    assert_in_order(calling, "Rule 99", "I am Lee.", "Wait for it", "Hold on", "unknown")
    assert killed.verify()["status"] == "intact"


def test_logs_of_both_releases_keep_their_events_and_export(killed, successor, tmp_path):
    now = events_in_view(killed.database)
    running = {killed.ids[name] for name in RUNNING}
    for log_id, events in killed.events.items():
        assert now[log_id][: len(events)] == events
        assert [event["seq"] for event in now[log_id]] == list(range(len(now[log_id])))
        assert (len(now[log_id]) > len(events)) == (log_id in running)
    for name in killed.streams.keys() - RUNNING:
        assert stream_of(successor, killed.ids[name]) == killed.streams[name]
    found = json.loads(killed.run("sessions", "--search", '"good morning"', "--json"))
    assert [row["id"] for row in found["sessions"]] == [killed.ids["turn"]]

    bundle = tmp_path / "bundle"
    for name in RUNNING:
        bundle.write_text(killed.run("export", killed.ids[name]), encoding="utf-8")
        killed.run("verify", bundle, killed.key)
        assert killed.run("replay", bundle, "--sse") == stream_of(successor, killed.ids[name])
        killed.run("prompt", bundle)  # it fails if the prompt does not match the logged hash


def test_an_approval_runs_once_whichever_release_was_given_it(killed, successor, tools):
    answer = {"type": "mcp_approval_response", "approve": True}
    answer["approval_request_id"] = killed.output("paused")[-1]["id"]
    paused = {"input": [answer], "previous_response_id": killed.ids["paused"]}
    approved = killed.bodies["approved"]
    results = [
        [item["output"] for item in post(successor, body)["output"] if item["type"] == "mcp_call"]
        for body in (approved | paused, approved | paused, approved)
    ]
    assert results == [["paid 5"], ["paid 5"], ["paid 6"]]
    assert tools.calls == [("pay", {"amount": 5})]
    assert killed.verify()["status"] == "intact"


def test_chains_and_conversations_go_on(killed, successor, engine):
    def ask(*history, **body):
        response = post(successor, {"input": "And now?", **body})
        assert response["status"] == "completed"
        assert_in_order(engine.prompts[-1], *history, "And now?")
        killed.run("prompt", response["id"])

    chain = ("Add 1 and 2", "It is 3.", "Sure?", "Yes, \x00 3 😀.")
    ask(*chain, previous_response_id=killed.ids["second"])
    ask(*chain, "Add 3 and 4", "Done.", previous_response_id=killed.ids["writing"])
    ask("I am Kim.", "Good morning", "Hello, Kim.", conversation=killed.ids["conversation"])
    ask("I am Lee.", "Wait for it", "Done.", conversation=killed.ids["busy conversation"])
    assert killed.verify()["status"] == "intact"


def test_an_idempotency_key_still_gets_its_first_response(killed, successor, engine, tools):
    engine.requests.clear()
    key = {"Idempotency-Key": "order-8"}
    repeat = post(successor, killed.bodies["keyed"], key)
    assert (repeat["id"], repeat["output"]) == (killed.ids["keyed"], killed.output("keyed"))
    other = successor.http.post("/v1/responses", json={"input": "Pay 9"}, headers=key)
    assert other.json()["error"]["code"] == "idempotency_conflict"
    assert (engine.requests, tools.calls) == ([], [])


def test_old_responses_can_be_erased_and_erased_ones_stay_so(killed, successor):
    assert "marzipan" in str(events_in_view(killed.database))
    for name in ("private", "writing"):
        successor.client.responses.delete(killed.ids[name])

    events = events_in_view(killed.database)
    assert "marzipan" not in str(events)
    for name in ("private", "writing", "erased"):
        log_id = killed.ids[name]
        assert successor.http.get(f"/v1/responses/{log_id}").status_code == 404
        assert events[log_id][-1]["type"] == "erased"
        assert not any(event["content"] for event in events[log_id])
        assert "Content erased" in killed.run("show", log_id)
    assert stream_of(successor, killed.ids["second"]) == killed.streams["second"]  # same rules
    assert killed.verify()["status"] == "intact"


def test_the_usage_counts_what_had_ended_and_what_was_taken_over(killed, successor):
    found = usage.reported(killed.database)
    assert found == usage.logged(killed.database)
    assert sum(each["requests"] for each in found.values()) > len(RUNNING)
