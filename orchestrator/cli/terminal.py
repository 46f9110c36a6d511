"""Showing text that a model, a tool or a user wrote, without letting it drive the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_REORDERING = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]  # can disguise a call's arguments
_SURROGATES = range(0xD800, 0xE000)  # no encoding can print one
_VISIBLE = {
    code: ascii(chr(code))[1:-1]
    for code in (*_CONTROLS, *_REORDERING, *_SURROGATES)
    if chr(code) not in "\n\t"
}


def inert(text: str) -> str:
    """The text with its control characters spelt out. Newlines and tabs stay.

    Each character is treated alone, so a sequence that is cut across chunks is harmless too.
    """
    return text.replace("\r\n", "\n").translate(_VISIBLE)


def one_line(text: str, width: int) -> str:
    """An inert excerpt of at most `width` characters."""
    line = inert(" ".join(text[: width * 8].split()))
    return line if len(line) <= width and len(text) <= width * 8 else line[: width - 1] + "…"


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes in strings. Style with `rich.text.Text`."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
