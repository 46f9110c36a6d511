"""A program that prints the text of the file on its input, with a form feed after each page.

The parsers are native code or slow, and the file is a stranger's, so they get a process of their
own. Its arguments are the kind of file, and its limits: bytes of memory, seconds of CPU, and bytes
of text. Headings, lists and tables are printed as Markdown. It imports nothing of ours, so that it
starts quickly.
"""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from typing import Any

LOCKED = 3  # the exit codes for a file that cannot be opened
DAMAGED = 4
NOT_INSTALLED = 5
_PASSWORD_ERROR = 4  # PDFium's

_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_WORD_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_WORD_UNSEEN = {"pPr", "del", "moveFrom", "Fallback"}  # the last repeats a text box
_WORD_MARGINS = ("/header", "/footer", "/footnotes", "/endnotes")

_UNSEEN = {"script", "style", "template", "svg", "select", "iframe"}
_AROUND_A_PAGE = {"nav", "footer", "aside", "dialog", "noscript"}
_PARAGRAPHS = {"p", "table", "ul", "ol", "dl", "pre", "blockquote", "section", "article", "hr"}
_LINES = {"div", "br", "dt", "dd", "caption", "figcaption", "header", "footer", "nav", "summary"}
_LINES |= {"main", "aside", "address", "figure", "form", "fieldset", "legend", "center", "button"}
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_MOST_COLUMNS = 99


