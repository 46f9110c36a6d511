"""Checks values against JSON Schemas that callers and servers wrote, in bounded time.

A schema is prepared once, as a graph (schema_graph.py), and cached. A value is then checked by a
validator that counts its work (schema_validator.py) against a budget (schema_steps.py). The time
that a check takes decides only whether it runs on the event loop or in a thread.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from orchestrator.concurrency.threads import in_thread
from orchestrator.core.tools import Schema
from orchestrator.safety.schema_steps import NeedsThread, StepBudget, Uncheckable

if TYPE_CHECKING:
    from jsonschema import ValidationError

    from orchestrator.safety.schema_validator import Validator

_LOOP_SECONDS = 0.005
_BASE_STEPS = 100_000
_STEPS_PER_MEETING = 50  # of one byte of a value with one part of a schema
_CACHE_BYTES = 4 * 1024 * 1024
_ENTRY_BYTES = 2048  # what an entry counts for beyond its text
_USER_BYTES = 160  # and what each response that uses it adds
_MAX_REASON = 240

T = TypeVar("T")


_leave_loop_at: ContextVar[float | None] = ContextVar("leave_loop_at", default=None)
_response: ContextVar[str] = ContextVar("response", default="")


def check_schemas_for(response_id: str) -> None:
    """The schemas that this task checks from now on are that response's, and go with it."""
    _response.set(response_id)


async def without_stalling(checks: Callable[[], T]) -> T:
    """Run pure work that checks schemas: here if it is quick, or else again in a thread."""
    token = _leave_loop_at.set(time.monotonic() + _LOOP_SECONDS)
    try:
        return checks()
    except NeedsThread:
        pass
    finally:
        _leave_loop_at.reset(token)
    return await in_thread(checks)


def violation(schema: Schema, value: Any, *, quoting: bool = True) -> str | None:
    """Why `value` breaks `schema`, or cannot be shown to keep it. None if it keeps it."""
    try:
        validator, fault, size, _ = _cache.prepared(schema)
        if validator is None:
            raise Uncheckable(fault)
        # Enough for each byte of the value to meet a fair part of the schema, and no more.
        meetings = (size // 10 + 10) * len(msgspec.json.encode(value))
        budget = StepBudget(_leave_loop_at.get(), _BASE_STEPS + _STEPS_PER_MEETING * meetings)
        error = validator.first_error(value, budget)
        return None if error is None else _describe(error, quoting)
    except Uncheckable as fault:
        return f"the schema cannot be checked: {fault}"
    except RecursionError:
        _leave_loop()
        return "the schema cannot be checked: it loops, or the value is nested too deeply"
    except (ArithmeticError, TypeError, ValueError):
        return "the schema cannot be checked: it or the value is not valid JSON"


def schema_fault(schema: Schema) -> str | None:
    """What in a schema can never be checked."""
    try:
        return _cache.prepared(schema).fault
    except RecursionError:
        _leave_loop()
        return "it is nested too deeply"
    except (TypeError, ValueError):
        return "it is not valid JSON"


def _leave_loop() -> None:
    """A thread starts with an empty stack, so there the caller's own depth cannot decide."""
    if _leave_loop_at.get() is not None:
        raise NeedsThread


def _describe(error: ValidationError, quoting: bool = True) -> str:
    message = error.message
    if not quoting and error.validator != "required":
        message = f"it must meet {error.validator}: {error.validator_value!r}"
    if len(message) > _MAX_REASON:  # it starts with the value and ends with the rule
        message = f"{message[: _MAX_REASON // 3]} ... {message[-_MAX_REASON // 2 :]}"
    where = ".".join(str(part) for part in error.absolute_path)[-_MAX_REASON // 3 :]
    return f"{where}: {message}" if where else message


class _Prepared(NamedTuple):
    validator: Validator | None
    fault: str | None  # the first
    size: int
    users: set[str]  # the responses whose content it is


class _Cache:
    """Validators by their schema's text. It starts afresh when it is full."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._entries: dict[bytes, _Prepared] = {}
        self._size = 0

    def forget(self, response_ids: Iterable[str]) -> None:
        erased = set(response_ids)
        for text, entry in self._entries.copy().items():
            if not entry.users.isdisjoint(erased):
                self._entries.pop(text, None)

    def prepared(self, schema: Schema) -> _Prepared:
        text = msgspec.json.encode(schema)
        entry = self._entries.get(text) or self._prepare(text)
        user = _response.get()
        if user not in entry.users:
            entry.users.add(user)
            self._size += _USER_BYTES
        if len(entry.users) > 1 and self._size > _CACHE_BYTES:
            self.clear()
        return entry

    def _prepare(self, text: bytes) -> _Prepared:
        # With their libraries these are 4 MB, which a server that checks no schema is spared.
        from orchestrator.safety.schema_graph import Graph
        from orchestrator.safety.schema_validator import Validator

        size = len(text) + _ENTRY_BYTES
        try:
            graph = Graph(msgspec.json.decode(text), StepBudget(_leave_loop_at.get()).spend)
            fault = next(iter(graph.faults), None)
            entry = _Prepared(Validator(graph.root), fault, len(text), set())
            size += graph.pattern_atoms * 10
        except Uncheckable:
            entry = _Prepared(None, "it is too large", len(text), set())
        if self._size + size > _CACHE_BYTES:
            self.clear()
        self._entries[text] = entry
        self._size += size
        return entry


_cache = _Cache()
forget_schemas = _cache.forget
