"""Fetching audio or a video that a request links to, under the rules for images."""

from __future__ import annotations

import base64
import re

from orchestrator.core.problems import Problem
from orchestrator.memory.large_work import aside_if_large
from orchestrator.safety.downloads import NotFetched, download
from orchestrator.safety.images import FETCH_SECONDS, MAX_IMAGE_BYTES

# The bytes decide. A playlist, which would send the engine's decoder to other URLs, is not here.
_CONTAINERS = rb"(?P<mp4>.{4}(?:ftyp|moov))|(?P<webm>\x1a\x45\xdf\xa3)|(?P<ogg>OggS)"
_SIGNATURES = {
    "audio": re.compile(
        _CONTAINERS + rb"|(?P<wav>RIFF.{4}WAVE)|(?P<flac>fLaC)|(?P<aiff>FORM.{4}AIF)"
        rb"|(?P<aac>\xff[\xf0\xf1\xf8\xf9])|(?P<mpeg>ID3|\xff[\xe2-\xff])",
        re.DOTALL,
    ),
    "video": re.compile(
        _CONTAINERS + rb"|(?P<avi>RIFF.{4}AVI )|(?P<mpeg>\0\0\x01[\xb3\xba])", re.DOTALL
    ),
}


async def fetch_clip(url: str, kind: str) -> str:
    """The "audio" or "video" at a public https URL, as a data URL."""
    try:
        clip = await download(url, f"{kind}/*", MAX_IMAGE_BYTES, FETCH_SECONDS)
    except NotFetched as why:
        raise _refusal(kind, str(why)) from None
    signature = _SIGNATURES[kind].match(clip)
    if not signature:
        formats = ", ".join(_SIGNATURES[kind].groupindex)
        raise _refusal(kind, f"its format is none of {formats}")
    start = f"data:{kind}/{signature.lastgroup};base64,"
    return await aside_if_large(lambda: start + base64.b64encode(clip).decode())


def holds_data(data_url: str) -> bool:
    """Some engines are sent what follows the comma, and would take a URL there for a link."""
    return data_url.find(";base64,", 0, 256) > 0 and data_url.find(":", len("data:")) < 0


def _refusal(kind: str, reason: str) -> Problem:
    message = f"Could not fetch the {kind}: {reason}. You can send it as a data URL instead."
    return Problem(message, code=f"invalid_{kind}_url", param="input")
