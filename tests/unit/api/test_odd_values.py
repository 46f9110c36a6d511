"""Whatever value a field has, the request is read or refused. It is never a fault of ours."""

import pytest
from msgspec import json

from orchestrator.api.chat.request import read_completion
from orchestrator.api.messages.request import read_request as read_message
from orchestrator.api.responses.request import read_request
from orchestrator.api.table.fields import CHAT_FIELDS, MESSAGES_FIELDS, RESPONSES_FIELDS
from orchestrator.api.table.row import Fate
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request

HI = [{"role": "user", "content": "Hi"}]
VALUES = [True, False, 0, -1, 7, 7.0, 0.5, 1e300, 2**70, "", "7", "1e999", "x", "[" * 9999]
VALUES += [[], [[]], [None], ["x"], [{}], [[1, 2]], {}, {"type": []}, {"type": "x"}, {"a": 1}]


@pytest.mark.parametrize(
    ("rows", "read", "body"),
    [
        (CHAT_FIELDS, lambda body: read_completion(body).request, {"messages": HI}),
        (MESSAGES_FIELDS, lambda body: read_message(body)[0], {"messages": HI, "max_tokens": 9}),
        (RESPONSES_FIELDS, lambda body: read_request(body)[0], {"input": "Hi"}),
    ],
    ids=["chat", "messages", "responses"],
)
def test_any_value_of_any_field_is_read_or_refused(rows, read, body):
    plain = read(body)
    for name, row in rows.items():
        outer, _, inner = name.partition(".")
        effects = 0
        for value in VALUES:
            try:
                request = read(body | {outer: {inner: value} if inner else value})
            except Problem as problem:
                assert problem.status == 400
                effects += 1
                continue
            assert json.decode(json.encode(request), type=Request) == request, (name, value)
            effects += request != plain
        if row.fate in (Fate.PASSED, Fate.REFUSED):
            assert effects, name
        elif row.fate is Fate.IGNORED and not row.opened and not name.startswith("thinking."):
            assert not effects, name
