"""One server dies with a copy of a session at each of its events, and another recovers them all."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.core import events as ev
from orchestrator.core.fold import fold
from orchestrator.testing import Reply
from tests.support.auditing import verified
from tests.support.faults import Crashes, final, query
from tests.support.server import wait_until
from tests.support.wire import WEATHER, call, events_of

# Each generation's calls, and its finish reason.
SCRIPTS = {
    "answer": [(["a", "b"], "stop"), (["c"], "stop"), ([], "stop")],
    "truncation": [(["a"], "stop"), (["refused", "weather"], "length")],
    "client_calls": [(["a", "weather"], "stop")],
    "approval": [(["a", "b"], "stop"), ([], "stop")],
}


def model(script):
    attempts = itertools.count()

    def respond(body):
        copy, results = re.search(r"Copy (\S+)\.", body["prompt"])[1], 0
        for names, finish in script:
            if results >= body["prompt"].count("<tool_response>"):
                calls = [
                    call("weather") if name == "weather" else call("echo", text=f"{copy} {name}")
                    for name in names
                ]
                # One chunk, so that every copy has the same events.
                said = f"<think>Hm.</think>Attempt {next(attempts)}.{''.join(calls)}"
                return Reply([said], finish)
            results += len(names)

    return respond


def begin(server, copy, spec, options, *, approving):
    """What the client was shown. With `approving`, the response that crashes is the second."""
    body = {"input": f"Copy {copy}.", "tools": [spec, WEATHER]}
    if approving:
        asked = server.http.post("/v1/responses", json=body).json()
        answers = [
            {"type": "mcp_approval_response", "approval_request_id": item["id"], "approve": True}
            for item in asked["output"][-2:]
        ]
        body |= {"input": answers, "previous_response_id": asked["id"]}
    reply = server.http.post("/v1/responses", json=body | options | {"user": copy, "stream": True})
    return body, [event for event in events_of(reply.content) if event["type"] != "error"]


@pytest.mark.parametrize(
    ("script", "kind", "database"),
    [
        ("answer", "background", "postgres"),
        ("answer", "foreground", "sqlite"),
        ("answer", "unstored", "sqlite"),
        ("truncation", "background", "sqlite"),
        ("client_calls", "background", "sqlite"),
        ("client_calls", "foreground", "postgres"),
        ("approval", "background", "sqlite"),
        ("approval", "foreground", "postgres"),
    ],
    indirect=["database"],
)
def test_the_guarantees_hold_wherever_a_crash_falls(serve, engine, tools, database, script, kind):
    engine.respond(model(SCRIPTS[script]))
    approving = script == "approval"
    spec = tools.spec | {"allowed_tools": ["echo"]}
    spec["require_approval"] = "always" if approving else "never"
    options = {"background": kind == "background", "store": kind != "unstored"}
    dying, plan = serve(database=database, lease_seconds=0.01), {}
    crashes = Crashes(dying, plan)

    _, intact = begin(dying, "intact", spec, options, approving=approving)
    course = [type(event) for event in dying.events(crashes.ids["intact"])]
    for kept in range(1, len(course) + 1):
        plan[f"{kept}-late"] = (kept, True)
        if course[kept - 1] in (ev.Dispatched, ev.Ended):  # on disk, and never acted on
            plan[f"{kept}-early"] = (kept, False)
    with ThreadPoolExecutor(8) as threads:
        started = threads.map(lambda c: begin(dying, c, spec, options, approving=approving), plan)
        clients = dict(zip(plan, started, strict=True))
    left = {copy: dying.events(crashes.ids[copy]) for copy in plan}
    for copy, (kept, _) in plan.items():
        assert [type(event) for event in left[copy]] == course[:kept]
    dying.stop()
    engine.requests.clear()
    assert verified(database).findings == []  # no crash looks like tampering

    survivor = serve(database=database, lease_seconds=1)
    wait_until(lambda: not query(survivor, "SELECT 1 FROM responses WHERE ended_at IS NULL"), 60)
    for copy, (body, seen) in clients.items():
        response_id, before = crashes.ids[copy], fold(left[copy])
        log = survivor.events(response_id)
        state = fold(log)
        arrived = [
            text.split()[1] for _, a in tools.calls if (text := a["text"]).split()[0] == copy
        ]

        # Every response ends.
        assert log[: len(left[copy])] == left[copy]
        assert state.takeovers == (0 if before.ended else 1)
        if kind == "background" or before.ended:
            assert state.status == intact[-1]["response"]["status"]
            assert state.ended.ended_by == intact[-1]["response"]["ended_by"]
        else:
            assert (state.status, state.ended.failure.code) == ("failed", "interrupted")

        # At most once, and only what is logged.
        sent = [event.call for event in log if type(event) is ev.Dispatched]
        assert len(set(arrived)) == len(arrived) <= len(sent) == len(set(sent))
        for slot, was in before.calls.items():
            if was.dispatched and not was.returned:
                assert state.calls[slot].returned.outcome == "unknown"
        if kind == "unstored":
            continue
        names = {json.loads(state.calls[slot].text.arguments)["text"].split()[1] for slot in sent}
        assert set(arrived) <= names

        # One answer: what was seen live, the resumed stream and the stored response.
        url = f"/v1/responses/{response_id}"
        rest = survivor.http.get(f"{url}?stream=true&starting_after={len(seen) - 1}")
        assert seen + events_of(rest.content) == events_of(
            survivor.http.get(f"{url}?stream=true").content
        )
        response = final(survivor, response_id)
        assert response == survivor.http.get(url).json()

        # The gate.
        assert "refused" not in names
        handed_back = [item for item in response["output"] if item["type"] == "function_call"]
        assert len(handed_back) == (response["ended_by"] == "client_calls")

        # Earlier work is kept, and an abandoned generation is not shown to the model.
        for was in before.calls.values():
            if was.returned:
                assert response["output"][was.index]["output"] == was.returned.content.output
        for index in state.abandoned:
            if (item := response["output"][index])["type"] == "message":
                assert not any(item["content"][0]["text"] in each for each in engine.prompts)
        if kind == "background" and script == "answer":
            assert len(sent) == 3
            told = [each for each in engine.prompts if f"Copy {copy}." in each]
            unknown = sum(each.returned.outcome == "unknown" for each in state.calls.values())
            assert all(each.count("Outcome unknown") == unknown for each in told)

        if approving:  # a client that heard nothing approves again
            assert survivor.http.post("/v1/responses", json=body).json()["status"] == "completed"
            again = [a["text"] for _, a in tools.calls if a["text"].split()[0] == copy]
            assert len(again) == len(set(again))
