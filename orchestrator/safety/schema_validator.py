"""jsonschema's keywords on a `Graph`, with all of their work paid for from a `StepBudget`.

Visiting a node costs steps. So does each keyword, by how much it has to go through, and each error,
by the length of its message, which quotes the value. Keywords whose work in the library cannot be
told beforehand are our own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import msgspec
import regex
from jsonschema import Draft202012Validator, ValidationError

from orchestrator.safety.schema_graph import Node
from orchestrator.safety.schema_steps import StepBudget, Uncheckable

_NODE_STEPS = 12
_ERROR_STEPS = 10
_MAX_UNEVALUATED = 2000
_TYPES: dict[str, type | tuple[type, ...]] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": (int, float),
    "string": str,
    "array": list,
    "object": dict,
}

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Node], Iterable[ValidationError] | None]

_budget: ContextVar[StepBudget] = ContextVar("budget")


class Validator:
    """What jsonschema's keywords ask of a validator.

    The library's own sets up a resolver and a new validator at each node, which doubles the cost of
    a check. A graph has no references left to resolve.
    """

    format_checker = None

    def __init__(self, schema: Node) -> None:
        self.schema = schema

    def first_error(self, value: Any, budget: StepBudget) -> ValidationError | None:
        """Raises Uncheckable when the budget is spent, or the value reaches a fault."""
        _budget.set(budget)
        return next(self.descend(value, self.schema), None)

    def evolve(self, schema: Node) -> Validator:
        return Validator(schema)

    def is_type(self, instance: Any, name: str) -> bool:
        """Not by the library's table, which panics if it is read at the limit of recursion."""
        if type(instance) is bool:
            return name == "boolean"
        if name == "integer" and isinstance(instance, float):
            return instance.is_integer()
        return isinstance(instance, _TYPES[name])

    def is_valid(self, instance: Any) -> bool:
        return next(self.descend(instance, self.schema), None) is None

    def descend(
        self, instance: Any, schema: Node, path: str | int | None = None, schema_path: object = None
    ) -> Errors:
        spend = _budget.get().spend
        spend(_NODE_STEPS + 2 * len(schema))
        for name, constraint in schema.items():
            keyword = _KEYWORDS.get(name)
            if keyword is None:
                continue
            if name in _COSTS:
                spend(_COSTS[name](constraint, instance))
            for error in keyword(self, constraint, instance, schema) or ():
                is_new = not error.relative_schema_path  # or else it is being passed up
                spend(_ERROR_STEPS + len(error.message) // 20 if is_new else 2)
                error.relative_schema_path.appendleft(name)
                if not isinstance(error.validator, str):
                    error.validator = name
                    error.validator_value = constraint
                if path is not None:
                    error.relative_path.appendleft(path)
                yield error


def _cost_of_comparing(constraint: Any, value: Any) -> int:
    size = len(msgspec.json.encode(constraint))
    return size // 30 if isinstance(value, str) else size // 4


def _cost_of_names(names: Any, value: Any) -> int:
    return (len(names) + sum(map(len, names)) // 1000) // 8


def _cost_of_keys(_: Any, value: Any) -> int:
    return len(value) // 8 if isinstance(value, dict) else 0


# Steps for the work that a keyword does without visiting a node.
_COSTS: dict[str, Callable[[Any, Any], int]] = {
    "const": _cost_of_comparing,
    "enum": _cost_of_comparing,
    "required": _cost_of_names,
    "properties": _cost_of_names,
    "dependentSchemas": _cost_of_names,
    "dependentRequired": lambda needs, _: len(msgspec.json.encode(needs)) // 20,
    "additionalProperties": _cost_of_keys,
    "keyPatterns": _cost_of_keys,
    "multipleOf": lambda unit, value: 10 + _digits(unit) + _digits(value),
}


def _digits(number: Any) -> int:
    return number.bit_length() // 3 if isinstance(number, int) else 0


def _fault(validator: Any, fault: str, value: Any, node: Node) -> None:
    raise Uncheckable(fault)


def _nothing(validator: Any, _: Any, value: Any, node: Node) -> Errors:
    yield ValidationError("no value is allowed here")


def _pattern(validator: Any, pattern: regex.Pattern[str], value: Any, node: Node) -> Errors:
    if isinstance(value, str) and not _budget.get().matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern.pattern!r}")


def _key_patterns(validator: Any, pairs: Any, value: Any, node: Node) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, schema in pairs:
            if _budget.get().matches(pattern, key):
                yield from validator.descend(value[key], schema, path=key)


def _additional_properties(validator: Any, schema: Any, value: Any, node: Node) -> Errors:
    named = node.get("properties", ())
    pairs = node.get("keyPatterns", ())
    for key in value if isinstance(value, dict) else ():
        if key in named or any(_budget.get().matches(pattern, key) for pattern, _ in pairs):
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
    _budget.get().spend(2 + len(value) // 100 if isinstance(value, str) else 2)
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


def _unevaluated_items(validator: Any, schema: Node, value: Any, node: Node) -> Errors:
    if not isinstance(value, list):
        return
    _limit_members("unevaluatedItems", value)
    evaluated: set[int] = set()
    for part in _parts_that_apply(validator, node, value):
        if "items" in part:
            return
        evaluated.update(range(min(len(part.get("prefixItems", ())), len(value))))
        for keyword in ("contains", "unevaluatedItems"):
            evaluated.update(_accepted(validator, part.get(keyword), enumerate(value)))
    others = [item for index, item in enumerate(value) if index not in evaluated]
    if others:
        yield ValidationError(f"Unevaluated items are not allowed ({_listing(others)} unexpected)")


def _unevaluated_properties(validator: Any, schema: Node, value: Any, node: Node) -> Errors:
    if not isinstance(value, dict):
        return
    _limit_members("unevaluatedProperties", value)
    evaluated: set[str] = set()
    for part in _parts_that_apply(validator, node, value):
        evaluated.update(value.keys() & part.get("properties", {}).keys())
        for pattern, _ in part.get("keyPatterns", ()):
            evaluated.update(key for key in value if _budget.get().matches(pattern, key))
        for keyword in ("additionalProperties", "unevaluatedProperties"):
            evaluated.update(_accepted(validator, part.get(keyword), value.items()))
    others = [key for key in value if key not in evaluated]
    if others:
        yield ValidationError(
            "Unevaluated properties are not valid under the given schema "
            f"({_listing(others)} unevaluated and invalid)"
        )


def _limit_members(keyword: str, value: list[Any] | dict[str, Any]) -> None:
    if len(value) > _MAX_UNEVALUATED:
        raise Uncheckable(f"{keyword} is limited to {_MAX_UNEVALUATED} members")


def _parts_that_apply(validator: Any, node: Node, value: Any) -> Iterator[Node]:
    """`node`, and each schema under it that has a say on this same value."""
    pending = [node]
    while pending:
        part = pending.pop()
        dependents = part.get("dependentSchemas", {})
        _budget.get().spend(_NODE_STEPS + (len(value) + len(dependents)) // 8)
        yield part
        for keyword in ("allOf", "anyOf", "oneOf"):
            pending += [each for each in part.get(keyword, ()) if _holds(validator, each, value)]
        if "if" in part:
            taken = ("if", "then") if _holds(validator, part["if"], value) else ("else",)
            pending += [part[keyword] for keyword in taken if keyword in part]
        if isinstance(value, dict):
            pending += [each for key, each in dependents.items() if key in value]


def _accepted(validator: Any, schema: Node | None, members: Iterable[tuple[Any, Any]]) -> list[Any]:
    if schema is None:
        return []
    return [place for place, member in members if _holds(validator, schema, member)]


def _holds(validator: Any, schema: Node, value: Any) -> bool:
    return next(validator.descend(value, schema), None) is None


def _listing(members: list[Any]) -> str:
    return ", ".join(map(repr, members)) + (" was" if len(members) == 1 else " were")


_KEYWORDS: dict[str, Keyword] = {
    **Draft202012Validator.VALIDATORS,
    "fault": _fault,
    "nothing": _nothing,
    "pattern": _pattern,
    "keyPatterns": _key_patterns,
    "additionalProperties": _additional_properties,
    "uniqueItems": _unique_items,
    "multipleOf": _multiple_of,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
}
