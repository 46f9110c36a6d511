"""The text of a file: PDF, Word, HTML, or plain text such as Markdown.

`extract` is the one way to it, and has `reader_program` do the parsing. `read_document` is for a
prompt, where a file that cannot be read becomes a note. Clients resend their history, so its result
is remembered. That is kept encrypted under the file's own hash: only whoever sends the file again
can read it, and so erasing a response leaves nothing here to erase.
"""

from __future__ import annotations

import binascii
import codecs
import hashlib
import os
import re
import subprocess
import sys
from collections import OrderedDict
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import anyio
from anyio.lowlevel import RunVar
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from orchestrator.core.notes import left_out
from orchestrator.memory.budget import briefly, current_share, reserve
from orchestrator.memory.large_work import aside_if_large
from orchestrator.memory.weights import WIDEST
from orchestrator.safety import reader_program

MAX_FILE_BYTES = 32 * 1024 * 1024
MAX_TEXT_BYTES = 2 * 1024 * 1024
READER_MEMORY_BYTES = 384 * 1024 * 1024
READER_CPU_SECONDS = 10
READER_SECONDS = 30.0
_READERS_AT_ONCE = 2
_BACKGROUND_SCALE = 16
_REMEMBERED_BYTES = 16 * 1024 * 1024
_ENTRY_BYTES = 256
_COPIES = 3  # of a file while it is decoded

_CHARSET = re.compile(r"(?:charset|encoding)=[\"']?([\w-]+)", re.IGNORECASE)
_PAGES_CHARSET = re.compile(r"<(?:meta|\?xml)[^>]*(?:charset|encoding)=[^>]*", re.IGNORECASE)
# Text under each of these labels is often in a wider encoding, which browsers take it to be.
_WIDER = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "big5": "cp950",
}
_LEGACY_CHARSETS = ("iso", "windows", "gb", "shift", "euc", "big5", "koi8", "latin", "cp")
_HTML_START = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html)", re.IGNORECASE)
_TEXT_NAMES = (".txt", ".md", ".markdown", ".csv", ".tsv", ".log", ".rst")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the wrapping of a newer file that has a password
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TOO_LONG = "it is too long"
_UNOPENED = {
    reader_program.LOCKED: "it is encrypted, and needs a password",
    reader_program.DAMAGED: "it is damaged",
}


class Unreadable(Exception):
    """Its message says why, as in "it is damaged"."""


class Unsupported(Unreadable):
    """The file may be sound, but is of a kind that is not read."""


class ReaderFailed(Unreadable):
    """The cause is not in the file, so another try may succeed."""


class Extracted(NamedTuple):
    text: str
    title: str = ""  # of HTML
    cut: str | None = None  # why the text is not whole, if it is not


class _Reader:
    def __init__(self) -> None:
        self.turns = anyio.CapacityLimiter(_READERS_AT_ONCE)
        self._known: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0

    async def text(self, data: bytes, kind: str) -> str:
        share = current_share.get()
        # Each realm has its own entries, or a quick answer would tell what another has sent.
        key = await aside_if_large(partial(_key, data, share.realm if share else ""))
        text = self._recall(key)
        if text is None:
            async with self.turns:
                text = self._recall(key) or await _text_or_note(data, kind)
            self._remember(key, text)
        return text

    def _recall(self, key: bytes) -> str | None:
        name = hashlib.sha256(key).digest()
        sealed = self._known.get(name)
        if sealed is None:
            return None
        self._known.move_to_end(name)
        return AESGCM(key).decrypt(sealed[:12], sealed[12:], None).decode()

    def _remember(self, key: bytes, text: str) -> None:
        name = hashlib.sha256(key).digest()
        if name in self._known:
            return
        nonce = os.urandom(12)
        self._known[name] = nonce + AESGCM(key).encrypt(nonce, text.encode(), None)
        self._size += len(self._known[name]) + _ENTRY_BYTES
        while self._size > _REMEMBERED_BYTES:
            self._size -= len(self._known.popitem(last=False)[1]) + _ENTRY_BYTES


