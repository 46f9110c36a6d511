"""Grammars for what follows a model's thinking, as xgrammar's structural tags or JSON schemas."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from orchestrator.core.toolbox import OfferedTool
from orchestrator.core.tools import Schema
from orchestrator.parsing import Format
from orchestrator.schema_refs import moved_to

Tag = dict[str, Any]
_ANY_OBJECT: Schema = {"type": "object", "additionalProperties": True}
_JSON_CALL_HEAD = re.compile(r'([^{]*)\{"(\w+)": ?"NAME", ?"(\w+)": ?')


def arguments_schema(tool: OfferedTool, guide: bool) -> Schema:
    """A strict tool is held to its schema. With `guide` so is any other, which helps the model."""
    if not tool.takes_arguments and (tool.strict or guide):
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return tool.parameters if tool.strict or guide else _ANY_OBJECT


class JsonCallShape(NamedTuple):
    """A call that is one JSON object between two markers."""

    before: str
    name_key: str
    arguments_key: str
    after: str

    def schema(self, tools: Sequence[OfferedTool], guide: bool) -> Schema:
        calls = []
        parameters = {}
        for number, tool in enumerate(tools):
            place = f"#/$defs/tool{number}"
            parameters[f"tool{number}"] = moved_to(place, arguments_schema(tool, guide))
            members = {self.name_key: {"const": tool.name}, self.arguments_key: {"$ref": place}}
            calls.append(
                {
                    "type": "object",
                    "properties": members,
                    "required": list(members),
                    "additionalProperties": False,
                }
            )
        return {"anyOf": calls, "$defs": parameters}


def json_call_shape(format: Format) -> JsonCallShape | None:
    head = _JSON_CALL_HEAD.fullmatch(format.spelling.head)
    after = format.spelling.after_arguments
    if not head or not after.startswith("}"):
        return None
    return JsonCallShape(head[1], head[2], head[3], after[1:])


def calls_only(format: Format, tools: Sequence[OfferedTool], *, parallel: bool, guide: bool) -> Tag:
    """At least one call, and nothing else."""
    spelling = format.spelling
    # xgrammar needs an end for a batch. Where there is none, each call is a batch of its own.
    lead = "" if spelling.batch_close else spelling.batch_open
    calls: Tag = {
        "type": "tags_with_separator",
        "tags": [_call(format, tool, guide, lead) for tool in tools],
        "separator": "" if lead else spelling.separator,
        "at_least_one": True,
        "stop_after_first": not parallel,
    }
    if not spelling.batch_close:
        return calls
    return _tag(spelling.batch_open, calls, spelling.batch_close)


def text_or_calls(format: Format, tools: Sequence[OfferedTool], *, parallel: bool) -> Tag | None:
    """Free text, in which any call is one of `tools`. None if no marker announces a call."""
    start = format.call_start
    if not start:
        return None
    if not tools:
        return {"type": "any_text", "excludes": [start]}
    calls = calls_only(format, tools, parallel=parallel, guide=False)
    return {
        "type": "triggered_tags",
        "triggers": [start],
        "tags": [calls] if format.spelling.batch_close else calls["tags"],
        "stop_after_first": not parallel,
    }


def _call(format: Format, tool: OfferedTool, guide: bool, lead: str) -> Tag:
    spelling = format.spelling
    content: Tag = {"type": "json_schema", "json_schema": arguments_schema(tool, guide)}
    if spelling.style != "json":
        held = tool.strict or guide
        content = content | {"style": spelling.style} if held else {"type": "any_text"}
    first = lead + spelling.before_arguments(tool.name, 0)
    second = lead + spelling.before_arguments(tool.name, 1)
    if first == second:
        return _tag(first, content, spelling.after_arguments)
    # The model numbers its calls itself. The number is the only place where these two differ.
    at = next(n for n, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)
    number = {"type": "regex", "pattern": "[0-9]{1,6}"}
    elements = [number, {"type": "const_string", "value": first[at + 1 :]}, content]
    return _tag(first[:at], {"type": "sequence", "elements": elements}, spelling.after_arguments)


def _tag(begin: str, content: Tag, end: str) -> Tag:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
