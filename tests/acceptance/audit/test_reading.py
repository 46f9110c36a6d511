import json
import subprocess
import sys

import pytest

from orchestrator import Agent
from orchestrator.log.row_query import RowQuery
from orchestrator.memory.budget import current_share
from orchestrator.testing import CHATML
from tests.support.auditing import HOSTILE, command, load
from tests.support.wire import events_of


def listed(recorded, *filters):
    ran = command("sessions", "--json", "--limit", 100, *filters, database=recorded.database)
    names = {key: name for name, key in recorded.ids.items()}
    return [names[row["id"]] for row in json.loads(ran.out)["sessions"]]


def timeline(recorded, name):
    ran = command("show", recorded[name], "--json", database=recorded.database)
    return json.loads(ran.out)["responses"]


def test_replay_gives_the_bytes_that_the_client_got(recorded):
    for name, stream in recorded.streams.items():
        assert command("replay", recorded[name], "--sse", database=recorded.database).out == stream
    whole = command("replay", recorded["loop"], "--json", database=recorded.database)
    assert json.loads(whole.out) == events_of(recorded.streams["loop"])[-1]["response"]


def test_the_installed_command_replays_with_no_secret_and_makes_none(raw, tmp_path):
    arguments = ["replay", raw["hostile"], "--sse", "--database", raw.database]
    ran = subprocess.run(
        [sys.executable, "-m", "orchestrator.cli", *arguments], capture_output=True, cwd=tmp_path
    )
    assert ran.stdout == raw.streams["hostile"]
    unkeyed = command("verify", database=raw.database, secret=None)
    assert unkeyed.code == 2 and "--public-key" in unkeyed.errors
    assert not list(tmp_path.parent.glob("log*/*.secret"))


def test_replay_up_to_any_event_gives_a_beginning_of_the_stream(raw):
    whole, last = raw.streams["loop"], timeline(raw, "loop")[0]["events"] - 1
    parts = [
        command("replay", raw["loop"], "--sse", "--until", until, database=raw.database).out
        for until in range(last + 1)
    ]
    assert all(whole.startswith(part) for part in parts)
    assert len(set(parts)) > 5 and parts[-2] != parts[-1] == whole


@pytest.mark.parametrize(
    ("name", "why"), [("erased", "erased"), ("unstored asked", "store: false")]
)
def test_replay_says_why_content_is_not_there(raw, name, why):
    ran = command("replay", raw[name], "--sse", database=raw.database)
    assert (ran.code, ran.out) == (2, b"") and why in ran.errors


@pytest.mark.parametrize("arguments", [["sessions"], ["verify"], ["checkpoint"], ["db", "reindex"]])
def test_a_mistyped_path_is_an_error_and_no_new_database(tmp_path, arguments):
    ran = command(*arguments, database=f"sqlite:///{tmp_path}/typo.db")
    assert ran.code == 2 and "There is no log at" in ran.errors
    assert not list(tmp_path.iterdir())


def test_sessions_are_filtered(recorded):
    everything = listed(recorded)
    assert everything == [name for name in reversed(recorded.ids) if name != "conversation"]
    assert listed(recorded, "--refused") == ["truncated"]
    assert listed(recorded, "--unknown") == ["unknown"]
    paid = ["erased", "unstored approved", "approved"]
    assert listed(recorded, "--tool", "pay", "--dispatched") == paid
    assert listed(recorded, "--tool", "pay") == [*paid, "asked", "truncated"]
    assert listed(recorded, "--status", "cancelled", "--tool", "wait", "--unknown") == ["unknown"]
    assert listed(recorded, "--status", "incomplete", "--model", "scripted") == ["truncated"]
    assert listed(recorded, "--since", "1d", "--tenant", "default") == everything
    assert listed(recorded, "--after", recorded["truncated"]) == ["child", "loop"]
    for nothing in (["--until", "1d"], ["--since", "2999-01-01"], ["--tenant", "x' OR ''='"]):
        assert listed(recorded, *nothing) == []


@pytest.mark.parametrize("bad", [["--since", "soon"], ["--status", "done"], ["--limit", "0"]])
def test_a_bad_filter_is_named(raw, bad):
    ran = command("sessions", *bad, database=raw.database)
    assert ran.code == 2 and bad[0][2:] in ran.errors


def test_the_table_shows_whole_ids_and_what_stands_out(raw):
    lines = command("sessions", database=raw.database).text.splitlines()
    line = next(line for line in lines if raw["truncated"] in line)
    assert "incomplete refused" in line and "Pay 120" in line


def test_a_timeline_holds_the_whole_session(raw):
    first, second = timeline(raw, "child")
    assert (first["id"], second["id"]) == (raw["loop"], raw["child"])
    _, generation, add, echo, answer = first["steps"]
    assert generation["raw"][0]["text"].startswith("<think>Two sums.</think><tool_call>")
    assert (generation["reasoning"], generation["verdict"]) == ("Two sums.", "passed")
    assert [call["action"] for call in generation["calls"]] == ["dispatch", "dispatch"]
    assert (json.loads(add["arguments"]), add["result"]) == ({"a": 1, "b": 2}, "3")
    assert (echo["outcome"], answer["text"]) == ("ok", "It is 3.")
    assert first["output_tokens"] == generation["output_tokens"] + answer["output_tokens"] > 0
    turns = [response["id"] for response in timeline(raw, "second turn")]
    assert turns == [raw["first turn"], raw["second turn"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("truncated", ['{"amount": 12', "REFUSED, truncated", "The output hit the token limit."]),
        ("approved", ["approval shop.pay asked", "approval shop.pay approved", "paid 5"]),
        ("approved again", ["from the record of"]),
        ("denied", ["approval shop.pay denied"]),
        ("unknown", ["call shop.wait OUTCOME UNKNOWN"]),
        ("orphan", ["Its content is erased", "call shop.pay ok", "Content erased by request"]),
        ("unstored approved", ["Its content is unstored", "call shop.pay ok"]),
    ],
)
def test_show_says_what_happened(raw, name, expected):
    shown = command("show", raw[name], database=raw.database).text
    assert [text for text in expected if text not in shown] == []