_readers: RunVar[_Reader] = RunVar("reader of files")


def _reader() -> _Reader:
    reader = _readers.get(None)
    if reader is None:
        reader = _Reader()
        _readers.set(reader)
    return reader


async def extract(
    data: bytes,
    name: str = "",
    media_type: str = "",
    *,
    web_page: bool = False,
    background: bool = False,
) -> Extracted:
    """It raises `Unreadable`. A `web_page` loses its menus and footer.

    Work in the `background` may take longer and give more text. Its caller limits how much of it
    runs at once, so that it takes no request's turn.
    """
    scale = _BACKGROUND_SCALE if background else 1
    kind = _binary_kind(data, name, media_type)
    if kind is None:
        is_html = "html" in media_type.lower() or name.lower().endswith((".html", ".htm", ".xhtml"))
        if is_html and not _CHARSET.search(media_type):
            named = _PAGES_CHARSET.search(data[:4096].decode("latin-1"))
            media_type = f"text/html; {named[0] if named else ''}"
        # Most of a page's bytes are not its text.
        most = MAX_FILE_BYTES if is_html else MAX_TEXT_BYTES
        plain = await aside_if_large(_plain_text, data, name, media_type, most * scale)
        if not is_html and (
            name.lower().endswith(_TEXT_NAMES) or not _HTML_START.match(plain.text)
        ):
            return plain
        kind = "web page" if web_page else "html"
        data = plain.text.encode()
    async with nullcontext() if background else _reader().turns:
        return await _run_reader(data, kind, scale)


async def read_document(content: str | bytes, name: str | None = None, media_type: str = "") -> str:
    """`content` is the file's bytes, their base64, or a data URL. No content makes it raise."""
    label = f"The file {name[:200]!r}" if name else "A file"
    try:
        with briefly():
            reserve(len(content) * _COPIES)
            text = await _text(content, name or "", media_type)
    except Unreadable as why:
        return left_out(label, str(why))
    reserve(len(text) * (1 if text.isascii() else WIDEST))
    return f"[{label}:]\n{text}" if name else text


async def _text(content: str | bytes, name: str, media_type: str) -> str:
    """HTML stays as it is: whoever puts it in a prompt may be asking about its tags."""
    if isinstance(content, str):
        if content.startswith("data:"):
            media_type = content[:200].partition(",")[0]
        content = await aside_if_large(partial(_decoded, content))
    if len(content) > MAX_FILE_BYTES:
        raise Unreadable(f"it is larger than {MAX_FILE_BYTES} bytes")
    kind = _binary_kind(content, name, media_type)
    if kind is None:
        return _noting_cut(_plain_text(content, name, media_type, MAX_TEXT_BYTES))
    return await _reader().text(content, kind)


async def _text_or_note(data: bytes, kind: str) -> str:
    """What depends on the file is returned, and so remembered. What may pass is raised."""
    try:
        return _noting_cut(await _run_reader(data, kind))
    except ReaderFailed:
        raise
    except Unreadable as why:
        return left_out("This PDF" if kind == "pdf" else "This document", str(why))


def _binary_kind(data: bytes, name: str, media_type: str) -> str | None:
    """The bytes decide, since clients often label a file application/octet-stream."""
    labelled = media_type.partition(";")[0].strip().lower().endswith("pdf")
    named = name.lower().endswith(".pdf")
    if data.startswith(b"%PDF-") or ((labelled or named) and b"%PDF-" in data[:1024]):
        return "pdf"
    if labelled and data:
        raise Unreadable("it is not a PDF, or is damaged")
    if data.startswith(b"PK") and b"word/document" in data:
        return "word"
    if data.startswith(_OLD_OFFICE):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise Unreadable(_UNOPENED[reader_program.LOCKED])
        raise Unsupported("it is in an old format of Office. Save it as .docx or PDF")
    return None


