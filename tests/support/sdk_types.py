"""Reading the request types of the openai and anthropic SDKs."""

import types
import typing
from collections.abc import Iterable

import typing_extensions as te

_WRAPPERS = (te.Required, te.NotRequired, te.Annotated)
_HOLDERS = (typing.Union, types.UnionType, list, Iterable)


def fields_of(kind):
    return te.get_type_hints(kind)


def members(kind):
    """The TypedDicts that a value of this type, or an element of it, may be."""
    origin = te.get_origin(kind)
    if te.is_typeddict(kind):
        return [kind]
    if isinstance(kind, te.TypeAliasType):
        return members(kind.__value__)
    if origin in _WRAPPERS:
        return members(te.get_args(kind)[0])
    if origin in _HOLDERS:
        return [member for each in te.get_args(kind) for member in members(each)]
    return []


def inside(kind, *path):
    """The TypedDicts that are found by following these fields."""
    found = members(kind)
    for name in path:
        found = [member for each in found for member in members(fields_of(each).get(name))]
    return found


def tags(kinds, field="type"):
    """The literal values that this field has in any of these TypedDicts."""
    return {tag for kind in kinds for tag in _literals(fields_of(kind).get(field))}


def _literals(kind):
    if te.get_origin(kind) is typing.Literal:
        return list(te.get_args(kind))
    return [value for each in te.get_args(kind) for value in _literals(each)]
