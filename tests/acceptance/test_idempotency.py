"""Sending a request twice."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.faults import fence, final
from tests.support.server import SECRET, wait_until
from tests.support.wire import check_stream, events_of

KEY = {"idempotency-key": "order 7"}


def post(server, **body):
    return server.http.post("/v1/responses", json={"input": "Pay"} | body, headers=KEY)


@pytest.mark.parametrize("kind", ["whole", "stream", "background"])
def test_one_key_is_one_run_across_replicas(serve, database, engine, tools, kind):
    replicas = [serve(database=database), serve(database=database)]
    engine.calls("pay", amount=7)
    engine.says("Paid.")
    body = {"tools": [tools.spec], "stream": kind == "stream", "background": kind == "background"}
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda server: post(server, **body), replicas * 3))
    replies.append(post(replicas[0], **body))
    read = (
        (lambda r: check_stream(events_of(r.content))) if kind == "stream" else lambda r: r.json()
    )
    (response_id,) = {read(reply)["id"] for reply in replies}
    assert final(replicas[1], response_id)["status"] == "completed"
    assert kind == "background" or len({reply.content for reply in replies}) == 1
    assert (tools.calls, len(engine.requests)) == ([("pay", {"amount": 7})], 2)


def test_the_same_key_with_another_body_is_a_conflict(serve, engine):
    server = serve()
    engine.says("Once.")
    post(server)
    reply = post(server, input="Something else")
    assert (reply.status_code, reply.headers["x-should-retry"]) == (409, "false")


def test_an_unstored_request_is_not_run_again_either(serve, engine):
    server = serve()
    engine.says("Once.")
    first, second = post(server, store=False), post(server, store=False)
    assert second.status_code == 409 and first.json()["id"] in second.text
    assert len(engine.requests) == 1


def test_a_key_whose_request_failed_before_anything_happened_runs_again(serve, database, engine):
    server = serve(database=database, engine_retries=0)
    engine.fails(503)
    engine.says("Now it works.")
    assert post(server).status_code >= 500
    assert post(server).json()["status"] == "completed"


def test_a_key_outlives_a_rotation_of_the_secret(serve, engine):
    engine.says("Once.")
    first = post(serve())
    rotated = serve(secret="a newer secret for tests", previous_secrets=[SECRET])
    assert post(rotated).json() == first.json()
    assert post(rotated, input="Something else").status_code == 409


@pytest.mark.parametrize("failures", [1, 3])
def test_after_a_call_only_the_generation_is_retried(serve, engine, tools, failures):
    engine.calls("pay", amount=7)
    for _ in range(failures):
        engine.fails(503)
    engine.says("Paid.")
    client = serve().client.with_options(max_retries=2)
    response = client.responses.create(input="Pay", tools=[tools.spec])
    assert response.status == ("completed" if failures == 1 else "failed")
    assert (response.output[1].output, len(tools.calls)) == ("paid 7", 1)


def test_a_repeated_approval_that_is_cancelled_does_not_deny_the_first(serve, engine, tools):
    client, spec = serve().client, tools.spec | {"require_approval": "always"}
    engine.calls("wait")
    asked = client.responses.create(input="Go", tools=[spec])
    yes = {"type": "mcp_approval_response", "approval_request_id": asked.output[-1].id}
    body = {"input": [yes | {"approve": True}], "previous_response_id": asked.id, "tools": [spec]}
    first = client.responses.create(**body, background=True)
    wait_until(lambda: tools.calls)
    second = client.responses.create(**body, background=True)
    wait_until(lambda: client.responses.retrieve(second.id).output)
    assert "may have run" in str(client.responses.cancel(second.id).output[0].error)
    client.responses.cancel(first.id)
    assert len(tools.calls) == 1


def test_an_error_after_a_dispatch_tells_the_sdk_not_to_retry(serve, engine, tools):
    server = serve(lease_seconds=1)
    engine.calls("pay", amount=7)
    engine.says("Paid, and", hold=threading.Event())
    engine.calls("pay", amount=7)
    client = server.client.with_options(max_retries=2)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.responses.create, input="Pay", tools=[tools.spec])
        wait_until(lambda: len(engine.requests) == 2)
        fence(server)
    with pytest.raises(openai.InternalServerError) as raised:
        running.result()
    assert raised.value.response.headers["x-should-retry"] == "false"
    assert len(tools.calls) == 1