def _decoded(content: str) -> bytes:
    if content.startswith("data:"):
        head, _, content = content.partition(",")
        if not head.lower().endswith(";base64"):
            return unquote_to_bytes(content[: 3 * MAX_TEXT_BYTES + 3])
    try:
        letters = content.encode("ascii").translate(_URL_SAFE, b"\r\n =")
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except ValueError:
        raise Unreadable("its data is not valid base64") from None


def _key(data: bytes, realm: str) -> bytes:
    return hashlib.sha256(hashlib.sha256(data).digest() + realm.encode()).digest()


def _plain_text(data: bytes, name: str, media_type: str, most: int) -> Extracted:
    whole = len(data) <= most
    labelled = "text/" in media_type or name.lower().endswith(_TEXT_NAMES)
    with suppress(UnicodeError, LookupError):
        decoder = codecs.getincrementaldecoder(_encoding(data, media_type))()
        text = decoder.decode(data[:most], whole)
        if not text:
            raise Unreadable("it is empty")
        if labelled and text.count("\0") <= 1 + len(text) // 1000:  # stray ones, as in a log
            text = text.replace("\0", "")
        if "\0" not in text:
            return Extracted(text, cut=None if whole else _TOO_LONG)
    if labelled:
        raise Unreadable("it is not UTF-8 text. Save it as UTF-8, or give its type a `charset`")
    raise Unsupported("only PDF, Word, HTML and text files can be read")


def _encoding(data: bytes, media_type: str) -> str:
    """The one that the file or its type names, or else UTF-8. A guess would alter letters."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    declared = _CHARSET.search(media_type)
    label = declared[1].lower() if declared else ""
    if data.startswith(codecs.BOM_UTF8) or not label.startswith(_LEGACY_CHARSETS):
        return "utf-8-sig"
    return _WIDER.get(codecs.lookup(label).name, label)


async def _run_reader(data: bytes, kind: str, scale: int = 1) -> Extracted:
    room = MAX_TEXT_BYTES * scale
    memory = READER_MEMORY_BYTES * min(scale, 3)
    limits = (memory, READER_CPU_SECONDS * scale, room)
    command = [sys.executable, "-P", reader_program.__file__, kind, *map(str, limits)]
    # The server's environment holds its secrets.
    needed = ("PYTHONHOME", "LD_LIBRARY_PATH", "SYSTEMROOT")
    env = {name: os.environ[name] for name in needed if name in os.environ}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # however we were installed
    try:
        with anyio.fail_after(READER_SECONDS * scale):
            done = await anyio.run_process(
                command, input=data, stderr=subprocess.DEVNULL, check=False, env=env
            )
    except TimeoutError:
        raise ReaderFailed("reading it took too long") from None
    except (OSError, anyio.BrokenResourceError):
        raise ReaderFailed("the program that reads files could not be run") from None
    if done.returncode == reader_program.NOT_INSTALLED:
        raise ReaderFailed('Word files need `pip install "responses-orchestrator[files]"`')
    pages = done.stdout.decode(errors="ignore").removesuffix("\f").split("\f")
    title = pages.pop(0) if kind in ("html", "web page") else ""
    stopped = "reading it takes too much time or memory" if done.returncode else None
    if not any(map(str.strip, pages)):
        empty = "it has no text, and may be a scan" if kind == "pdf" else "it has no text"
        raise Unreadable(_UNOPENED.get(done.returncode, stopped) or empty)
    text = pages[0]
    if len(pages) > 1:
        text = "\n\n".join(
            f"[Page {number}]\n{page}" if page.strip() else f"[Page {number} has no text.]"
            for number, page in enumerate(pages, 1)
        )
    return Extracted(text, title, _TOO_LONG if len(done.stdout) >= room else stopped)


def _noting_cut(extracted: Extracted) -> str:
    if extracted.cut is None:
        return extracted.text
    return f"{extracted.text}\n{left_out('The rest of the file', extracted.cut)}"
