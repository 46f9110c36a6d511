"""What is done during a wait, so that no client and no other response's commit waits for it."""

import pytest

from orchestrator.api.responses.view import ResponsesView
from orchestrator.log.journal import Journal
from orchestrator.log.resent import Preparer
from orchestrator.testing import Reply


@pytest.fixture
def steps(monkeypatch):
    """The names of some methods, in the order in which they are called."""
    called = []

    def watch(owner, name):
        def noted(*arguments):
            called.append(name)
            return method(*arguments)

        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, noted)

    watch(Preparer, "_read")
    watch(Journal, "cut")
    watch(Journal, "settle")
    watch(ResponsesView, "whole")
    return called


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "1"}])
def test_the_writer_prepares_no_request_and_a_reply_is_made_once(serve, engine, steps, headers):
    engine.says("Hello.")
    reply = serve().http.post("/v1/responses", json={"input": "Hi"}, headers=headers)
    assert reply.json()["status"] == "completed"
    assert steps[:2] == ["_read", "cut"] and steps[-3:] == ["cut", "whole", "settle"]
    assert steps.count("_read") == steps.count("whole") == 1


def test_a_large_reply_is_not_encoded_ahead(serve, engine, steps):
    engine.respond(lambda _: Reply(["word " * 300_000]))
    reply = serve().http.post("/v1/responses", json={"input": "Hi"})
    assert "content-length" not in reply.headers and reply.json()["output"]
    assert steps[-1] == "whole" and steps.count("whole") == 1
