"""Citations as annotations of a text, and that text again as the model wrote it.

An annotation has the Responses API's fields, and beyond them what it takes to put its marker back.
`generation/markers.py` finds the markers.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec import ValidationError, convert
from msgspec.structs import replace

from orchestrator.core.events import CitedSpan
from orchestrator.core.items import Message, OutputText
from orchestrator.core.sources import Source

Annotation = dict[str, Any]

_WORDLESS = re.compile(r"(?:[ \[\]【】()^,;:†\dSL–-]|ources?|and){0,200}+", re.IGNORECASE)


def annotation_of(citation: CitedSpan) -> Annotation:
    annotation: Annotation
    if citation.container_id:
        annotation = {"type": "container_file_citation", "container_id": citation.container_id}
        annotation |= {"file_id": citation.file_id, "filename": citation.title}
        return annotation | {"start_index": citation.start, "end_index": citation.end}
    if citation.file_id:
        annotation = {"type": "file_citation", "file_id": citation.file_id}
        annotation |= {"filename": citation.title, "index": citation.end}
    else:
        annotation = {"type": "url_citation", "url": citation.url}
        annotation |= {"title": citation.title, "end_index": citation.end}
    annotation |= {"start_index": citation.start, "source": citation.source}
    if citation.marker is not None:
        annotation["marker"] = citation.marker
    if citation.inserted:
        annotation["inserted"] = citation.inserted
    return annotation


def citations_in(part: OutputText) -> list[CitedSpan]:
    """In the order of the text. A client may resend anything, so what does not fit is left out."""
    found = []
    for given in part.annotations:
        if type(given) is not dict or given.get("type") not in ("url_citation", "file_citation"):
            continue
        end = given.get("end_index", given.get("index"))
        fields = given | {"start": given.get("start_index", end), "end": end}
        fields["title"] = given.get("title") or given.get("filename") or ""
        with suppress(ValidationError):
            found.append(convert(fields, CitedSpan))
    fitting = (each for each in found if 0 <= each.inserted <= each.end <= len(part.text))
    return sorted(fitting, key=lambda each: each.end)


def has_annotations(message: Message) -> bool:
    return any(type(part) is OutputText and part.annotations for part in message.content)


def shifted(citation: CitedSpan, by: int) -> CitedSpan:
    return replace(citation, start=max(citation.start + by, 0), end=citation.end + by)


def cited_runs(text: str, citations: Iterable[CitedSpan]) -> Iterator[tuple[str, list[CitedSpan]]]:
    """The text, cut after each place that is cited, with the citations of that place."""
    start = 0
    for end, together in groupby(citations, lambda each: each.end):
        yield text[start:end], list(together)
        start = end
    if start < len(text) or not text:
        yield text[start:], []


def with_markers(text: str, citations: Iterable[CitedSpan]) -> str:
    written = []
    for run, cited in cited_runs(text, citations):
        written.append(run[: max(len(run) - cited[0].inserted, 0)] if cited else run)
        written += (each.marker or "" for each in cited)
    return "".join(written)


class KnownSources:
    """A session's sources, for the annotations in its history."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._by_label = {source.label: source for source in sources}
        self._by_place = {(source.url, source.file_id): source for source in reversed(sources)}

    def of(self, citation: CitedSpan) -> Source | None:
        place = (citation.url, citation.file_id)
        source = self._by_label.get(citation.source)
        if source and (source.url, source.file_id) == place:
            return source
        return self._by_place.get(place)

    def as_written(self, part: OutputText) -> str:
        """A source that the history lacks gets no marker, since its label may be used again."""
        restored = []
        for citation in citations_in(part):
            source = self.of(citation)
            if source is None:
                continue
            if source.label != citation.source or not _is_bare(citation.marker, source):
                citation = replace(citation, marker=f" [{source.label}]", inserted=0)
            restored.append(citation)
        return with_markers(part.text, restored)


def _is_bare(marker: str | None, source: Source) -> bool:
    """No guard has read a resent marker, so it must not bring words into the prompt."""
    return marker is not None and bool(_WORDLESS.fullmatch(marker.replace(f"({source.url})", "")))
