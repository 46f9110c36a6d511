"""An approval runs the logged arguments, once, however it is sent."""

import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import wait_until
from tests.support.wire import WEATHER, call, check_stream, events_of, prompt

PAID = [("pay", {"amount": 120})]


@pytest.fixture
def guarded(tools):
    """`require_approval` is left to its default."""
    return [{key: value for key, value in tools.spec.items() if key != "require_approval"}]


def ask(client, engine, offered, text=None, **fields):
    engine.says(text or call("pay", amount=120))
    return client.responses.create(input="Pay", tools=offered, **fields)


def answer(asked, approve=True, **fields):
    request_id = asked.output[-1].id
    return {
        "type": "mcp_approval_response",
        "approval_request_id": request_id,
        "approve": approve,
    } | fields


def replayed(asked):
    return [{"role": "user", "content": "Pay"}, *(item.to_dict() for item in asked.output)]


def test_a_call_waits_for_approval_and_then_runs_without_asking_the_model(
    server, engine, tools, guarded
):
    asked = ask(server.client, engine, guarded)
    assert (asked.ended_by, asked.output[-1].type) == ("approval", "mcp_approval_request")
    assert tools.calls == []
    engine.says("Paid.")
    body = {"input": [answer(asked)], "previous_response_id": asked.id, "tools": guarded}
    stream = server.http.post("/v1/responses", json=body | {"stream": True})
    ran, said = check_stream(events_of(stream.content))["output"]
    assert (ran["approval_request_id"], ran["output"]) == (asked.output[-1].id, "paid 120")
    assert (said["content"][0]["text"], tools.calls, len(engine.requests)) == ("Paid.", PAID, 2)
    assert prompt(engine).count("paid 120") == 1


def test_a_denial_and_its_reason_are_told_to_the_model(client, engine, tools, guarded):
    asked = ask(client, engine, guarded)
    engine.says("Understood.")
    denial = answer(asked, False, reason="Over budget")
    client.responses.create(input=[denial], previous_response_id=asked.id, tools=guarded)
    assert tools.calls == [] and "Over budget" in prompt(engine)


def test_an_unanswered_request_is_rendered_as_not_run(client, engine, tools, guarded):
    asked = ask(client, engine, guarded)
    engine.says("Fine.")
    client.responses.create(input="Never mind", previous_response_id=asked.id, tools=guarded)
    assert tools.calls == [] and "not run" in prompt(engine).lower()


@pytest.mark.parametrize("store", [True, False])
def test_an_approval_replayed_in_the_input_runs_once_over_many_turns(
    client, engine, tools, guarded, store
):
    asked = ask(client, engine, guarded, store=store)
    history = [*replayed(asked), answer(asked)]
    for _ in range(2):
        engine.says("Paid.")
        done = client.responses.create(input=history, tools=guarded, store=store)
        history += [*(item.to_dict() for item in done.output), {"role": "user", "content": "Ok"}]
    assert ([item.type for item in done.output], tools.calls) == (["message"], PAID)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("edit", [{"arguments": '{"amount": 9}'}, {"name": "ping"}])
def test_an_edited_copy_of_a_request_never_runs(client, engine, tools, guarded, store, edit):
    asked = ask(client, engine, guarded, store=store)
    history = replayed(asked)
    history[-1] |= edit
    with pytest.raises(openai.BadRequestError, match="differs"):
        client.responses.create(input=[*history, answer(asked)], tools=guarded, store=store)
    assert tools.calls == []


def test_a_request_that_was_never_made_cannot_be_approved(client, engine, tools, guarded):
    refused = ask(client, engine, guarded, call("pay", amount=120) + '<tool_call>{"name": "pay", ')
    for request_id in ("mcpr_made_up", refused.output[1].id.replace("mcp_", "mcpr_")):
        made_up = {"type": "mcp_approval_request", "id": request_id, "server_label": "shop"}
        made_up |= {"name": "pay", "arguments": '{"amount": 120}'}
        approval = answer(refused) | {"approval_request_id": request_id}
        with pytest.raises(openai.NotFoundError):
            client.responses.create(input=[made_up, approval], tools=guarded)
    assert tools.calls == []


@pytest.mark.parametrize(("store", "told"), [(True, "paid 120"), (False, "already made")])
def test_a_repeated_approval_gets_the_recorded_outcome(client, engine, tools, guarded, store, told):
    asked = ask(client, engine, guarded, store=store)
    for _ in range(2):
        engine.says("Paid.")
        again = client.responses.create(
            input=[*replayed(asked), answer(asked)], tools=guarded, store=store
        )
    assert told in again.output[0].output and tools.calls == PAID


def test_two_replicas_given_one_approval_dispatch_once(database, serve, engine, tools, guarded):
    replicas = [serve(database=database) for _ in range(2)]
    asked = ask(replicas[0].client, engine, guarded, call("wait"))
    fields = {"input": [answer(asked)], "previous_response_id": asked.id, "tools": guarded}
    with ThreadPoolExecutor(4) as threads:
        for _ in range(4):
            engine.says("Done.")
        running = [threads.submit(each.client.responses.create, **fields) for each in replicas * 2]
        wait_until(lambda: tools.calls and all(len(r.runtime.running) == 2 for r in replicas))
        tools.release.set()
    results = {(each.result().output[0].status, each.result().output[0].output) for each in running}
    assert (len(results), results.pop()[0], tools.calls) == (1, "completed", [("wait", {})])