def test_text_from_the_log_cannot_drive_the_terminal(raw):
    for arguments in (["sessions"], ["show", raw["hostile"]], ["replay", raw["hostile"]]):
        shown = command(*arguments, database=raw.database).text
        assert HOSTILE[:20] in shown and not set(shown) & set("\x1b\x07\x00\u202e")
    assert "[bold]" in command("show", raw["hostile"], database=raw.database).text


def test_every_prompt_is_rebuilt_as_the_engine_got_it(recorded):
    for name in recorded.streams.keys() - {"orphan", "unknown"}:
        responses = timeline(recorded, name)[-1]["steps"]
        for number in range(1, sum(step["type"] == "generation" for step in responses) + 1):
            ran = command(
                "prompt", recorded[name], "--generation", number, database=recorded.database
            )
            assert ran.code == 0, name
            sent = recorded.requests[name]
            if "prompt" in sent[0]:  # a grammar's request goes on from the generation's prompt
                assert any(body["prompt"].startswith(ran.text) for body in sent)
                assert name == "forced" or sent[number - 1]["prompt"] == ran.text
            else:
                assert json.loads(ran.out)["messages"] == sent[number - 1]["messages"]


def test_a_prompt_is_rebuilt_after_its_template_file_has_changed(serve, engine, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("First. " + CHATML.read_text())
    server = serve(chat_template=template)
    engine.says("Hi.")
    response = server.client.responses.create(input="Hello")
    template.write_text("Second.")
    ran = command("prompt", response.id, database=server.settings.database)
    assert (ran.code, ran.text) == (0, engine.prompts[0]) and ran.text.startswith("First.")


def test_a_prompt_that_cannot_be_rebuilt_says_so(raw, tables, sqlite_database):
    assert "erased" in command("prompt", raw["orphan"], database=raw.database).errors
    beyond = command("prompt", raw["loop"], "--generation", 3, database=raw.database)
    assert "has 2 generations" in beyond.errors
    tables["templates"][0]["source"] += b"more"
    ran = command("prompt", raw["loop"], database=load(sqlite_database, tables))
    assert ran.code == 1 and "DOES NOT match" in ran.errors


def test_todays_parser_agrees_with_what_was_stored(raw):
    for name in raw.streams.keys() - {"orphan"}:
        ran = command("reparse", raw[name], "--json", database=raw.database)
        assert ran.code == 0 and json.loads(ran.out)["compared"], name


def test_reparsing_ends_the_text_at_the_models_own_end_token(engine, sqlite_database):
    engine.says(["Hello.", "<|the_end|>"])
    model = {"chat_template": CHATML, "template_kwargs": {"eos_token": "<|the_end|>"}}
    with Agent(engine.url, database=sqlite_database, mode="raw", **model) as agent:
        result = agent.run_sync("Hi")
    ran = command("reparse", result.id, "--json", database=sqlite_database)
    found = json.loads(ran.out)
    assert (result.text, found["compared"], found["differences"]) == ("Hello.", [1], [])


def test_reparsing_lists_what_another_parser_would_change(raw):
    ran = command("reparse", raw["loop"], "--format", "mistral", database=raw.database)
    assert ran.code == 1 and "generation 1, call 1" in ran.text and "today:  (nothing)" in ran.text
    unknown = command("reparse", raw["loop"], "--format", "nope", database=raw.database)
    assert "Choose from" in unknown.errors


def test_what_the_engine_parsed_is_not_reparsed(chat):
    ran = command("reparse", chat["loop"], "--json", database=chat.database)
    assert json.loads(ran.out)["skipped"] == [1, 2]


def test_a_long_session_is_read_in_a_few_queries(server, engine, monkeypatch):
    ids = [None]
    for turn in range(30):
        engine.says(f"answer {turn}.")
        made = server.client.responses.create(input="Go on", previous_response_id=ids[-1])
        ids.append(made.id)
    queries = []
    run = RowQuery._run

    def counting(self, *arguments):
        if current_share.get():  # a request's, and no chore's
            queries.append(self)
        return run(self, *arguments)

    monkeypatch.setattr(RowQuery, "_run", counting)

    def read(path):
        queries.clear()
        text = server.http.get(f"/v1/audit/{path}").raise_for_status().text
        assert 0 < len(queries) < 15, path
        return text

    for path in ("", "/turns?limit=30", "/export"):
        text = read(f"sessions/{ids[-1]}{path}")
        assert all(key in text for key in ids[1:]), path
    assert "answer 0." in read(f"dataset?id={ids[-1]}")
    assert json.loads(read(f"sessions/{ids[-1]}/verify"))["logs"] == 30


def test_a_deleted_turn_stays_hidden_among_those_that_are_read_together(serve, engine):
    server = serve(keep_unstored=True)
    ids = [None]
    for turn in range(8):
        engine.says("Noted.")
        made = server.client.responses.create(input=f"word{turn}", previous_response_id=ids[-1])
        ids.append(made.id)
    server.client.responses.delete(ids[2])
    for path in ("", "/turns", "/export"):
        text = server.http.get(f"/v1/audit/sessions/{ids[-1]}{path}").raise_for_status().text
        assert ("word1" in text, "word3" in text) == (False, True), path
