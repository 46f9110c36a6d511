"""Checks values against JSON Schemas that callers and servers wrote, in bounded time."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import msgspec
import regex
from anyio import to_thread
from jsonschema import Draft202012Validator, ValidationError, validators

from orchestrator.core.tools import Schema
from orchestrator.safety.schema_graph import Graph, Node

MAX_SECONDS = 0.25  # of CPU, to prepare a schema and again to check a value
MATCH_SECONDS = 0.05

_LOOP_SECONDS = 0.005
_BASE_STEPS = 2000
_CACHE_BYTES = 4 * 1024 * 1024
_ENTRY_BYTES = 2048  # what an entry counts for beyond its text
_MAX_UNEVALUATED = 2000
_MAX_REASON = 240
_TOO_COSTLY = "checking it takes too much work"

Errors = Iterator[ValidationError]
T = TypeVar("T")


class _Uncheckable(Exception):
    """Not a ValidationError, which `not` or `anyOf` could turn into a pass."""


class _TooSlowForTheLoop(Exception):
    pass


class _Budget:
    def __init__(self, steps: float) -> None:
        self._steps = steps
        self._deadline = time.thread_time() + MAX_SECONDS
        self._leave_loop_at = _leave_loop_at.get()

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0 or time.thread_time() > self._deadline:
            raise _Uncheckable(_TOO_COSTLY)
        if self._leave_loop_at and time.monotonic() > self._leave_loop_at:
            raise _TooSlowForTheLoop


_budget: ContextVar[_Budget] = ContextVar("budget")
_leave_loop_at: ContextVar[float | None] = ContextVar("leave_loop_at", default=None)
_response: ContextVar[str] = ContextVar("response", default="")


@contextmanager
def checking_for(response_id: str) -> Iterator[None]:
    """The schemas that are checked here are that response's content, and are erased with it."""
    token = _response.set(response_id)
    try:
        yield
    finally:
        _response.reset(token)


async def without_stalling(checks: Callable[[], T]) -> T:
    """Run pure work that checks schemas: here if it is quick, or else again in a thread."""
    token = _leave_loop_at.set(time.monotonic() + _LOOP_SECONDS)
    try:
        return checks()
    except _TooSlowForTheLoop:
        pass
    finally:
        _leave_loop_at.reset(token)
    return await to_thread.run_sync(checks)


def violation(schema: Schema, value: Any) -> str | None:
    """Why `value` breaks `schema`, or cannot be shown to keep it. None if it keeps it."""
    try:
        validator, fault, size = _cache.prepared(schema)
        if validator is None:
            raise _Uncheckable(fault)
        # Enough for each byte of the value to meet a fair part of the schema, and no more.
        _budget.set(_Budget(_BASE_STEPS + (size // 10 + 10) * len(msgspec.json.encode(value))))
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
        return _cache.prepared(schema).fault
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


def _nothing(validator: Any, _: Any, value: Any, node: Node) -> Errors:
    yield ValidationError("no value is allowed here")


def _matches(pattern: regex.Pattern[str], text: str) -> bool:
    _budget.get().step()
    on_loop = _leave_loop_at.get() is not None
    try:
        seconds = _LOOP_SECONDS if on_loop else MATCH_SECONDS
        return pattern.search(text, timeout=seconds, concurrent=False) is not None
    except (TimeoutError, MemoryError):
        if on_loop:
            raise _TooSlowForTheLoop from None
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
        if "nothing" in schema:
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


def _unevaluated(keyword: str) -> Callable[..., Errors]:
    """The library's own check, which is quadratic, on values short enough for that."""

    def check(validator: Any, schema: Node, value: Any, node: Node) -> Errors:
        if isinstance(value, list | dict) and len(value) > _MAX_UNEVALUATED:
            raise _Uncheckable(f"{keyword} is limited to {_MAX_UNEVALUATED} members")
        yield from Draft202012Validator.VALIDATORS[keyword](validator, schema, value, node)

    return check


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "step": _step,
        "fault": _fault,
        "nothing": _nothing,
        "pattern": _pattern,
        "keyPatterns": _key_patterns,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
        "unevaluatedItems": _unevaluated("unevaluatedItems"),
        "unevaluatedProperties": _unevaluated("unevaluatedProperties"),
    },
)


class _Prepared(NamedTuple):
    validator: Any | None
    fault: str | None  # the first
    size: int


class _Cache:
    """Validators by their schema's text. It starts afresh when it is full."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._entries: dict[bytes, _Prepared] = {}
        self._last_user: dict[bytes, str] = {}
        self._size = 0

    def forget(self, response_ids: Iterable[str]) -> None:
        """A schema that another response has used since is that one's content too, and stays."""
        erased = set(response_ids)
        for text, user in self._last_user.copy().items():
            if user in erased:
                self._entries.pop(text, None)
                self._last_user.pop(text, None)

    def prepared(self, schema: Schema) -> _Prepared:
        text = msgspec.json.encode(schema)
        entry = self._entries.get(text)
        if entry:
            self._last_user[text] = _response.get()
            return entry
        size = len(text) + _ENTRY_BYTES
        try:
            graph = Graph(msgspec.json.decode(text), _Budget(float("inf")).step)
            entry = _Prepared(_Validator(graph.root), next(iter(graph.faults), None), len(text))
            size += graph.pattern_atoms * 10
        except _Uncheckable:
            entry = _Prepared(None, "it is too large", len(text))
        if self._size + size > _CACHE_BYTES:
            self.clear()
        self._entries[text] = entry
        self._last_user[text] = _response.get()
        self._size += size
        return entry


_cache = _Cache()
forget_schemas = _cache.forget
