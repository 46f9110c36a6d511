"""Reading the turns of a history that a client sends again with each request."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import DecodeError, json

from orchestrator.core import items as it
from orchestrator.core.description import describe
from orchestrator.core.sign_in import url_in

_CLIENT_CALLS = {
    it.FunctionCall,
    it.CustomToolCall,
    it.ToolSearchCall,
    it.ShellCall,
    it.LocalShellCall,
    it.ApplyPatchCall,
    it.ComputerCall,
}
_OUTPUT = _CLIENT_CALLS | {it.Reasoning, it.McpCall, it.McpListTools, it.McpApprovalRequest}
_NOTICE = b"[Waitingforapprovalof"  # a view adds it, so the log lacks it


def leading_instructions(items: Sequence[it.Item]) -> int:
    """How many system messages it begins with. Clients change those from turn to turn."""
    for count, item in enumerate(items):
        if type(item) is not it.Message or item.role not in ("system", "developer"):
            return count
    return len(items)


def is_output(item: it.Item) -> bool:
    if type(item) is it.Message:
        return item.role == "assistant"
    if type(item) is it.ToolSearchOutput:
        return item.execution == "server"
    return type(item) in _OUTPUT


def last_replies(items: Sequence[it.Item], most: int) -> list[int]:
    """Where the last few replies begin, oldest first. Each earlier input ended at such a place."""
    places: list[int] = []
    in_reply = False
    if len(items) < 2:  # a reply follows something
        return places
    for index in range(len(items) - 1, -1, -1):
        was_in_reply = in_reply
        in_reply = is_output(items[index])
        if was_in_reply and not in_reply:
            places.append(index + 1)
            if len(places) == most:
                break
    return places[::-1]


def approval_notice(output: Sequence[it.Item]) -> str:
    names = dict.fromkeys(_awaited(item) for item in output if type(item) is it.McpApprovalRequest)
    gap = "\n\n" if any(type(item) is it.Message for item in output) else ""
    return f"{gap}[Waiting for approval of {', '.join(names)}.]"


def _awaited(request: it.McpApprovalRequest) -> str:
    url = url_in(request.id, request.name, request.arguments)
    return (
        f"a sign-in to {request.server_label} (open {url} and then say so)" if url else request.name
    )


def gist(reply: Iterable[it.Item]) -> bytes:
    """What stays the same when a client sends a reply back, in whichever API's shape.

    Clients drop reasoning, trim and join messages, rename ids, and put results between the calls.
    So it is the text before the first call, without white space, and that call's name.
    """
    parts = []
    for item in reply:
        if type(item) is it.Message and item.role == "assistant":
            text = item.text.encode().translate(None, b" \t\r\n")
            parts.append(text.partition(_NOTICE)[0] if text.endswith(b".]") else text)
        elif type(item) in _CLIENT_CALLS:
            parts.append(b" " + getattr(item, "name", "").encode())
            break
        elif not is_output(item):
            break
    return b"".join(parts)


def new_items(
    items: Sequence[it.Item], earlier_input: Sequence[it.Item], reply: Sequence[it.Item]
) -> list[it.Item]:
    """What an input adds to the input and the reply of the response that it follows.

    Whatever the client has changed in that reply is new too.
    """
    repeated = len(earlier_input) - leading_instructions(earlier_input)
    rest = items[leading_instructions(items) + repeated :]
    texts = [_essence(item) for item in reply]
    messages = "".join(_essence(item) for item in reply if type(item) is it.Message)
    new: list[it.Item] = []
    for index, item in enumerate(rest):
        if type(item) is it.Message and item.role == "user":
            return [*new, *rest[index:]]
        replied = messages if type(item) is it.Message else texts
        if not is_output(item) or _essence(item) not in replied:
            new.append(item)
    return new


def _essence(item: it.Item) -> str:
    described = describe(item)
    text = "".join(filter(None, described.parts))
    if described.tool:
        with suppress(DecodeError, RecursionError):  # a custom tool's input, or a cut call
            text = json.encode(json.decode(text), order="sorted").decode()
    return "".join(f"{described.tool or ''}{text}{described.result or ''}".split())
