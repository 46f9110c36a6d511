"""The id of a client's `tool_use`, which also says in what order the model wrote its arguments.

Arguments travel as an object in this API, and clients send them back sorted, or in the schema's
order with its defaults filled in. The engine has the call in its cache as the model wrote it, and
would read it again from the first difference. The id is all that comes back unchanged, so it ends
with two hex digits for each argument's name. The log has the id without them.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any
from zlib import crc32

from msgspec import DecodeError, Raw, json

from orchestrator.core.tools import FunctionTool, ToolSpec

_MOST_NAMES = 9  # an id of over 64 characters is refused elsewhere
_MARKED = re.compile(r"(call_[0-9a-f]{40})_((?:[0-9a-f]{2}){1,9})")
_read_object = json.Decoder(dict[str, Raw]).decode


def use_id(call_id: str, arguments: str) -> str:
    try:
        names = _read_object(arguments)
    except (DecodeError, RecursionError):
        return call_id
    if not 0 < len(names) <= _MOST_NAMES:
        return call_id
    return f"{call_id}_{bytes(map(_mark, names)).hex()}"


def call_id_of(use_id: str) -> str:
    found = _MARKED.fullmatch(use_id)
    return found[1] if found else use_id


def as_written(use_id: str, name: str, given: Any, tools: Sequence[ToolSpec]) -> Any:
    """The same arguments in the model's order, less the defaults that it had left out.

    Whatever else the client changed is what ran, so the model is shown it.
    """
    found = _MARKED.fullmatch(use_id)
    if not found or type(given) is not dict:
        return given
    marks = bytes.fromhex(found[2])
    if len(given) == len(marks) and bytes(map(_mark, given)) == marks:
        return given
    properties = _properties(name, tools)
    places: dict[str, int] = {}
    for key, value in given.items():
        place = marks.find(_mark(key))
        if place >= 0:
            places[key] = place
        elif not _is_default(value, properties.get(key)):
            places[key] = len(marks)
    return {key: given[key] for key in sorted(places, key=places.__getitem__)}


def _mark(name: str) -> int:
    return crc32(name.encode()) & 0xFF


def _properties(name: str, tools: Sequence[ToolSpec]) -> dict[str, Any]:
    for tool in tools:
        if isinstance(tool, FunctionTool) and tool.name == name:
            properties = (tool.parameters or {}).get("properties")
            return properties if type(properties) is dict else {}
    return {}


def _is_default(value: Any, schema: Any) -> bool:
    if type(schema) is not dict or "default" not in schema:
        return False
    return json.encode(value) == json.encode(schema["default"])  # to Python, False equals 0
