"""The items of a Responses request as ours. One that we cannot use is left out, or becomes a note.

Approvals and declarations of tools are the exception: they decide what may run, so they are exact
or refused.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, get_args

import msgspec
from msgspec.structs import FieldInfo, replace

from orchestrator.api.body import Json, unsupported, without_nulls
from orchestrator.api.parts import as_json, as_list, as_text, named, read_parts, read_result
from orchestrator.api.responses.hosted import CALL_TYPES, INNER_FIELDS, is_our_search, read_call
from orchestrator.api.responses.tools import read_tool_update, tidy_tools
from orchestrator.api.roles import read_message
from orchestrator.core import items as it
from orchestrator.core.notes import left_out
from orchestrator.core.problems import Problem
from orchestrator.intake.conversion import convert

_KINDS: dict[Any, type[it.Item]] = {kind.__struct_config__.tag: kind for kind in get_args(it.Item)}
_EXACT = ("mcp_approval_request", "mcp_approval_response", "additional_tools")
# Records of a vendor's own work, which its answer then used, and marks that only it can read.
_LEFT_OUT = {
    *("image_generation_call", "clock_call", "clock_call_output", "program", "program_output"),
    *("video_metadata_call", "video_metadata_call_output"),
    *("video_read_call", "video_read_call_output"),
    *("multi_agent_call", "multi_agent_call_output"),
    *("reasoning_deadline", "compaction_trigger", "ghost_snapshot"),
}
# Calls of the tools that a client declares by type alone, and the field that has their arguments.
_CLIENT_CALLS = {
    "shell_call": "action",
    "local_shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}
_OLDER_NAMES = {"compaction_summary": "compaction", "context_compaction": "compaction"}


def read_history(given: list[Any], at: str, ignored: list[str]) -> list[it.Item]:
    """`ignored` gains the types of the hosted tools that were left out."""
    items: list[it.Item] = []
    last = len(given) - 1
    for index, entry in enumerate(given):
        if type(entry) is str:
            items.append(it.user_message(entry))
            continue
        if type(entry) is not dict:
            if not last:
                raise Problem("An item must be an object.", param=f"{at}[0]")
            continue
        kind = entry.get("type")
        if kind is None:
            bare_id = entry.get("id") is not None and entry.get("role") is None
            kind = "item_reference" if bare_id else "message"
        if kind == "message":
            items.append(_message(entry, f"{at}[{index}]" if index == last else None, not last))
            continue
        if kind == "function_call" or (
            kind == "function_call_output" and type(entry.get("output")) is str
        ):
            try:  # most of a long history is these, and they seldom need mending
                items.append(msgspec.convert(entry, _KINDS[kind]))
                continue
            except msgspec.ValidationError:
                pass
        kind = as_text(kind)
        kind = _OLDER_NAMES.get(kind, kind)
        item = without_nulls(entry) | {"type": kind}
        try:
            items += _read(item, f"{at}[{index}]", ignored)
        except Problem:
            if not last or kind in _EXACT or kind == "configuration_update":
                raise
            if kind != "reasoning":
                known = kind in _KINDS
                why = "it is damaged" if known else "this server does not know that type"
                items.append(it.user_message(left_out(named("An item", item), why)))
    return items


def _message(given: Json, last_at: str | None, alone: bool) -> it.Item:
    role = given.get("role")
    if role == "tool" and not alone:  # as Chat Completions spells a result
        call_id = as_text(given.get("tool_call_id") or given.get("call_id"))
        return it.FunctionCallOutput(call_id=call_id, output=read_result(given.get("content")))
    message = read_message(role, given.get("content"), last_at, alone=alone)
    if len(given) == 2 + ("type" in given):
        return message
    item_id = given.get("id")
    status = given.get("status")
    phase = given.get("phase")
    return replace(
        message,
        id=item_id if type(item_id) is str else None,
        status=status if status in ("completed", "in_progress", "incomplete") else None,
        phase=phase if type(phase) is str else None,
        abandoned=given.get("abandoned") is True,
    )


def _read(item: Json, at: str, ignored: list[str]) -> list[it.Item]:
    kind = item["type"]
    if kind in ("additional_tools", "tool_search_output") and type(item.get("tools")) is list:
        item["tools"] = tidy_tools(item["tools"], f"{at}.tools", ignored)
    if kind in CALL_TYPES or (kind == "tool_search_call" and is_our_search(item)):
        return read_call(item)
    if kind in _EXACT:
        return [convert(item, _KINDS[kind], at)]
    if kind.removesuffix("_output") in _CLIENT_CALLS:
        return [_action_item(item, at)]
    if kind in _KINDS:
        if kind in _MENDERS:
            _MENDERS[kind](item)
        elif kind == "item_reference" and type(item.get("id")) is not str:
            raise Problem("An item_reference needs an `id`.", param=f"{at}.id")
        return [_salvaged(item, _KINDS[kind], at)]
    if kind in _LEFT_OUT:
        return []
    if kind == "configuration_update":
        return [read_tool_update(item["tools"], f"{at}.tools", ignored)] if "tools" in item else []
    return [_foreign(item, at)]


def _action_item(item: Json, at: str) -> it.Item:
    """In its own type if it fits that, or else as a function's call or result."""
    # A `local_shell_call_output` names its call in `id`.
    call_id = as_text(item.get("call_id", item.get("id")))
    if call_id:
        with suppress(Problem):
            return _salvaged(item | {"call_id": call_id}, _KINDS[item["type"]], at)
    return _foreign(item, at)


