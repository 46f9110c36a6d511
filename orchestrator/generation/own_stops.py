"""Stop sequences that an engine would find inside a control token.

Raw mode keeps control tokens in the text, and that text is what engines search. `end` would stop
the model at `<|end|>`, which only closes its reasoning. So the engine is not given such a stop
sequence, and it is looked for here, between the tokens.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from orchestrator.engine import Chunks
from orchestrator.generation.overrun import Read, first_characters
from orchestrator.parsing import Format

_CONTROL_TOKEN = re.compile(r"<.*[|｜].*>|\[/?[A-Z_]+\]")


def found_in_markup(stops: Sequence[str], format: Format) -> list[str]:
    """End tokens aside: the output is over there anyway, and the parser drops what is left."""
    markers = [marker for marker in format.markers if marker not in format.end_of_turn]
    tokens = [marker for marker in markers if _CONTROL_TOKEN.fullmatch(marker)]
    return [stop for stop in stops if any(stop in token and stop != token for token in tokens)]


class OwnStops:
    """Searches the output of one engine request."""

    def __init__(self, stops: Sequence[str], tokens: Sequence[str]) -> None:
        self._stops = stops
        self._tokens = [token for token in tokens if token not in stops]
        self._longest = max(map(len, (*stops, *tokens)))
        self._tail = ""
        self.found: str | None = None

    def cut(self, read: Read) -> Read:
        """`read`, up to the end of the first stop sequence in it."""
        for index, part in enumerate(read):
            assert type(part) is Chunks
            known = len(self._tail)
            text = self._masked(self._tail + "".join(part.texts))
            end = self._search(text, known)
            if self.found:
                texts = first_characters(part.texts, end - known)
                return [*read[:index], Chunks(part.channel, texts, part.logprobs[: len(texts)])]
            self._tail = text[-self._longest :]
        return read

    def _masked(self, text: str) -> str:
        for token in self._tokens:
            text = text.replace(token, "\0" * len(token))
        return text

    def _search(self, text: str, known: int) -> int:
        """Where the first stop sequence ends, past `known` and before what may become a token."""
        starts = range(max(len(text) - self._longest, 0), len(text))
        unfinished = (n for n in starts if any(t.startswith(text[n:]) for t in self._tokens))
        end = next(unfinished, len(text))
        for stop in self._stops:
            start = text.find(stop, max(known - len(stop) + 1, 0), end)
            if start >= 0:
                self.found = stop
                end = start + len(stop)
        return end
