"""Calls whose markup is not as their format has it.

A slip must not turn a call into prose unnoticed: the model would never be told, and the other calls
of its batch would run without it. Nor may prose about markup turn into a call. An offered tool's
name, standing where a call has it, tells the two apart.
"""

import re
from collections.abc import Callable

from orchestrator.parsing.reading import (
    NOT_IN_A_NAME,
    Markers,
    ParsedCall,
    Parts,
    Reading,
    has_call,
)
from orchestrator.parsing.scanner import END, OTHER, Read

# The words that some format writes between a call's opening marker and its name.
_MARKUP_WORD = re.compile(
    r"(?:\d+|id|type|name|calls?|begin|sep|open|invoke|functions?|tools?|json|DSML|minimax"
    r"|steptml|[_▁:./-])*+"
)
_BEFORE_NAME = re.compile(r"\A(?:call:|functions?[.:])")
_AFTER_NAME = re.compile(r":\d*\Z")
_LONGEST_HEAD = 16  # words
_NOT_PROSE = r"[^\w`.!?*]"


def named_tool(reading: Reading) -> Read[str | None]:
    """Read past markup up to the first other word. Give it if it is a tool's name, not in prose."""
    for _ in range(_LONGEST_HEAD):
        _, marker = yield reading.until(*_bounds(reading), other=r"[\w`]")
        if marker != OTHER:
            return None
        word, _ = yield reading.until(other=NOT_IN_A_NAME)
        name = word if word in reading.schemas else _AFTER_NAME.sub("", _BEFORE_NAME.sub("", word))
        if name in reading.schemas:
            yield reading.until(other="[^ ]")
            prose, marker = yield reading.until(other=_NOT_PROSE)
            return None if prose or marker == END else name
        if not word or not _MARKUP_WORD.fullmatch(word):
            return None
    return None


def _broken_call(reading: Reading) -> Read[ParsedCall | None]:
    """Read what begins like a call of an offered tool, as an unfinished one. Else take nothing."""
    scanner = reading.scanner
    mark = len(scanner.tape)
    name = yield from named_tool(reading)
    if name is None:
        scanner.rewind(mark)
        return None
    opener, closer = _bounds(reading)
    written, marker = yield reading.until(opener, closer, *reading.interruptions)
    if marker not in (closer, END):
        scanner.back()
    return ParsedCall(name, written, False)


def read_or_refuse(read: Callable[[], Read[Parts]], reading: Reading) -> Read[Parts]:
    """Read on from an opening marker. What gives no call, yet names a tool, is a broken one."""
    mark = len(reading.scanner.tape)
    parts = yield from read()
    if has_call(parts) or not reading.tools:
        return parts
    reading.scanner.rewind(mark)
    call = yield from _broken_call(reading)
    return [call] if call else (yield from read())


def _bounds(reading: Reading) -> Markers:
    return reading.batch or reading.call
