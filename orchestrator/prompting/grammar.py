"""Grammars for what follows a model's thinking, as xgrammar's structural tags."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from orchestrator.core.toolbox import Tool
from orchestrator.core.tools import Schema
from orchestrator.parsing import Format

Tag = dict[str, Any]
_ANY_OBJECT: Schema = {"type": "object", "additionalProperties": True}
_NUMBER = re.compile("INDEX|ORDINAL")


def arguments_schema(tool: Tool, *, guide: bool) -> Schema:
    """A strict tool is held to its schema. With `guide` so is any other, which helps the model."""
    if not tool.takes_arguments and (tool.strict or guide):
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return tool.parameters if tool.strict or guide else _ANY_OBJECT


def calls_only(format: Format, tools: Sequence[Tool], *, parallel: bool, guide: bool) -> Tag:
    """At least one call, and nothing else."""
    spelling = format.spelling
    calls: Tag = {
        "type": "tags_with_separator",
        "tags": [_call(format, tool, guide) for tool in tools],
        "separator": spelling.separator,
        "at_least_one": True,
        "stop_after_first": not parallel,
    }
    if not spelling.batch_open:
        return calls
    return _tag(spelling.batch_open, calls, spelling.batch_close)


def text_or_calls(format: Format, tools: Sequence[Tool], *, parallel: bool) -> Tag | None:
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
        "tags": [calls] if format.spelling.batch_open else calls["tags"],
        "stop_after_first": not parallel,
    }


def _call(format: Format, tool: Tool, guide: bool) -> Tag:
    spelling = format.spelling
    content: Tag = {"type": "json_schema", "json_schema": arguments_schema(tool, guide=guide)}
    if spelling.style != "json":
        content["style"] = spelling.style
    if not _NUMBER.search(spelling.head):
        return _tag(spelling.before_arguments(tool.name), content, spelling.after_arguments)
    # The model numbers its calls itself. The number is the only place where these two differ.
    first, second = (spelling.before_arguments(tool.name, index) for index in (0, 1))
    at = next(n for n, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)
    number = {"type": "regex", "pattern": "[0-9]{1,6}"}
    elements = [number, {"type": "const_string", "value": first[at + 1 :]}, content]
    return _tag(first[:at], {"type": "sequence", "elements": elements}, spelling.after_arguments)


def _tag(begin: str, content: Tag, end: str) -> Tag:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
