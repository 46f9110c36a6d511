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


class Redactor:
    """Masks values as they were given, and as a URL, JSON or `repr` would spell them.

    Masking `DEBUG=1` or `X-Region: eu` would wreck results. So a value counts from 8 characters,
    or from 4 if its name suggests a secret.
    """

    def __init__(self, credentials: Iterable[tuple[str, str]]) -> None:
        secrets: set[str] = set()
        for name, value in credentials:
            if _PLAIN_NAME.fullmatch(name):
                continue
            parts, shortest = [value, *_URL_PASSWORD.findall(value)], 8
            if _SECRET_NAME.search(name):
                # The first word is a scheme or a cookie's name.
                parts, shortest = parts + _SEPARATORS.split(value)[1:9], 4
            secrets.update(part for part in parts if len(part) >= shortest)
        spellings = {
            spelling
            for s in secrets
            for spelling in (
                s,
                quote(s, safe=""),
                quote_plus(s),
                json.dumps(s)[1:-1],
                repr(s)[1:-1],
            )
        }
        self._spellings = sorted(spellings, key=len, reverse=True)

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        return text

    def json(self, value: Any) -> Any:
        if not self._spellings:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
