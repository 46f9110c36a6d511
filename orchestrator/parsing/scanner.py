"""The one incremental scanner.

A reader is a generator. It yields the `Stops` that it is waiting for, and is resumed with the
text before the first of them and the marker that was found. It never sees where a chunk ended, so
its result cannot depend on that. Between chunks the scanner holds back only what could still become
a marker, so the work for a chunk does not grow with the text before it.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cached_property, lru_cache
from typing import TypeVar

from orchestrator.parsing.prose import Channel

END = "\0end"  # found in place of a marker: the output is over
OTHER = "\0other"  # found in place of a marker: the next character matches `Stops.other`

_SUFFIX_BODY = r":[\w-]{0,32}"
_SUFFIX = re.compile(_SUFFIX_BODY + r">\Z")


def without_suffix(text: str) -> str:
    """Turn a final `<tag:6124c78e>` into `<tag>`."""
    return _SUFFIX.sub(">", text)


def without_suffixes(text: str) -> str:
    return re.sub(_SUFFIX_BODY + ">", ">", text)


class Stops:
    """A set of markers to look for. Where two begin at the same place, the longer one wins."""

    def __init__(self, markers: Iterable[str], other: str, suffixed: bool) -> None:
        self.markers = frozenset(marker for marker in markers if marker)
        self.prefixes = {marker[:n] for marker in self.markers for n in range(len(marker))}
        self._other = other
        self._suffixed = suffixed
        # Also finds the beginning of a marker at the end of the text.
        self.search = self._compile(partial=True).search

    @cached_property
    def whole(self) -> re.Pattern[str]:
        return self._compile(partial=False)

    def _compile(self, partial: bool) -> re.Pattern[str]:
        branches = self._branches(self.markers, partial)
        if self._other:
            branches.append(f"({self._other})")
        return re.compile("|".join(branches) or "(?!)")

    def _branches(self, tails: frozenset[str], partial: bool) -> list[str]:
        """The markers as a trie, which `re` searches by first character."""
        branches = []
        for first in sorted({tail[0] for tail in tails if tail}):
            rest = frozenset(tail[1:] for tail in tails if tail[:1] == first)
            options = self._branches(rest, partial)
            if self._suffixed and ">" in rest:
                options.append(_SUFFIX_BODY + (r"(?:>|\Z)" if partial else ">"))
            if "" in rest:
                options.append("")
            elif partial:
                options.append(r"\Z")
            branches.append(f"{re.escape(first)}(?:{'|'.join(options)})")
        return branches


@lru_cache(maxsize=1024)
def stops(markers: tuple[str, ...], other: str = "", suffixed: bool = False) -> Stops:
    return Stops(markers, other, suffixed)


T = TypeVar("T")
Read = Generator[Stops, tuple[str, str], T]


class Endings:
    """Strings that are dropped when they are the very end of the output.

    Callers choose these (stop sequences), so only their first characters go into a pattern.
    Some engines look for stop sequences in the end token too, and cut it after one: `<|im_end`.
    """

    def __init__(self, tokens: tuple[str, ...], stops: tuple[str, ...]) -> None:
        self._tokens = tokens
        self._has_stops = any(stops)
        self._meant = {
            token[: token.index(stop) + len(stop)]: token
            for token in tokens
            for stop in stops
            if token.find(stop) > 0
        }
        self._meant |= {marker: marker for marker in (*tokens, *stops) if marker}
        self._markers = sorted(self._meant, key=len, reverse=True)
        self._longest = len(self._markers[0]) if self._markers else 0
        firsts = sorted({re.escape(marker[0]) for marker in self._markers})
        self.search = re.compile("|".join(firsts) or "(?!)").search

    def undecided_from(self, text: str) -> int:
        """Where the tail of `text` begins that is, or could become, an ending."""
        position = len(text) - self._longest
        while match := self.search(text, position):
            tail = text[match.start() :]
            for marker in self._markers:
                if marker.startswith(tail):
                    return match.start()
            position = match.end()
        return len(text)

    def is_own(self, ending: str | None) -> bool:
        """Whether the model chose this ending. An engine may have removed a stop sequence."""
        return ending in self._tokens if ending else not self._has_stops

    def split(self, text: str) -> tuple[int, str | None]:
        """Where the ending of `text` begins, and which it is."""
        for marker in self._markers:
            if text.endswith(marker):
                return len(text) - len(marker), self._meant[marker]
        return len(text), None


class Scanner:
    """Runs a reader over text that arrives in chunks."""

    __slots__ = (
        "_again",
        "_reader",
        "_say",
        "channel",
        "found",
        "held",
        "parts",
        "stops",
        "tape",
    )

    def __init__(self, say: Callable[[Channel, str], None]) -> None:
        self._say = say
        self._again = ""
        self.channel: Channel | None = None  # if set, text streams there and not to the reader
        self.held = ""  # received, but not yet known to be marker or text
        self.parts: list[str] = []  # text since the last marker
        self.found = ""  # the last marker, as it was written
        self.tape: list[str] = []  # all that the reader was given since it last cleared this

    def start(self, reader: Read[None]) -> None:
        self._reader = reader
        self.stops = next(reader)

    def back(self) -> None:
        """Put the last marker back, to be found again."""
        self._again = self.tape.pop() + self._again

    def rewind(self, mark: int = 0) -> None:
        """Put back what was read since the tape was `mark` entries long."""
        self._again = self.since(mark) + self._again
        del self.tape[mark:]

    def since(self, mark: int = 0) -> str:
        """The text read since the tape was `mark` entries long."""
        return "".join(self.tape[mark:])

    def scan(self, text: str, limit: int, final: bool = False) -> None:
        """Read `text` up to `limit`, and hold the rest. When `final`, run the reader to its end."""
        position = 0
        while True:
            wanted = self.stops
            match = (wanted.whole.search if final else wanted.search)(text, position, limit)
            marker: str | None
            if match is None:
                start = limit
                found = ""
                marker = END if final else None
            elif match.lastindex:
                start = match.start()
                found = ""
                marker = OTHER
            else:
                start = match.start()
                found = match[0]
                marker = found
                if not final and found in wanted.prefixes and match.end() == limit:
                    marker = None
                elif found not in wanted.markers:
                    marker = without_suffix(found) if found[-1] == ">" else None
            if start > position:
                if self.channel:
                    self._say(self.channel, text[position:start])
                else:
                    self.parts.append(text[position:start])
            if marker is None:
                self.held = text[start:]
                return
            before = "".join(self.parts)
            self.parts.clear()
            self.tape += before, found
            self.found = found
            position = start + len(found)
            try:
                self.stops = self._reader.send((before, marker))
            except StopIteration:
                self.held = ""
                del self._say  # a reference cycle would keep the output in memory
                return
            again = self._again
            if again:
                self._again = ""
                position -= len(again)
                if position < 0:
                    text = again[:-position] + text
                    limit = limit - position
                    position = 0
