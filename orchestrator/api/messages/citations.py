"""Citations as the Messages API has them: on text blocks, each of which ends where it is cited.

`encrypted_index` is the citation in base64, from which the next request puts its marker back.
"""

from __future__ import annotations

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from msgspec import DecodeError, json
from msgspec.structs import replace

from orchestrator.api.body import Json
from orchestrator.api.parts import as_list, as_text, type_of
from orchestrator.core.citations import (
    KnownSources,
    annotation_of,
    citations_in,
    cited_runs,
    shifted,
)
from orchestrator.core.events import CitedSpan
from orchestrator.core.items import Message, OutputText
from orchestrator.core.sources import sources_in
from orchestrator.core.state import State

_TYPE = "web_search_result_location"
_LONGEST_QUOTE = 150
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|$)", re.MULTILINE)
_WORD = re.compile(r"\w+")


class CitedBlocks:
    """Of one message. The API has no citation for a file that a search found."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.divides = state.request.answer_schema is None  # clients parse each block as JSON

    def whole(self, message: Message) -> Iterator[Json]:
        parts = (part for part in message.content if type(part) is OutputText)
        citations = [each for part in parts for each in citations_in(part) if not each.file_id]
        text = message.text
        start = 0
        for run, cited in cited_runs(text, citations) if self.divides else [(text, citations)]:
            block: Json = {"type": "text", "text": run}
            if cited:
                block["citations"] = [self.shown(c, text[c.start : c.end], start) for c in cited]
            yield block
            start += len(run)

    def shown(self, citation: CitedSpan, statement: str, block_start: int) -> Json:
        source = self._sources.of(citation)
        index = replace(shifted(citation, -block_start), url="", title="")
        return {
            "type": _TYPE,
            "url": citation.url,
            "title": citation.title,
            "cited_text": _quote(source.text if source else "", statement),
            "encrypted_index": b64encode(json.encode(index)).decode(),
        }

    @cached_property
    def _sources(self) -> KnownSources:
        return KnownSources(sources_in(self._state.history()))


def read_cited(block: Json) -> OutputText:
    text = as_text(block.get("text"))
    annotations = []
    for given in as_list(block["citations"]):
        if type_of(given) == _TYPE:
            citation = CitedSpan(start=0, end=len(text))
            with suppress(ValueError, DecodeError, RecursionError):
                index = b64decode(as_text(given.get("encrypted_index")))
                citation = json.decode(index, type=CitedSpan)
            place = {"url": as_text(given.get("url")), "title": as_text(given.get("title"))}
            annotations.append(annotation_of(replace(citation, **place)))
    return OutputText(text, annotations)


def _quote(source: str, statement: str) -> str:
    """The source's sentence that has the most of the statement's words."""
    words = set(_WORD.findall(statement.lower()))

    def shared(sentence: str) -> int:
        return sum(map(len, words.intersection(_WORD.findall(sentence.lower()))))

    best: str = max(_SENTENCE.findall(source), key=shared, default="")
    return best[:_LONGEST_QUOTE]
