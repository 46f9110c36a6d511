"""Finding citation markers, such as [S1], in an answer that arrives in chunks.

How this works. Text passes at once, unless its end may be the start of a marker. That is held until
enough has followed to tell. Each decision reads only the text, so chunks make no difference.

A marker is taken out together with the blank before it, and cites the statement that it follows.
Where the sentence needs it as a word ("According to [S1], ..."), the source's name takes its place.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import json

from orchestrator.core.events import CitedSpan
from orchestrator.core.items import Item, Message
from orchestrator.core.request import Request
from orchestrator.core.sources import Source, has_search, numbers_in_summaries, sources_in
from orchestrator.core.tools import FileSearchTool, WebSearchTool
from orchestrator.generation.json_strings import JsonStrings
from orchestrator.parsing.quoting import Surroundings

_LONGEST_STATEMENT = 1000
_LONGEST_LINK = 600
_LONGEST_RANGE = 50
_CLOSERS = {"[": "]", "[[": "]]", "【": "】", "(": ")"}

_OPENER = r"(?P<opener>\[\[|[\[【(])\^?"
_INSIDE = r'[^\[\]【】()\n"\\]{0,100}'
_MAY_BEGIN = re.compile(r" ?(?:[\[【(]|\Z)")
_BETWEEN_MARKERS = re.compile(r"[,;]? ?(?:[\[【(]|\Z)")
_CANDIDATE = re.compile(rf"{_OPENER}(?P<body>(?:sources?:? ?)?s\d{_INSIDE})", re.IGNORECASE)
_BEGUN = re.compile(
    rf"{_OPENER}(?:s(?:o(?:u(?:r(?:c(?:es?:? ?s?)?)?)?)?)?)?\Z",
    re.IGNORECASE,
)
_LABEL = r"(?:sources?:? ?)?\^?s?\d{1,9}(?:†(?:L\d+(?:-L?\d+)?|[^,;]*))?"
_BODY = re.compile(rf"{_LABEL}(?:(?: ?[,;–-] ?|,? and | ){_LABEL})*+", re.IGNORECASE)
_CUT_BODY = re.compile(r"(?:sources?|and|†.*|[s\d ,;:^–-])*+", re.IGNORECASE)
_NUMBER = re.compile(r"†[^,;]*|([–-] ?)?[sS]?(\d+)")
_LINK = re.compile(r'\((?:[^\s()"\\]|\([^\s()"\\]*+\))*+\)')
_BEGUN_LINK = re.compile(r'\([^\s"\\]*+\Z')

_VARIABLE = re.compile(r"(?:(?<![\w'’])[a-z]|[A-Za-z0-9]_\w*|\\)\Z")
_NEEDS_A_NAME = re.compile(
    r"(?:(?:\A|\n)[ \t>*+-]*(?:\d+[.)])?|\(|\s\*+"
    r"|\b(?:according to|see|see also|(?:sources?|references?)\**:\**)) *\Z",
    re.IGNORECASE,
)
# A full stop after an initial or a short title, or before a small letter, ends no sentence.
_SENTENCE_END = re.compile(
    r"""\n|[。！？]|(?:[!?]|(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.)["'”’)*]* +(?![a-z])"""
)
_BEFORE_WORDS = re.compile(r"[\s.,;:!?。，、>#+-]*+(?:\* )?")
_QUOTE = re.compile(r'\\.|(")')
_HOST = re.compile(r"//(?:[^/?#]*@)?(?:www\.)?([\w.-]+)")


class Scanned(NamedTuple):
    written: str  # by the model
    shown: str
    citations: Sequence[CitedSpan] = ()


class _Marker(NamedTuple):
    end: int
    sources: list[Source]


class _Undecided(Exception):
    """More text must come first."""


def scanner_for(request: Request, history: Sequence[Item]) -> MarkerScanner | None:
    """None where the answer is to stay as it is written."""
    may_cite = has_search(history) or (request.tools and _had_search(request, history))
    if request.extensions.grammar or not may_cite:
        return None
    return MarkerScanner(history, schema=request.answer_schema, begun=request.begun_answer)


def _had_search(request: Request, history: Sequence[Item]) -> bool:
    """Of which only a summary is left."""
    searches = any(isinstance(tool, WebSearchTool | FileSearchTool) for tool in request.tools)
    return searches and any(numbers_in_summaries(history))


class MarkerScanner:
    def __init__(self, history: Sequence[Item], *, schema: object = None, begun: str = "") -> None:
        self._history = history
        self._in_json = schema is not None
        self._surroundings = Surroundings()
        self._strings = JsonStrings(schema, _CANDIDATE.search)
        self._unread = (self._strings if self._in_json else self._surroundings).unread
        self._unread.append(begun)
        self._held = ""
        self._recent = ""  # the end of what was shown
        self._length = 0  # of all that was shown
        self._last: CitedSpan | None = None
        self._after_marker = False

    def feed(self, text: str) -> list[Scanned]:
        return list(self._scan(self._held + text, final=False))

    def close(self) -> list[Scanned]:
        """The message ends. Text that is fed later begins another."""
        found = list(self._scan(self._held, final=True))
        self._recent = ""
        self._last = None
        self._after_marker = False
        return found

    @cached_property
    def _sources(self) -> dict[int, Source]:
        sources = sources_in(self._history)
        return {each.number: each for each in sources if each.url or each.file_id}

    @cached_property
    def _terms(self) -> set[str]:
        """Labels that are also words of the subject, as in "Simple Storage Service (S3)"."""
        texts = [f"{source.title} {source.text}" for source in self._sources.values()]
        texts += [item.text for item in self._history if type(item) is Message]
        return {term for text in texts for term in re.findall(r"(?<!\[)\bS\d+\b", text)}

    def _scan(self, text: str, *, final: bool) -> Iterator[Scanned]:
        at = 0
        while at < len(text):
            begins = _BETWEEN_MARKERS.match(text, at) if self._after_marker else None
            begins = begins or _MAY_BEGIN.search(text, at)
            assert begins is not None  # the end of the text matches
            if begins.start() > at:
                yield self._keep(text[at : begins.start()])
                at = begins.start()
                continue
            lead = begins[0].rstrip("[【(")
            try:
                marker = self._read(text, at + len(lead), lead, final=final)
            except _Undecided:
                break
            if marker is None:
                yield self._keep(begins[0])
                at = begins.end()
                continue
            if lead == " " and text[marker.end : marker.end + 1].isalnum():
                yield self._keep(lead)  # or two words would become one
                at += 1
            yield from self._take(text[at : marker.end], marker.sources)
            at = marker.end
        self._held = text[at:]

    def _read(self, text: str, at: int, lead: str, *, final: bool) -> _Marker | None:
        found = _CANDIDATE.match(text, at)
        if found is None:
            begun = _BEGUN.match(text, at)
            if not final and (begun or at == len(text)):
                raise _Undecided
            is_cut = begun is not None and begun[0].startswith(("[S", "[^", "【"))
            return _Marker(len(text), []) if is_cut and self._is_prose(lead) else None
        closer = _CLOSERS[found["opener"]]
        body = found["body"]
        end = found.end() + len(closer)
        if not text.startswith(closer, found.end()):
            if end <= len(text) or not closer.startswith(text[found.end() :]):
                return None
            if not final:
                raise _Undecided
            # It was cut, and [S1 may have been about to become [S12].
            is_cut = closer != ")" and bool(_CUT_BODY.fullmatch(body)) and self._is_prose(lead)
            return _Marker(len(text), []) if is_cut else None
        if not _BODY.fullmatch(body):
            return None
        if closer != ")":
            end = _after_link(text, end, final=final)
        is_attached = not lead and not self._after_marker and self._recent[-1:].isalnum()
        following = text[end : end + 2]
        if not final and (not following or (is_attached and following == " ")):
            raise _Undecided
        if not self._is_prose(lead) or (is_attached and following.lstrip(" ").startswith("=")):
            return None
        numbers = list(dict.fromkeys(_numbers(body)))
        sources = [self._sources[number] for number in numbers if number in self._sources]
        if closer == ")" and body[:2].lower() != "so":
            is_call = is_attached and self._recent[-1].isascii()
            is_term = any(source.label in self._terms for source in sources)
            if is_call or is_term or len(sources) < len(numbers):
                return None
        return _Marker(end, sources)

    def _is_prose(self, lead: str) -> bool:
        if not (lead or self._after_marker) and _VARIABLE.search(self._recent[-40:]):
            return False
        if not self._in_json:
            return not self._surroundings.open_code()
        string = self._open_string()
        surroundings = Surroundings()
        surroundings.unread.append(string.replace("\\n", "\n"))
        return self._strings.may_lose_marker() and not surroundings.open_code()

    def _open_string(self) -> str:
        quotes = [found.end() for found in _QUOTE.finditer(self._recent) if found[1]]
        return self._recent[quotes[-1] :] if quotes else self._recent

    def _keep(self, text: str) -> Scanned:
        self._show(text)
        self._after_marker = False
        return Scanned(text, text)

    def _show(self, text: str) -> None:
        self._unread.append(text)
        self._recent = (self._recent + text)[-_LONGEST_STATEMENT:]
        self._length += len(text)

    def _take(self, written: str, sources: list[Source]) -> Iterator[Scanned]:
        self._after_marker = True
        if not sources:
            yield Scanned(written, "")
            return
        last = self._last
        in_a_list = bool(last and last.end == self._length and last.inserted)
        blank = " " if written.startswith(" ") else ""
        named = in_a_list or self._needs_a_name()
        start = self._statement_start()
        for source in sources:
            shown = ""
            if named:
                name = _name_of(source)
                if self._in_json:
                    name = json.encode(name).decode()[1:-1]
                shown = (", " if in_a_list else blank) + name
                self._show(shown)
                start = self._length - len(name)
                in_a_list = True
            self._last = CitedSpan(
                start=start,
                end=self._length,
                source=source.label,
                title=source.title,
                url=source.url,
                file_id=source.file_id,
                marker=written,
                inserted=len(shown),
            )
            yield Scanned(written, shown, [self._last])
            written = ""

    def _needs_a_name(self) -> bool:
        if self._in_json:  # such as a field for the source
            return not self._open_string().strip()
        return bool(_NEEDS_A_NAME.search(self._recent[-40:]))

    def _statement_start(self) -> int:
        """Where the last sentence begins, or the part of it since the last citation."""
        text = self._open_string() if self._in_json else self._recent
        last = self._last
        if last and self._length - last.end <= len(text):
            text = text[len(text) - (self._length - last.end) :]
            if not any(map(str.isalnum, text)):
                return last.start
        if self._in_json:
            text = text.replace("\\n", " \n")  # which keeps its length
        starts = [0, *(found.end() for found in _SENTENCE_END.finditer(text))]
        for start in reversed(starts):
            if any(map(str.isalnum, text[start:])):
                skipped = _BEFORE_WORDS.match(text, start)
                assert skipped is not None
                return self._length - len(text) + skipped.end()
        return self._length - len(text)


def _after_link(text: str, at: int, *, final: bool) -> int:
    """The end of a marker that may be written as a Markdown link."""
    link = _LINK.match(text, at, at + _LONGEST_LINK)
    if link:
        return link.end()
    if len(text) < at + _LONGEST_LINK and _BEGUN_LINK.match(text, at):
        if not final:
            raise _Undecided
        return len(text)
    return at


def _numbers(body: str) -> Iterator[int]:
    previous = 0
    for dash, digits in _NUMBER.findall(body):
        if digits:
            number = int(digits)
            if dash and number - previous <= _LONGEST_RANGE:
                yield from range(previous + 1, number)
            yield number
            previous = number


def _name_of(source: Source) -> str:
    """Not a page's title, which a stranger wrote and which may hold markup."""
    if source.file_id:
        return source.title or source.file_id
    host = _HOST.search(source.url)
    return host[1] if host else source.label