def _foreign(item: Json, at: str) -> it.Item:
    """The item of ours that means the same."""
    kind = item["type"]
    call_id = as_text(item.get("call_id", item.get("id")))
    if kind in _CLIENT_CALLS and call_id:
        asked = item.get(_CLIENT_CALLS[kind]) or {"actions": item.get("actions")}
        name = kind.removesuffix("_call")
        return it.FunctionCall(call_id=call_id, name=name, arguments=as_json(asked))
    if kind.endswith("_output") and kind.removesuffix("_output") in _CLIENT_CALLS:
        output = read_result(item.get("output") or item.get("status"))
        return it.FunctionCallOutput(call_id=call_id, output=output)
    if kind == "agent_message":
        author = it.InputText(f"[From the agent {as_text(item.get('author'))[:256]}:]")
        return it.Message(role="user", content=[author, *read_parts(item.get("content"))])
    if kind == "current_time_reminder":
        return it.user_message(f"[The time is {as_text(item.get('current_time'))[:100]}.]")
    raise unsupported(f"{at}.type", f"Items of type {kind[:64]!r} cannot be input here.")


def _salvaged(item: Json, kind: type[it.Item], at: str) -> it.Item:
    """An odd value in a field that the item can do without costs only that field."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(item, kind)
    for field in _optional_fields(kind):
        if field.name in item:
            try:
                msgspec.convert(item[field.name], field.type)
            except msgspec.ValidationError:
                del item[field.name]
    return convert(item, kind, at)


@cache
def _optional_fields(kind: type[it.Item]) -> list[FieldInfo]:
    return [field for field in msgspec.structs.fields(kind) if not field.required]


def _mend_call(item: Json) -> None:
    item["call_id"] = as_text(item.get("call_id", item.get("id")))
    field = "input" if item["type"] == "custom_tool_call" else "arguments"
    item[field] = as_text(item.get(field))


def _mend_output(item: Json) -> None:
    if "call_id" in item or item["type"] == "custom_tool_call_output":
        item["call_id"] = as_text(item.get("call_id"))
    item["output"] = read_result(item.get("output"))


def _mend_server_call(item: Json) -> None:
    for field in INNER_FIELDS:
        item.pop(field, None)
    for field in ("server_label", "name", "arguments"):
        item[field] = as_text(item.get(field))
    if "output" in item:
        item["output"] = as_text(item["output"])
    if "error" in item:
        try:
            msgspec.convert(item["error"], it.CallError)
        except msgspec.ValidationError:
            item["error"] = as_text(item["error"])


def _mend_reasoning(item: Json) -> None:
    for field, kind in (("summary", it.SummaryText), ("content", it.ReasoningText)):
        texts = (p.get("text") if type(p) is dict else p for p in as_list(item.get(field)))
        item[field] = [kind(text) for text in texts if type(text) is str]


def _mend_compaction(item: Json) -> None:
    item["encrypted_content"] = as_text(item.get("encrypted_content"))


_MENDERS: dict[str, Callable[[Json], None]] = {
    "function_call": _mend_call,
    "custom_tool_call": _mend_call,
    "function_call_output": _mend_output,
    "custom_tool_call_output": _mend_output,
    "mcp_call": _mend_server_call,
    "reasoning": _mend_reasoning,
    "compaction": _mend_compaction,
}
