"""Keeping control-token strings in users' and tools' text from becoming control tokens.

Each such string gets a break after its first character, before the template sees it. Where the
prompt can go as token ids, the text on either side of a break is tokenized apart, so the model
reads the exact characters as plain text. Elsewhere the break becomes a zero-width space.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property

from msgspec import json

BREAK = "\ufdd0"  # a noncharacter: Unicode reserves it for a program's internal use
VISIBLE_BREAK = "\u200b"
_BREAKS = [chr(ord(BREAK) + n) for n in range(32)]  # all of them are
_PIECE_BYTES = 256 * 1024
_LONGEST_BYTES = 100  # that either shape below matches

# Vocabularies hold thousands of control tokens, nearly all in one of two shapes. Finding the shape
# and looking it up costs the same however many there are.
_ANGLED = re.compile(rb"<[^<>\s]{1,96}>")
_SQUARE = re.compile(rb'\[[^\[\]\s"{]{1,48}\]')
_BARRED = tuple("<| <｜".encode().split()), tuple("|> ｜>".encode().split())
_BARRED_HEAD = re.compile(r"<(?:[|｜][^<>\s]{0,96})?\Z")
_BARRED_TAIL = re.compile(r"(?:[^<>\s]{0,96}[|｜])?>")
_IN_TEMPLATE = re.compile(
    r"</?(?:[a-z]+[_:][a-z_:]+|s|think|bos|eos)>|<</?SYS>>|\[/?[A-Z][A-Z_]{2,}\]|<\|\w+>|<\w+\|>"
)


def tokens_in_template(source: str) -> set[str]:
    """What looks like a control token in a template, for when there is no vocabulary to ask."""
    return set(_IN_TEMPLATE.findall(source))


def unused_break(data: bytes | bytearray) -> str:
    """A break that cannot be mistaken for something that the data holds."""
    unused = (b for b in _BREAKS if b.encode() not in data and escaped(b).encode() not in data)
    return next(unused, BREAK)


def escaped(mark: str) -> str:
    """A break as it comes out of a template that prints a list, or JSON in ASCII."""
    return f"\\u{ord(mark):04x}"


class ControlTokens:
    """The given strings, and anything spelled `<|like_this|>`."""

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        spelled = {json.encode(token)[1:-1]: token for token in tokens if len(token.strip()) > 1}
        self._known = {text: token for text, token in spelled.items() if not _barred(text)}
        shapeless = [t for t in self._known if not (_ANGLED.fullmatch(t) or _SQUARE.fullmatch(t))]
        self._shapeless = sorted(shapeless)
        self._square = any(map(_SQUARE.fullmatch, self._known))

    def shield(
        self, data: bytes | bytearray, mark: str = BREAK
    ) -> tuple[bytes | bytearray, list[str]]:
        """Break up the tokens in every string of some JSON, and list the given ones that it held.

        That list is enough to shield the same data in the same way again.
        """
        found: set[str] = set()

        def broken(match: re.Match[bytes]) -> bytes:
            text = bytes(match[0])
            if text in self._known:
                found.add(self._known[text])
            elif not _barred(text):
                return text
            return text[:1] + mark.encode() + text[1:]

        if b"<" in data:
            data = _substituted(_ANGLED, b"<", broken, data)
        if self._square:
            data = _substituted(_SQUARE, b"[", broken, data)
        for text in self._shapeless:
            if text in data:
                token = self._known[text]
                found.add(token)
                data = data.replace(text, json.encode(token[0] + mark + token[1:])[1:-1])
        return data, sorted(found)

    def shield_edges(self, text: str) -> str:
        """Keep a text from making up a token with what a template prints before or after it."""
        bare = text.strip()  # as a template may print it
        start = len(text) - len(text.lstrip())
        heads, tails = self._parts
        sizes = range(1, min(len(bare), self._longest) + 1)
        opened = {len(bare) - size for size in sizes if bare[-size:] in heads}
        barred = _BARRED_HEAD.search(bare, max(len(bare) - _LONGEST_BYTES, 0))
        if barred:
            opened.add(barred.start())
        cuts = {start + at + 1 for at in opened}
        if _BARRED_TAIL.match(bare) or any(bare[:size] in tails for size in sizes):
            cuts.add(start)
        for cut in sorted(cuts, reverse=True):
            text = text[:cut] + VISIBLE_BREAK + text[cut:]
        return text

    @cached_property
    def _parts(self) -> tuple[set[str], set[str]]:
        """What the given tokens begin with, and what they end with."""
        tokens = [token.strip() for token in self._known.values()]
        heads = {token[:cut] for token in tokens for cut in range(1, len(token))}
        tails = {token[cut:] for token in tokens for cut in range(1, len(token))}
        return heads, tails

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._known.values()), default=0)


def _substituted(
    shape: re.Pattern[bytes],
    opener: bytes,
    change: Callable[[re.Match[bytes]], bytes],
    data: bytes | bytearray,
) -> bytes | bytearray:
    """`shape.sub`, in pieces: it takes 200 bytes for each match until it returns."""
    if len(data) <= _PIECE_BYTES:
        return shape.sub(change, data)
    changed = bytearray()
    start = 0
    while start < len(data):
        end = start + _PIECE_BYTES
        last = data.rfind(opener, end - _LONGEST_BYTES, end)  # a match has no other opener
        end = end if last < 0 else last
        changed += shape.sub(change, data[start:end])
        start = end
    return changed


def _barred(text: bytes) -> bool:
    return text.startswith(_BARRED[0]) and text.endswith(_BARRED[1]) and len(text) > 4
