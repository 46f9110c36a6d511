"""What a JSON Schema's `$ref` points to. Pure, and imports nothing of the orchestrator.

The parser, the grammars and the validator all read references here, so that they agree. A reference
is `document#fragment`. The document is empty or the `$id` of a part of the same schema: nothing is
fetched. The fragment is a JSON Pointer or the name of an anchor. With no document, a pointer starts
at the root, even under a nested `$id`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_NAME_PREFIXES = {"$id": "", "$anchor": "#", "$dynamicAnchor": "#"}


class BrokenReference(Exception):
    """Its message reads on from the keyword: "$ref ..."."""


class References:
    """The references of one schema, which may be malformed in any way."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._named: dict[str, object] | None = None

    def resolve(self, reference: str) -> Any:
        document, _, fragment = reference.partition("#")
        target: Any = self._names().get(document) if document else self._root
        if target is None:
            raise BrokenReference("points outside the schema, and nothing is fetched; use $defs")
        try:
            if fragment and not fragment.startswith("/"):
                return self._names()[f"#{fragment}"]
            for part in unquote(fragment).split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                target = target[int(key)] if isinstance(target, list) else target[key]
        except (LookupError, TypeError, ValueError):
            raise BrokenReference(f"{reference[:80]!r} points to nothing") from None
        return target

    def _names(self) -> dict[str, object]:
        if self._named is None:
            self._named = _named_parts(self._root)
        return self._named


def _named_parts(root: object) -> dict[str, object]:
    named: dict[str, object] = {}
    pending = [root]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            for keyword, prefix in _NAME_PREFIXES.items():
                name = part.get(keyword)
                if isinstance(name, str):
                    named.setdefault(prefix + name.rstrip("#"), part)
    return named


def moved_to(place: str, schema: Any) -> Any:
    """A copy of `schema` whose references hold when it stands at `place` in a larger schema."""
    if isinstance(schema, list):
        return [moved_to(place, part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: moved_to(place, part) for key, part in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = place + reference[1:]
    return moved
