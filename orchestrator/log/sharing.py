"""Leaving out of a row the text that its tenant has stored before.

Instructions, lists of tools, system messages and large items are texts of their own, named by a
keyed hash of the tenant and their bytes. A history that a client sends again is a chain: one text
holds a mark for the history of the turn before, and then the items that are new.

A row goes in together with the texts that are new, and with a *hold* on each one that it marks.
`texts.py` removes a text with its last holder.
"""

from __future__ import annotations

from base64 import urlsafe_b64encode
from collections.abc import Container, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, cast

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from orchestrator.core.events import Event, RequestContent, ToolsListed
from orchestrator.core.items import Item
from orchestrator.core.resending import leading_instructions
from orchestrator.log.keyring import Keyring
from orchestrator.log.stored_rows import KEY_LENGTH, deflated, keys_in, mark
from orchestrator.log.texts import KnownTexts
from orchestrator.memory.large_json import encode_gently
from orchestrator.memory.large_work import give_way

# A text and its hold take about 250 bytes, so small things stay in their row.
SHARED_BYTES = 1024
_OWN_ITEM_BYTES = 4096
_MOST_INLINE_BYTES = 64 * 1024
_encode = json.Encoder().encode


class History(NamedTuple):
    """The keys of a resent input, less its leading system messages, as shared texts."""

    whole: str
    earlier: dict[int, str]  # for those before each of its last few turns, by their number


def may_hold_texts(content: RequestContent, size: int) -> bool:
    """Apart from a resent history. `size` is that of its JSON."""
    if not SHARED_BYTES <= size < _OWN_ITEM_BYTES:
        return size >= SHARED_BYTES
    request = content.request
    return bool(
        request.instructions
        or request.tools
        or content.asked
        or leading_instructions(request.input)
    )


class Sharing:
    """The texts of one response."""

    def __init__(self, keyring: Keyring, realm: str, known: KnownTexts, *, deflates: bool) -> None:
        self.new: dict[str, bytes] = {}  # as they are stored
        self.holds: set[tuple[str, str]] = set()  # a key, and the new text that holds it
        self.marked: set[str] = set()  # in the row itself
        self._keyring = keyring
        self._realm = realm  # the tenant, or one user of it
        self._known = known
        self._deflates = deflates

    def key_of(self, kind: bytes, hashed: bytes) -> str:
        digest = self._keyring.short_digest(_encode(self._realm) + kind + hashed)
        return urlsafe_b64encode(digest)[:KEY_LENGTH].decode()

    def settle(self) -> None:
        """What has been marked so far is in the database."""
        self._known.add([*self.new, *self.marked])
        self._clear()

    def forget_known(self) -> None:
        """A text that was taken to be there has been erased. Mark everything afresh."""
        self._known.clear()
        self._known = KnownTexts()
        self._clear()

    def _clear(self) -> None:
        self.new = {}
        self.holds = set()
        self.marked = set()

    def request(
        self, content: RequestContent, history: History | None, found: Container[str]
    ) -> bytes:
        """`found` are the keys of earlier histories that the database has."""
        request = content.request
        changes: dict[str, bytes] = {}
        if request.input:
            changes["input"] = b"[%b]" % self._input(request.input, history, found)
        if request.instructions:
            changes["instructions"] = self._own(request.instructions)
        if request.tools:
            changes["tools"] = self._own(request.tools)
        asked = content.asked
        if asked:
            own = {name: getattr(asked, name) for name in ("instructions", "tools")}
            asked = _with_json(asked, **{name: self._own(own[name]) for name in own if own[name]})
        shorter = replace(content, request=_with_json(request, **changes), asked=asked)
        stored = bytes(encode_gently(shorter))
        self.marked.update(keys_in(stored))
        return stored

    def listings(self, events: Sequence[Event], contents: Sequence[object], plain: bytes) -> bytes:
        """`plain` is the JSON of these events' contents."""
        if len(plain) < SHARED_BYTES or ToolsListed not in map(type, events):
            return plain
        shorter = list(contents)
        for index, event in enumerate(events):
            if type(event) is ToolsListed and event.content.tools:
                tools = self._own(event.content.tools)
                shorter[index] = _with_json(event.content, tools=tools)
        stored = _encode(shorter)
        self.marked.update(keys_in(stored))
        return stored

    def _input(self, items: list[Item], history: History | None, found: Container[str]) -> bytes:
        start = leading_instructions(items)
        parts = [self._own(item) for item in items[:start]]
        rest: list[bytes] = []
        if history and (history.whole in found or history.whole in self._known):
            return b",".join([*parts, mark(history.whole)])
        for count, key in reversed(history.earlier.items()) if history else ():
            if key in found:
                rest.append(mark(key))
                start = count
                break
        chained = bool(rest)
        for item in items[start:]:
            rest.append(self._own(item, _OWN_ITEM_BYTES))
            give_way()
        data = b",".join(rest)
        if history and (chained or len(data) >= SHARED_BYTES):
            data = self._keep(history.whole, data)
        elif len(data) > _MOST_INLINE_BYTES:
            data = self._keep(self.key_of(b"text", sha256(data).digest()), data)
        return b",".join([*parts, data] if data else parts)

    def _own(self, value: object, least: int | None = None) -> bytes:
        """A value's JSON, or if that is large a mark for it."""
        data = cast(bytes, encode_gently(value))  # a copy would double a large one
        if len(data) < (least or SHARED_BYTES):
            return bytes(data)
        return self._keep(self.key_of(b"text", sha256(data).digest()), data, leaf=True)

    def _keep(self, key: str, data: bytes, *, leaf: bool = False) -> bytes:
        if key not in self._known and key not in self.new:
            if not leaf:
                self.holds.update((inner, key) for inner in keys_in(data))
            self.new[key] = deflated(data) if self._deflates else data
        return mark(key)


def _with_json(value: Struct, **fields: bytes) -> Any:
    """A copy that is good only for encoding, since these fields are JSON already."""
    return replace(value, **{name: Raw(data) for name, data in fields.items()})
