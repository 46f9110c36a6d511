"""A generation's events, with the citation markers taken out of their text.

The raw chunks stay as the engine sent them. Each citation comes directly after the text that it
cites, so a stream shows it at the same place however the chunks were batched.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from orchestrator.core import events as ev
from orchestrator.core.items import Logprob
from orchestrator.generation.markers import MarkerScanner, Scanned
from orchestrator.parsing import Piece

_Written = ev.DeltasReceived | ev.GenerationContinued


class CitingOutput:
    def __init__(self, scanner: MarkerScanner, append: Callable[[ev.Event], None]) -> None:
        self._scanner = scanner
        self._append = append
        self._event: _Written | None = None  # the one that is being rewritten
        self._pieces: list[Piece] = []
        self._logprobs: list[Logprob] = []
        # Places are in bytes of the model's text, since a token may be part of a character.
        self._waiting: deque[tuple[int, Logprob]] = deque()  # each with where it begins
        self._fed = 0
        self._passed = 0

    def take(self, event: ev.Event) -> None:
        if not isinstance(event, _Written):
            self._add(self._scanner.close())
            self._send()
            return self._append(event)
        self._event = event
        pieces = ev.pieces_of(event)
        self._fed += sum(_size(text) for channel, text in pieces if channel == "text")
        if isinstance(event, ev.DeltasReceived) and any(piece[0] == "text" for piece in pieces):
            self._queue(event.content.logprobs)
        for channel, text in pieces:
            if channel == "text":
                self._add(self._scanner.feed(text))
            else:
                self._add(self._scanner.close())
                self._pieces.append((channel, text))
        self._send()

    def _queue(self, logprobs: list[Logprob]) -> None:
        start = self._fed - sum(len(entry.bytes) for entry in logprobs)
        for entry in logprobs:
            self._waiting.append((min(start, self._fed - 1), entry))
            start += len(entry.bytes)

    def _add(self, found: Iterable[Scanned]) -> None:
        shown: list[str] = []  # one chunk stays one delta, unless a citation divides it
        for scanned in found:
            self._score(scanned)
            shown.append(scanned.shown)
            if scanned.citations:
                self._say("".join(shown))
                shown = []
                self._send()
                self._append(ev.SourcesCited(content=ev.CitedSpans(list(scanned.citations))))
        self._say("".join(shown))

    def _say(self, text: str) -> None:
        if text:
            self._pieces.append(("text", text))

    def _score(self, scanned: Scanned) -> None:
        """The log probabilities of tokens that lie wholly in a marker go with it."""
        self._passed += _size(scanned.written)
        waiting = self._waiting
        if scanned.shown == scanned.written:
            while scanned.shown and waiting and waiting[0][0] < self._passed:
                self._logprobs.append(waiting.popleft()[1])
        else:
            while waiting and waiting[0][0] + len(waiting[0][1].bytes) <= self._passed:
                waiting.popleft()

    def _send(self) -> None:
        event = self._event
        pieces = self._pieces
        logprobs = self._logprobs
        self._event = None
        self._pieces = []
        self._logprobs = []
        if isinstance(event, ev.GenerationContinued):
            self._append(replace(event, content=replace(event.content, pieces=pieces)))
        elif event:
            kept = event.content.pieces if pieces == ev.pieces_of(event) else pieces
            self._append(replace(event, content=ev.Deltas(event.content.raw, kept, logprobs)))
        elif pieces:
            self._append(ev.DeltasReceived(content=ev.Deltas([], pieces, logprobs)))


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
