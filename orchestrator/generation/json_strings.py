"""Which strings of a JSON answer can lose a citation marker and still fit their schema.

Rules are kept by the name of their property, wherever that stands. Two properties of one name share
their rules, which at worst leaves a marker in the answer.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from msgspec import json

_ANYWHERE = None
_TOKEN = re.compile(r'(?:\\u[\da-fA-F]{4})+|\\.|["{}\[\],:]|[^"{}\[\],:\\]+', re.DOTALL)
_LONGEST_NAME = 256


class JsonStrings:
    """It follows an answer's text, and is asked about the string that is open."""

    def __init__(self, schema: Any, has_marker: Callable[[str], object]) -> None:
        self.unread: list[str] = []
        self._has_marker = has_marker
        self._least: dict[str | None, float] = {}  # characters before a marker that may go
        self._gather(schema)
        self._names: list[str | None] = []  # for each open object its last name, or None for a list
        self._expects_name = False
        self._start: str | None = None  # of the open string
        self._length = 0

    def may_lose_marker(self) -> bool:
        for token in _TOKEN.findall("".join(self.unread)):
            self._read(token)
        self.unread.clear()
        if self._start is None or self._expects_name:
            return False
        return all(self._length >= self._least.get(name, 0) for name in (_ANYWHERE, *self._names))

    def _read(self, token: str) -> None:
        if self._start is not None and token != '"':
            self._start = (self._start + token)[:_LONGEST_NAME]
            self._length += 1 if token.startswith("\\") else len(token)
        elif self._start is not None:
            if self._expects_name:
                self._names[-1] = _unescaped(self._start)
            self._start = None
        elif token == '"':
            self._start = ""
            self._length = 0
        elif token in ("{", "[", "}", "]", ",", ":"):
            if token in "{[":
                self._names.append("" if token == "{" else None)
            elif token in "}]":
                del self._names[-1:]
            in_object = bool(self._names) and self._names[-1] is not None
            self._expects_name = in_object and token in "{,"

    def _gather(self, schema: Any) -> None:
        waiting: list[tuple[str | None, Any]] = [(_ANYWHERE, schema)]
        for name, rules in waiting:
            if isinstance(rules, list):
                waiting += ((name, each) for each in rules)
            elif isinstance(rules, dict):
                self._least[name] = max(self._least.get(name, 0), self._least_under(rules))
                for key, inner in rules.items():
                    if key == "properties" and isinstance(inner, dict):
                        waiting += ((each[:_LONGEST_NAME], own) for each, own in inner.items())
                    elif key in ("$defs", "definitions") and isinstance(inner, dict):
                        waiting += ((_ANYWHERE, each) for each in inner.values())
                    else:
                        waiting.append((name, inner))

    def _least_under(self, rules: dict[str, Any]) -> float:
        spelt = json.encode([rules.get("enum"), rules.get("const")]).decode()
        if "pattern" in rules or rules.get("uniqueItems") or self._has_marker(spelt):
            return math.inf
        least = rules.get("minLength")
        # A marker at the start gives way to its source's name, which may be longer.
        return max(least if isinstance(least, int | float) else 0, "maxLength" in rules)


def _unescaped(name: str) -> str:
    try:
        return json.decode(f'"{name}"', type=str)
    except ValueError:
        return name