def _limit(memory: int, seconds: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_CPU: seconds, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with suppress(ValueError, OSError):  # it is lower already, or this system has none
            resource.setrlimit(kind, (most, most))


def _pdf(data: bytes) -> Iterator[str]:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        sys.exit(LOCKED if getattr(error, "err_code", None) == _PASSWORD_ERROR else DAMAGED)
    for number in range(len(document)):
        try:
            page = document[number]
            text = page.get_textpage().get_text_bounded()
            page.close()
        except pypdfium2.PdfiumError:
            text = "[This page is damaged.]"
        # PDFium marks a hyphen at the end of a line with U+0002.
        yield text.replace("\r\n", "\n").replace("\x02", "-")


def _word(data: bytes) -> Iterator[str]:
    """The library's own `text` leaves out tables, insertions, text boxes and form fields."""
    try:
        import docx
        from docx.oxml.parser import parse_xml
    except ModuleNotFoundError:
        sys.exit(NOT_INSTALLED)
    try:
        document = docx.Document(io.BytesIO(data))
        styles = {style.style_id: (style.name or "").lower() for style in document.styles}
        margins = [
            parse_xml(link.target_part.blob)
            for link in document.part.rels.values()
            if link.reltype.endswith(_WORD_MARGINS)
        ]
    except MemoryError:
        raise
    except Exception:
        sys.exit(DAMAGED)
    texts = (_word_text(part, styles).strip() for part in (document.element, *margins))
    yield re.sub(r"\n{3,}", "\n\n", "\n\n".join(filter(None, dict.fromkeys(texts))))


def _word_text(element: Any, styles: dict[str, str]) -> str:
    tag = str(element.tag).rpartition("}")[2]
    if tag == "t":
        return element.text or ""
    if tag in _WORD_MARKS or tag in _WORD_UNSEEN:
        return _WORD_MARKS.get(tag, "")
    text = "".join(_word_text(child, styles) for child in element)
    if tag == "p" and text.strip():
        named = element.find(f"{_WORD}pPr/{_WORD}pStyle")
        style = "" if named is None else styles.get(named.get(f"{_WORD}val"), "")
        if re.fullmatch("heading [1-6]", style):
            return f"{'#' * int(style[-1])} {text}\n\n"
        listed = element.find(f"{_WORD}pPr/{_WORD}numPr") is not None
        return f"- {text}\n\n" if listed or style.startswith("list ") else f"{text}\n\n"
    if tag == "tc":
        span = element.find(f"{_WORD}tcPr/{_WORD}gridSpan")
        columns = 1 if span is None else int(span.get(f"{_WORD}val"))
        return f" {' '.join(text.split())}" + " |" * columns
    if tag == "tr":
        return f"|{text}\n"
    return f"{text}\n" if tag == "tbl" else f"\n{text}" if tag == "txbxContent" else text


class _Html(HTMLParser):
    """It builds no tree, so tags that are never closed do no harm."""

    def __init__(self, unseen: set[str]) -> None:
        super().__init__()
        self.title = ""
        self.pieces: list[str] = []
        self._unseen = unseen
        self._skipped: list[str] = []  # the tag that is being skipped, once for each level
        self._open = {"title": 0, "pre": 0}
        self._breaks = 0  # owed before the next text
        self._marker = ""  # of a heading or a list's item, which waits for its text
        self._cell_ends = ""  # the bars that close the open cell
        self._column = 0
        self._rows_left: dict[int, int] = {}  # by column, of a cell that spans rows
        self._numbers: list[int | None] = []  # for each open list, that of its next item

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in (self._skipped or self._unseen):
            self._skipped.append(tag)
        if self._skipped:
            return
        if tag in self._open:
            self._open[tag] += 1
        self._at_edge_of(tag)
        if tag in ("td", "th"):
            self._begin_cell(_number(attrs, "colspan") or 1, _number(attrs, "rowspan") or 1)
        elif tag == "tr":
            self._column = 0
            self._rows_left = {at: rows - 1 for at, rows in self._rows_left.items() if rows > 1}
        elif tag in ("ol", "ul"):
            self._numbers.append(_number(attrs, "start") or 1 if tag == "ol" else None)
        elif tag == "li" and self._numbers and self._numbers[-1]:
            self._marker = f"{self._numbers[-1]}. "
            self._numbers[-1] += 1
        elif tag == "img":
            self.handle_data(f" {dict(attrs).get('alt') or ''} ")
        elif tag == "sup":
            self.pieces.append("^")  # or else ten squared would read as 102
        elif tag == "li" or tag in _HEADINGS:
            self._marker = _HEADINGS.get(tag, "- ")

    def handle_endtag(self, tag: str) -> None:
        if tag in self._skipped:
            self._skipped.pop()
        elif not self._skipped:
            if self._open.get(tag):
                self._open[tag] -= 1
            if tag == "li" or tag in _HEADINGS:
                self._marker = ""
            elif tag in ("ol", "ul"):
                del self._numbers[-1:]
            self._at_edge_of(tag)

    def handle_data(self, data: str) -> None:
        if self._skipped:
            return
        if self._open["title"]:
            self.title += data
        elif self._open["pre"]:
            self._write(data)
        else:
            text = re.sub(r"\s+", " ", data)
            after_space = self._breaks or not self.pieces or self.pieces[-1].endswith(" ")
            text = text.lstrip() if after_space else text
            if text:
                self._write(text)

    def _begin_cell(self, columns: int, rows: int) -> None:
        self._write("" if self._cell_ends else "|")
        while self._column in self._rows_left:  # or its neighbours would fall under other headings
            self._cell_ends += " |"
            self._column += 1
        self.pieces.append(f"{self._cell_ends} ")
        columns = min(columns, _MOST_COLUMNS)
        self._cell_ends = " |" * columns
        if rows > 1:
            spanned = range(self._column, min(self._column + columns, _MOST_COLUMNS))
            self._rows_left |= dict.fromkeys(spanned, rows)
        self._column += columns

    def _at_edge_of(self, tag: str) -> None:
        if tag in ("table", "thead", "tbody"):
            self._rows_left = {}
        if tag in ("tr", "table") and self._cell_ends:
            self.pieces.append(self._cell_ends)
            self._cell_ends = ""
        breaks = 2 if tag in _PARAGRAPHS or tag in _HEADINGS else tag in (*_LINES, "li", "tr")
        if breaks and self._cell_ends:
            self.handle_data(" ")
        else:
            self._breaks = max(self._breaks, breaks)

    def _write(self, text: str) -> None:
        self.pieces.append("\n" * self._breaks + self._marker + text)
        self._breaks = 0
        self._marker = ""


def _number(attrs: list[tuple[str, str | None]], name: str) -> int:
    value = dict(attrs).get(name) or ""
    return int(value) if re.fullmatch("[0-9]{1,6}", value) else 0


def _html(data: bytes, unseen: set[str] = _UNSEEN) -> Iterator[str]:
    """The first page is the title."""
    parser = _Html(unseen)
    parser.feed(data.decode())
    parser.close()
    yield " ".join(parser.title.split())
    yield "".join(parser.pieces).replace(" \n", "\n").replace("  |", " |").strip()


def _web_page(data: bytes) -> Iterator[str]:
    title, text = _html(data, _UNSEEN | _AROUND_A_PAGE)
    yield from (title, text) if text else _html(data)


def _print(pages: Iterator[str], room: int) -> None:
    for page in pages:
        text = page.replace("\f", "\n").replace("\0", "")
        room -= sys.stdout.buffer.write(f"{text}\f".encode(errors="replace")[:room])
        sys.stdout.buffer.flush()  # what is read so far counts, if a limit ends the process
        if room <= 0:
            break


if __name__ == "__main__":
    _limit(int(sys.argv[2]), int(sys.argv[3]))
    read = {"pdf": _pdf, "word": _word, "html": _html, "web page": _web_page}[sys.argv[1]]
    _print(read(sys.stdin.buffer.read()), int(sys.argv[4]))
