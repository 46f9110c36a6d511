"""What a search found, as the text that the model reads: one line of JSON for each source.

That text is the only record. Items, blocks and citations are all read from it, so none can show
what a guard took out, or name a source that the model was not given. A page cannot pose as another
source, since its text stays inside a JSON string.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import DecodeError, Struct, field, json

from orchestrator.core.items import Compaction, Item, McpCall, has_any

NOTHING_FOUND = "Nothing was found."
HOW_TO_CITE = "After each statement that you take from a result, cite its `source`, as in [S1]."
SEARCHES = ("web_search", "file_search")
_LABEL = re.compile(r"\bS(\d{1,6})\b", re.ASCII)
_LONGEST_ESCAPE = len(r"\u0000")


class Source(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A web page or a passage of a file."""

    label: str = field(default="", name="source")  # such as "S3", by which the model cites it
    title: str = ""  # of a page, or a file's name
    url: str = ""
    published: str = ""
    file_id: str = ""
    score: float | None = None
    attributes: dict[str, str | int | float | bool] = {}
    text: str = ""  # last, so that a result which is cut loses only text

    @property
    def number(self) -> int:
        digits = self.label[1:]
        return int(digits) if digits.isdecimal() and len(digits) < 10 else 0


_decode = json.Decoder(Source).decode


def label_for(number: int) -> str:
    return f"S{number}"


def sources_text(sources: Iterable[Source]) -> str:
    return "\n".join(json.encode(source).decode() for source in sources) or NOTHING_FOUND


def read_sources(text: str | None) -> list[Source]:
    lines = (line for line in (text or "").split("\n") if line.startswith("{"))
    return [source for source in map(_read_line, lines) if source]


def has_search(history: Sequence[Item]) -> bool:
    if not has_any(history, McpCall):
        return False
    return any(item.hosted in SEARCHES for item in history if type(item) is McpCall)


def sources_in(history: Iterable[Item]) -> list[Source]:
    calls = (item for item in history if type(item) is McpCall and item.hosted in SEARCHES)
    return [source for call in calls for source in read_sources(call.output)]


def numbers_in_summaries(history: Iterable[Item]) -> Iterator[int]:
    """A summary goes on citing by labels, also if a client has dropped the searches before it."""
    summaries = (item.summary for item in history if type(item) is Compaction)
    return (int(digits) for summary in summaries for digits in _LABEL.findall(summary))


def last_number(history: Sequence[Item]) -> int:
    """Of the labels that are in use."""
    found = (source.number for source in sources_in(history))
    return max([0, *found, *numbers_in_summaries(history)])


def _read_line(line: str) -> Source | None:
    with suppress(DecodeError, UnicodeError):
        return _decode(line)
    # The last line of a long result may be cut inside its text, even inside an escape.
    if ',"text":"' in line:
        for lost in range(_LONGEST_ESCAPE):
            with suppress(DecodeError, UnicodeError):
                return _decode(f'{line[: len(line) - lost]}"}}')
    return None
