"""A bundle: one session as JSON Lines, which verifies and replays with no database.

A row's facts and content stand in its line as the very bytes that were hashed.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from pathlib import Path

from msgspec import Raw, Struct, json

from orchestrator.audit.damage import DAMAGE, undamaged
from orchestrator.audit.read_ahead import ReadAhead
from orchestrator.audit.verify.report import Finding, MissingEnd
from orchestrator.audit.verify.tables import Tables
from orchestrator.audit.verify.verifier import SPENT_TWICE, Verifier
from orchestrator.audit.verify.walk import Walked
from orchestrator.core.events import Requested
from orchestrator.core.problems import Problem, not_found
from orchestrator.log.purging import Horizon
from orchestrator.log.reader import Logs
from orchestrator.log.rows import Row, first_event
from orchestrator.memory.budget import briefly, use_margin

_VERSION = 1
_PAGE_BYTES = 1024 * 1024
_MAX_FAULTS = 20
_NULL = Raw(b"null")


class _Line(Struct, forbid_unknown_fields=True):
    pass


class _BundleHeader(_Line, tag="bundle"):
    version: int
    session: str


class _Template(_Line, tag="template"):
    hash: str
    source: str


class _Purged(_Line, tag="purged"):
    """Only where the session rests on an approval from one that is gone."""

    before: int
    seal: bytes


class _Row(_Line, tag="row"):
    log: str
    seq: int
    facts: Raw
    content: Raw
    salt: bytes | None
    digest: bytes
    hash: bytes
    seal: bytes | None


_decode = json.Decoder(_BundleHeader | _Purged | _Template | _Row).decode
_lines = json.Encoder().encode_lines


async def export(tables: Tables, logs: Logs, log_id: str) -> AsyncGenerator[bytes]:
    """`logs` is what the reader may see of `tables`. Rows go out as they are, damaged or not."""
    session = await Verifier(tables, None).session(log_id)
    if not session[log_id].rows:
        raise not_found("response", log_id)
    use_margin()  # from here on a refusal could only cut the bundle short
    yield _lines([_BundleHeader(_VERSION, log_id)])
    horizon = None if all(log.rows for log in session.values()) else await tables.horizon()
    if horizon:
        yield _lines([_Purged(*horizon)])
    for digest in sorted({digest for log in session.values() for digest in log.templates}):
        source = await tables.template_source(digest)
        if source is not None:
            yield _lines([_Template(digest, source.decode(errors="replace"))])
    keys = sorted(session)
    ahead = ReadAhead(logs, keys)
    for key in keys:
        pages = aiter(ahead.pages(key))
        while True:
            with briefly():
                page = await anext(pages, None)
                if page is None:
                    break
                with undamaged(key):
                    lines = _lines([_line(row) for row in page])
                yield lines


def _line(row: Row) -> _Row:
    content = _NULL if row.content is None else Raw(row.content)
    return _Row(row.log_id, row.seq, Raw(row.facts), content, *row[4:])


class Bundle(Logs):
    """It holds only where each log stands in the file, and reads rows as they are wanted."""

    withholds = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.session = ""  # stays empty if the file is no bundle
        self.faults: list[Finding] = []
        self.templates: dict[str, str] = {}
        self.spans: dict[str, list[range]] = {}
        self._horizon: Horizon | None = None
        self._holders: dict[str, str] = {}
        try:
            self._index()
        except OSError as error:
            raise Problem(f"Cannot read {path}: {error.strerror}.") from None

    def _index(self) -> None:
        start = 0
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                span = range(start, start + len(text))
                start = span.stop
                try:
                    fault = self._take(_decode(text), span)
                except DAMAGE:
                    fault = "It is not a line of a bundle."
                if fault and len(self.faults) < _MAX_FAULTS:
                    self.faults.append(Finding(f"{self.path.name}, line {number}", None, fault))
        if not self.session:
            problem = "It does not begin as a bundle from `orchestrator export` does."
            self.faults = [Finding(self.path.name, None, problem)]

    def _take(self, line: _BundleHeader | _Purged | _Template | _Row, span: range) -> str | None:
        if isinstance(line, _BundleHeader):
            if span.start:
                return "A bundle's opening must be its first line."
            self.session = line.session
            if line.version != _VERSION:
                return f"The bundle is in format {line.version}, which this release cannot read."
        elif isinstance(line, _Purged):
            self._horizon = Horizon(line.before, line.seal)
        elif isinstance(line, _Template):
            if line.hash in self.templates:
                return "The template is given twice."
            self.templates[line.hash] = line.source
        else:
            spans = self.spans.setdefault(line.log, [])
            if spans and spans[-1].stop == span.start:
                span = range(spans.pop().start, span.stop)
            spans.append(span)
        return None

    def _pages(self, log_id: str) -> Iterator[list[Row]]:
        with self.path.open("rb") as file:
            for span in self.spans.get(log_id, ()):
                file.seek(span.start)
                while file.tell() < span.stop:
                    data = file.read(min(span.stop - file.tell(), _PAGE_BYTES))
                    data += b"" if data.endswith(b"\n") else file.readline()
                    yield [_row(_decode(text)) for text in data.split(b"\n") if text]

    async def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        for page in self._pages(log_id):
            rows = [row for row in page if row.seq >= start]
            if rows:
                yield rows

    async def lineage(self, response_id: str, since: str = "") -> list[str]:
        found: dict[str, None] = {}
        key: str | None = response_id
        while key in self.spans and key not in found:
            found[key] = None
            first = first_event(next(self._pages(key))[0])
            key = first.parent if isinstance(first, Requested) else None
        return list(reversed(found))

    async def template(self, digest: str) -> str | None:
        return self.templates.get(digest)

    async def scan(self, log_ids: Sequence[str]) -> AsyncIterator[list[Row]]:
        for key in log_ids:
            for page in self._pages(key):
                yield page

    async def template_source(self, digest: str) -> bytes | None:
        return self.templates[digest].encode() if digest in self.templates else None

    async def horizon(self) -> Horizon | None:
        return self._horizon

    async def corroborate(self, logs: Sequence[Walked]) -> list[Finding]:
        findings: list[Finding] = []
        for log in logs:
            if log.unsealed:
                problem = (
                    "It has no sealed end. Either it was exported before it ended, or its tail was "
                    "cut off: a bundle cannot tell which. Export it again once it has ended."
                )
                findings.append(MissingEnd(log.id, log.events, problem))
            for approval, seq in log.spent.items():
                if self._holders.setdefault(approval, log.id) != log.id:
                    findings.append(Finding(log.id, seq, SPENT_TWICE))
        return findings


def _row(line: _BundleHeader | _Purged | _Template | _Row) -> Row:
    if not isinstance(line, _Row):
        raise Problem("The bundle changed while it was being read.")
    content = None if line.content == _NULL else bytes(line.content)
    facts = bytes(line.facts)
    return Row(line.log, line.seq, facts, content, line.salt, line.digest, line.hash, line.seal)
