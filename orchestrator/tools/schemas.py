"""Checks values against JSON Schemas that callers and servers wrote, in bounded time."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import msgspec
import regex
from jsonschema import Draft202012Validator, ValidationError, validators

from orchestrator.core.tools import Schema
from orchestrator.tools.schema_graph import Graph, Node

MAX_SECONDS = 0.25  # of CPU, to prepare a schema and again to check a value
MATCH_SECONDS = 0.05

_BASE_STEPS, _STEPS_PER_BYTE = 2000, 10
_CACHE_BYTES = 4 * 1024 * 1024
_ENTRY_BYTES = 2048  # what an entry counts for beyond its text
_MAX_REASON = 240
_TOO_COSTLY = "checking it takes too much work"

Errors = Iterator[ValidationError]


class _Uncheckable(Exception):
    """Not a ValidationError, which `not` or `anyOf` could turn into a pass."""


class _Budget:
    def __init__(self, steps: float) -> None:
        self._steps = steps
        self._deadline = time.thread_time() + MAX_SECONDS

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0 or time.thread_time() > self._deadline:
            raise _Uncheckable(_TOO_COSTLY)


_budget: ContextVar[_Budget] = ContextVar("budget")


def violation(schema: Schema, value: Any) -> str | None:
    """Why `value` breaks `schema`, or cannot be shown to keep it. None if it keeps it."""
    try:
        validator, fault = _cache.prepared(schema)
        if validator is None:
            raise _Uncheckable(fault)
        _budget.set(_Budget(_BASE_STEPS + _STEPS_PER_BYTE * len(msgspec.json.encode(value))))
        error = next(validator.iter_errors(value), None)
        return error and _describe(error)
    except _Uncheckable as fault:
        return f"the schema cannot be checked: {fault}"
    except RecursionError:
        return "the schema cannot be checked: it loops, or the value is nested too deeply"
    except (ArithmeticError, TypeError, ValueError):
        return "the schema cannot be checked: it or the value is not valid JSON"


def schema_fault(schema: Schema) -> str | None:
    """What in a schema can never be checked."""
    try:
        return _cache.prepared(schema)[1]
    except RecursionError:
        return "it is nested too deeply"
    except (TypeError, ValueError):
        return "it is not valid JSON"


def _describe(error: ValidationError) -> str:
    message = error.message
    if len(message) > _MAX_REASON:  # it starts with the value and ends with the rule
        message = f"{message[: _MAX_REASON // 3]} ... {message[-_MAX_REASON // 2 :]}"
    where = ".".join(str(part) for part in error.absolute_path)[-_MAX_REASON // 3 :]
    return f"{where}: {message}" if where else message


def _step(validator: Any, _: Any, value: Any, node: Node) -> None:
    _budget.get().step()


def _fault(validator: Any, fault: str, value: Any, node: Node) -> None:
    raise _Uncheckable(fault)


def _matches(pattern: regex.Pattern[str], text: str) -> bool:
    _budget.get().step()
    try:
        return pattern.search(text, timeout=MATCH_SECONDS, concurrent=False) is not None
    except (TimeoutError, MemoryError):
        raise _Uncheckable("a pattern takes too long to match") from None


def _pattern(validator: Any, pattern: regex.Pattern[str], value: Any, node: Node) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern.pattern!r}")


def _key_patterns(validator: Any, pairs: Any, value: Any, node: Node) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, schema in pairs:
            if _matches(pattern, key):
                yield from validator.descend(value[key], schema, path=key)


def _additional_properties(validator: Any, schema: Any, value: Any, node: Node) -> Errors:
    named, pairs = node.get("properties", ()), node.get("keyPatterns", ())
    for key in value if isinstance(value, dict) else ():
        if key in named or any(_matches(pattern, key) for pattern, _ in pairs):
            continue
        if schema is False:
            yield ValidationError(f"the property {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], schema, path=key)


def _unique_items(validator: Any, _: Any, value: Any, node: Node) -> Errors:
    """By hashing: the library compares every pair."""
    if isinstance(value, list) and len(set(map(_identity, value))) < len(value):
        yield ValidationError("its items are not unique")


def _identity(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    # As text, because numbers can be chosen to have one hash. 1.0 is 1, and true is not.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _multiple_of(validator: Any, unit: float, value: Any, node: Node) -> Errors:
    """In decimal: in floats, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(unit)):
        yield ValidationError(f"{value} is not a multiple of {unit}")


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "step": _step,
        "fault": _fault,
        "pattern": _pattern,
        "keyPatterns": _key_patterns,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    },
)


class _Cache:
    """Validators by their schema's text, with its first fault. It starts afresh when full."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[Any, str | None]] = {}
        self._size = 0

    def prepared(self, schema: Schema) -> tuple[Any, str | None]:
        text = msgspec.json.encode(schema)
        if entry := self._entries.get(text):
            return entry
        size = len(text) + _ENTRY_BYTES
        try:
            graph = Graph(msgspec.json.decode(text), _Budget(float("inf")).step)
            entry = _Validator(graph.root), next(iter(graph.faults), None)
            size += graph.pattern_atoms * 10
        except _Uncheckable:
            entry = None, "it is too large"
        if self._size + size > _CACHE_BYTES:
            self._entries, self._size = {}, 0
        self._entries[text] = entry
        self._size += size
        return entry


_cache = _Cache()
