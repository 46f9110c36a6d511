"""Finding the approvals that a request brings, and checking each against the log."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from msgspec import json

from orchestrator.core import ids
from orchestrator.core.events import Approval
from orchestrator.core.fold import approval_request
from orchestrator.core.items import Item, McpApprovalRequest, McpApprovalResponse, McpCall, Message
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.request import Request
from orchestrator.core.tools import McpTool
from orchestrator.log.keyring import Keyring
from orchestrator.log.reader import Reader
from orchestrator.runtime.caller import Caller


def fingerprint(item: McpApprovalRequest) -> bytes:
    return json.encode(["approval", item.id, item.server_label, item.name, item.arguments])


def claim_key(approval_id: str) -> str:
    return f"approval:{approval_id}"


async def verified_approvals(
    request: Request, past: Sequence[Item], caller: Caller, reader: Reader, keyring: Keyring
) -> list[Approval]:
    history = [*past, *request.input]
    answers = _open_answers(history, len(past))
    if not answers:
        return []
    _check_agreement(request.input)
    copies = {item.id: item for item in history if isinstance(item, McpApprovalRequest)}
    labels = {tool.server_label for tool in request.tools if isinstance(tool, McpTool)}
    origins = {key: found for key in answers if (found := ids.origin(key))}
    owners = {f"resp_{found.owner}" for found in origins.values()}
    loaded = await reader.load_named(owners, caller.tenant)
    approvals = []
    for key, answer in answers.items():
        found = origins.get(key)
        stored = loaded.get(f"resp_{found.owner}") if found else None
        state = stored.state if stored and caller.owns(stored.state) else None
        call = state.calls.get(ids.slot(*found[1:])) if state and found else None
        if not state or state.erased or not call or not call.digest:
            raise not_found("approval request", key, "input")
        logged, copy = approval_request(state, call), copies.get(key)
        if state.requested.visible:
            genuine = logged.id == key and copy in (None, logged)
        else:
            genuine = copy is not None and call.digest in keyring.digests(fingerprint(copy))
        if not genuine:
            raise Problem(
                f"Approval request {key!r} is missing from the input or differs from the one that "
                "this server made. Send it back unchanged.",
                code="approval_mismatch",
                param="input",
            )
        asked = copy or logged
        if answer.approve and asked.server_label not in labels:
            why = f"Approving {key!r} needs the MCP server {asked.server_label!r} in `tools`."
            raise Problem(why, param="tools")
        approvals.append(
            Approval(key, answer.approve, asked.server_label, asked.name, asked.arguments)
        )
    return approvals


def _check_agreement(items: Sequence[Item]) -> None:
    """A user may change their mind in a later turn. Within one, we do not guess what they meant."""
    for _, run in groupby(items, type):
        given: dict[str, bool] = {}
        for item in run:
            if type(item) is McpApprovalResponse:
                key = item.approval_request_id
                if given.setdefault(key, item.approve) != item.approve:
                    why = f"Request {key!r:.100} is both approved and denied. Send one answer."
                    raise Problem(why, param="input")


def _open_answers(history: Sequence[Item], new_from: int) -> dict[str, McpApprovalResponse]:
    """Approvals that have no result yet, and new denials that the model has not replied to."""
    answers: dict[str, McpApprovalResponse] = {}
    denials: list[str] = []
    for index, item in enumerate(history):
        if type(item) is Message:
            if denials and item.role == "assistant":
                for key in denials:
                    if key in answers and not answers[key].approve:
                        del answers[key]
                denials.clear()
        elif type(item) is McpApprovalResponse:
            answers.pop(item.approval_request_id, None)
            if item.approve or index >= new_from:
                answers[item.approval_request_id] = item
            if not item.approve:
                denials.append(item.approval_request_id)
        elif type(item) is McpCall and item.approval_request_id:
            answers.pop(item.approval_request_id, None)
    return answers