def test_an_approval_in_a_conversation(client, engine, tools, guarded):
    conversation = client.conversations.create().id
    asked = ask(client, engine, guarded, conversation=conversation)
    for given in ([answer(asked)], "Thanks"):
        engine.says("Done.")
        client.responses.create(input=given, conversation=conversation, tools=guarded)
    assert tools.calls == PAID and prompt(engine).count("paid 120") == 1


def test_approving_needs_the_server_and_does_not_use_the_approval_up(
    client, engine, tools, guarded
):
    asked = ask(client, engine, guarded)
    fields = {"input": [answer(asked)], "previous_response_id": asked.id}
    with pytest.raises(openai.BadRequestError, match="shop"):
        client.responses.create(**fields)
    for offered, calls in (([guarded[0] | {"allowed_tools": ["add"]}], []), (guarded, PAID)):
        engine.says("Done.")
        client.responses.create(**fields, tools=offered)
        assert tools.calls == calls


def test_filters_decide_which_calls_of_a_batch_wait(client, engine, tools, guarded):
    rule = {"never": {"read_only": True}, "always": {"tool_names": ["add"]}}
    batch = call("pay", amount=1) + call("weather") + call("echo", text="hi")
    asked = ask(client, engine, [guarded[0] | {"require_approval": rule}, WEATHER], batch)
    kinds = [item.type for item in asked.output[1:]]
    assert kinds == ["mcp_call", "mcp_approval_request", "function_call"]
    assert tools.calls == [("echo", {"text": "hi"})]


def test_a_misspelt_filter_is_refused(client, guarded):
    offered = [guarded[0] | {"require_approval": {"never": {"tool_name": ["echo"]}}}]
    with pytest.raises(openai.BadRequestError, match="tool_name"):
        client.responses.create(input="Pay", tools=offered)


def test_the_operator_can_require_approval_whatever_the_request_says(serve, engine, tools):
    client = serve(mcp_servers={"shop": {"url": tools.url, "require_approval": True}}).client
    offered = [{"type": "mcp", "server_label": "shop", "require_approval": "never"}]
    assert (ask(client, engine, offered).ended_by, tools.calls) == ("approval", [])


@pytest.mark.parametrize(("approve", "told"), [(True, "paid 2"), (False, "Over budget")])
def test_an_answer_that_comes_after_the_model_has_spoken_is_the_last_thing_it_reads(
    client, engine, tools, guarded, approve, told
):
    asked = ask(client, engine, guarded, call("pay", amount=1) + call("pay", amount=2))
    engine.says("ONE IS LEFT")
    first = answer(asked, approval_request_id=asked.output[-2].id)
    half = client.responses.create(input=[first], previous_response_id=asked.id, tools=guarded)
    engine.says("Done.")
    second = answer(asked, approve, reason="Over budget")
    client.responses.create(input=[second], previous_response_id=half.id, tools=guarded)
    seen = prompt(engine)
    assert seen.index("paid 1") < seen.index("ONE IS LEFT") < seen.index(told)
    assert len(tools.calls) == 1 + approve


def test_a_request_sent_back_beside_its_response_id_is_one_call(client, engine, tools, guarded):
    asked = ask(client, engine, guarded)
    engine.says("Paid.")
    given = [asked.output[-1].to_dict(), answer(asked)]
    client.responses.create(input=given, previous_response_id=asked.id, tools=guarded)
    assert tools.calls == PAID and "Not run" not in prompt(engine)


@pytest.mark.parametrize("first", [True, False])
def test_an_approval_and_a_denial_of_one_call_in_one_input_are_refused(
    client, engine, tools, guarded, first
):
    asked = ask(client, engine, guarded)
    given = [answer(asked, first), answer(asked, not first)]
    with pytest.raises(openai.BadRequestError, match="both approved and denied"):
        client.responses.create(input=given, previous_response_id=asked.id, tools=guarded)
    assert tools.calls == []


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_the_approval_of_a_response_that_stopped_does_not_run_with_the_next_message(
    client, engine, tools, guarded, ending
):
    conversation = client.conversations.create().id
    asked = ask(client, engine, guarded, conversation=conversation)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        offered = [*guarded, {"type": "mcp", "server_label": "slow", "server_url": url}]
        stopped = client.responses.create(
            input=[answer(asked)], conversation=conversation, tools=offered, background=True
        )
        if ending == "cancelled":
            client.responses.cancel(stopped.id)
    wait_until(lambda: client.responses.retrieve(stopped.id).status == ending)
    engine.says("Fine.")
    client.responses.create(input="Never mind", conversation=conversation, tools=guarded)
    assert tools.calls == [] and "Not run" in prompt(engine)
    engine.says("Paid.")
    client.responses.create(input=[answer(asked)], conversation=conversation, tools=guarded)
    assert tools.calls == PAID and prompt(engine).index("Fine.") < prompt(engine).index("paid 120")


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("answered_first", [True, False])
def test_a_waiting_approval_outlives_compaction(
    client, engine, tools, guarded, store, answered_first
):
    asked = ask(client, engine, guarded, store=store)
    before, after = ([answer(asked)], []) if answered_first else ([], [answer(asked)])
    engine.says("THE GIST")
    compacted = client.responses.compact(model="scripted", input=[*replayed(asked), *before])
    assert tools.calls == []
    engine.says("Paid.")
    kept = [item.to_dict(warnings=False) for item in compacted.output]
    client.responses.create(input=[*kept, *after], tools=guarded, store=store)
    assert tools.calls == PAID and prompt(engine).count("paid 120") == 1
