"""A file's attributes, and the filters on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, json

from orchestrator.core.problems import Problem

Value = Annotated[str, Meta(max_length=512)] | bool | int | float
Attributes = Annotated[dict[Annotated[str, Meta(max_length=64)], Value], Meta(max_length=16)]
Test = Callable[[Mapping[str, Value]], bool]

_ORDERS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_MOST_PARTS = 256
_MOST_CLUES = 8


class Filter(Struct, forbid_unknown_fields=True):
    """A comparison has `key` and `value`. `and` and `or` have `filters`."""

    type: Literal["eq", "ne", "gt", "gte", "lt", "lte", "in", "nin", "and", "or"]
    key: str | None = None
    value: Value | list[Value] | None = None
    filters: list[Filter] | None = None


class FileChoice(NamedTuple):
    """A filter, ready for use."""

    test: Test
    # If there are any, the stored JSON of each file that passes has one of these in it. The
    # database looks for them far faster than `test` runs.
    clues: list[str]


def choice_of(given: Filter, at: str) -> FileChoice:
    test = _as_test(given, at)
    clues = _clues(given)
    return FileChoice(test, clues if len(clues) <= _MOST_CLUES else [])


def _clues(given: Filter) -> list[str]:
    if given.type in ("eq", "in"):
        values = given.value if isinstance(given.value, list) else [given.value]
        if not all(map(_has_one_spelling, values)):
            return []
        return [json.encode({given.key: value}).decode()[1:-1] for value in values]
    parts = [_clues(each) for each in given.filters or ()]
    if given.type == "and":
        return min(filter(None, parts), key=len, default=[])
    return [clue for part in parts for clue in part] if all(parts) else []


def _has_one_spelling(value: object) -> bool:
    """Or one that begins its others, as 7 begins 7.0."""
    return isinstance(value, str | bool) or (isinstance(value, int) and 0 < abs(value) < 10**15)


def _as_test(given: Filter, at: str) -> Test:
    """A file that lacks the key passes only `ne` and `nin`."""
    if _parts(given) > _MOST_PARTS:
        raise Problem(f"A filter may have {_MOST_PARTS} parts. Use `in` for a list.", param=at)
    if given.type in ("and", "or"):
        if given.filters is None or given.key is not None:
            raise Problem(f"A filter of type {given.type!r} has `filters`, and no key.", param=at)
        tests = [_as_test(each, f"{at}.filters[{n}]") for n, each in enumerate(given.filters)]
        combine = all if given.type == "and" else any
        return lambda attributes: combine(test(attributes) for test in tests)
    key = given.key
    takes_list = given.type in ("in", "nin")
    fits = given.value is not None and isinstance(given.value, list) == takes_list
    if key is None or given.filters or not fits:
        wanted = "a list as its value" if takes_list else "one value"
        raise Problem(f"A filter of type {given.type!r} has a key and {wanted}.", param=at)
    if given.type in _ORDERS:
        kind, bound = _typed(given.value)
        holds = _ORDERS[given.type]
        return lambda found: _typed(found.get(key))[0] is kind and holds(found[key], bound)
    values = set(map(_typed, given.value if isinstance(given.value, list) else [given.value]))
    is_wanted = given.type in ("eq", "in")
    return lambda attributes: (_typed(attributes.get(key)) in values) == is_wanted


def _typed(value: Any) -> tuple[type, Any]:
    """So that 1 equals 1.0, and not true."""
    return float if type(value) is int else type(value), value


def _parts(given: Filter) -> int:
    return 1 + sum(map(_parts, given.filters or ()))
