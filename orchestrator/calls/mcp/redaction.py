"""Keeps a connection's credentials out of whatever its server says."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "[redacted]"

_SECRET_NAME = re.compile("auth|key|token|secret|pass|cookie|credential|sig", re.IGNORECASE)
_PLAIN_NAME = re.compile(
    "accept(-.*)?|content-type|user-agent|(python|node_)?path|home|lang|lc_.*|tz|tmpdir|node_env",
    re.IGNORECASE,
)
_SEPARATORS = re.compile(r"[\s;,=\"]+")
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/@]+)@")
_WORDS_OR_PATH = re.compile(r"[a-z_,. ]+|/[\w./-]*")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{12,}")  # a UUID ends with one


def is_token(segment: str) -> bool:
    """Hosted servers often take their key as a segment of the URL's path."""
    return any(not run.isalpha() for run in _LONG_RUN.findall(segment))


class Redactor:
    """Masks values as they were given, and as a URL, JSON or `repr` would spell them.

    Masking `DEBUG=1` or `X-Region: eu` would wreck results. So a value counts from 8 characters,
    or from 4 if its name suggests a secret. Under any other name, plain words and paths
    (`X-Toolsets: pull_requests`) are masked in errors only.
    """

    def __init__(self, credentials: Iterable[tuple[str, str]]) -> None:
        secrets: set[str] = set()
        doubtful: set[str] = set()
        for name, value in credentials:
            parts = [value, *_URL_PASSWORD.findall(value)]
            if _SECRET_NAME.search(name):
                parts += _SEPARATORS.split(value)[1:9]  # the first is a scheme or a cookie's name
                secrets.update(part for part in parts if len(part) >= 4)
            elif len(value) >= 8 and not _PLAIN_NAME.fullmatch(name):
                kind = doubtful if _WORDS_OR_PATH.fullmatch(value) else secrets
                kind.update(part for part in parts if len(part) >= 8)
        self._in_content = _spellings(secrets)
        self._in_errors = _spellings(secrets | doubtful)

    def error(self, text: str) -> str:
        return _masked(text, self._in_errors)

    def content(self, text: str) -> str:
        return _masked(text, self._in_content)

    def json(self, value: Any) -> Any:
        if not self._in_content:
            return value
        if isinstance(value, dict):
            return {key: self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.content(value) if isinstance(value, str) else value


def _spellings(secrets: set[str]) -> list[str]:
    spellings = set(secrets)
    for secret in secrets:
        spellings |= {quote(secret, safe=""), quote_plus(secret)}
        spellings |= {json.dumps(secret)[1:-1], repr(secret)[1:-1]}
    return sorted(spellings, key=len, reverse=True)


def _masked(text: str, spellings: list[str]) -> str:
    for spelling in spellings:
        if spelling not in MASK:  # or masking a mask would grow the text without end
            text = text.replace(spelling, MASK)
    return text
