"""A request's images, clips and files, made ready for a prompt: fetched, checked or read."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Container

import anyio
from msgspec.structs import replace

from orchestrator.core.access import Caller
from orchestrator.core.items import (
    Clip,
    InputAudio,
    InputEmbeds,
    InputFile,
    InputImage,
    InputText,
    InputVideo,
    Message,
    Part,
)
from orchestrator.core.notes import left_out
from orchestrator.core.problems import Problem
from orchestrator.core.trust import Trust, trust_for_link, untrusted
from orchestrator.files.uploads import StoredFile, Uploads
from orchestrator.safety.clips import fetch_clip, holds_data
from orchestrator.safety.documents import MAX_FILE_BYTES, read_document
from orchestrator.safety.downloads import NotFetched, download
from orchestrator.safety.images import FETCH_SECONDS, fetch_image, image_type, is_whole_image

_NAMES = {InputImage: "An image", InputAudio: "Audio", InputVideo: "A video", InputFile: "A file"}
MEDIA = frozenset((*_NAMES, InputEmbeds))
MEDIA_SECONDS = 60.0  # for all of one request's downloads and files


class Media:
    """What fails in a user's newest message is refused. Anywhere else it becomes a note."""

    def __init__(
        self, uploads: Uploads, caller: Caller, max_bytes: int, trusted: Container[Trust] = ()
    ) -> None:
        self._uploads = uploads
        self._caller = caller
        self._trusted = trusted
        self._limit = max_bytes
        self._spent = 0
        self._deadline: float | None = None

    def spend(self, size: int) -> None:
        """References and links are small, and what they stand for counts towards the body limit."""
        self._spent += size
        if self._spent > self._limit:
            raise Problem(
                f"The referenced items, images and files exceed max_body_bytes ({self._limit}).",
                status=413,
                code="request_too_large",
                param="input",
            )

    async def in_message(self, message: Message, index: int, last: int) -> Message:
        parts = message.content
        if message.role != "user" and InputImage in map(type, parts):
            why = f"a message with role {message.role!r} cannot hold an image"
            if index == last:
                raise Problem(
                    f"{why.capitalize()}. Put it in a user message.",
                    param=f"input[{index}].content",
                )
            note = InputText(left_out("An image", why))
            parts = [note if type(part) is InputImage else part for part in parts]
        new = index == last
        if message.role != "user":
            if new and any(isinstance(part, Clip) for part in parts):
                why = "Only a user message can hold audio, video or embeddings."
                raise Problem(why, param=f"input[{index}].content")
            parts = _clips_as_notes(parts)
        ready = [await self._ready(part, new=new) for part in parts]
        if message.role != "user" and InputImage in map(type, ready):  # it was a stored one
            return await self.in_message(replace(message, content=ready), index, last)
        return replace(message, content=ready)

    async def in_result(self, parts: list[Part]) -> list[Part]:
        return [await self._ready(part, new=False) for part in _clips_as_notes(parts)]

    async def _ready(self, part: Part, *, new: bool) -> Part:
        if not isinstance(part, InputImage | InputFile | Clip):
            return part
        if isinstance(part, InputEmbeds):
            if "raw_prompts" in self._trusted:
                return part
            if new:
                raise untrusted(f"A part of type {part.part['type']!r}", "raw_prompts", "input")
            return InputText(part.text)
        if isinstance(part, Clip) and part.url.startswith("data:"):
            if holds_data(part.url):
                return part
            if new:
                raise Problem(f"The {part.kind}'s data is not base64.", param="input")
            return InputText(left_out(_NAMES[type(part)], "it is damaged"))
        if isinstance(part, InputImage) and part.image_url.startswith("data:"):
            # The engine is the judge of a new image, and its refusal reaches the user.
            if new or is_whole_image(part.image_url):
                return part
            return InputText(left_out("An image", "it is damaged"))
        what = _NAMES[type(part)]
        trust = None if isinstance(part, InputFile) else trust_for_link(_link(part))
        if self._deadline is None:
            self._deadline = anyio.current_time() + MEDIA_SECONDS
        try:
            with anyio.CancelScope(deadline=self._deadline):
                return await self._loaded(part)
        except Problem as problem:
            if problem.status != 400:
                raise
            if trust in self._trusted:
                return part  # the engine may reach what we do not
            if new and trust:
                why = f"{problem.message} The engine is left to open such a link only if the "
                why += f"operator adds {trust!r} to the model's trust_callers_with."
                raise Problem(why, code=problem.code, param=problem.param) from None
            if new:
                raise
            why = (
                "it is not stored here"
                if problem.code == "not_found"
                else "it could not be fetched"
            )
            return InputText(left_out(what, why))
        return InputText(left_out(what, "the request's images and files took too long to read"))

    async def _loaded(self, part: InputImage | InputFile | Clip) -> Part:
        if isinstance(part, Clip):
            data = await fetch_clip(part.url, part.kind)
            self.spend(len(data))
            return replace(part, url=data)
        if isinstance(part, InputImage):
            data = await fetch_image(part.image_url)
            self.spend(len(data))
            return replace(part, image_url=data)
        content: str | bytes = part.file_url
        name = part.filename
        media_type = ""
        if part.file_id:
            file, content = await self._stored(part.file_id)
            name = name or file.filename
            media_type = file.media_type
            kind = image_type(b64encode(content[:12]).decode())
            if kind:
                self.spend(len(content) * 4 // 3)
                url = f"data:{kind};base64,{b64encode(content).decode()}"
                if not is_whole_image(url):
                    return InputText(left_out("An image", "it is damaged"))
                return InputImage(url, part.detail or "auto")
        elif not part.file_url.startswith("data:"):
            content = await _fetch_file(part.file_url)
            self.spend(len(content))
        text = await read_document(content, name, media_type)
        if self._spent + len(text) > self._limit:
            return InputText(left_out("A file", "the request's files hold too much text"))
        self.spend(len(text))
        return InputText(text)

    async def _stored(self, file_id: str) -> tuple[StoredFile, bytes]:
        try:
            file = await self._uploads.get(file_id, self._caller)
            return file, await self._uploads.read(file)
        except Problem as problem:
            if problem.status != 404:
                raise
            raise Problem(problem.message, code=problem.code, param="input") from None


def _link(part: InputImage | Clip) -> str:
    return part.image_url if isinstance(part, InputImage) else part.url


def _clips_as_notes(parts: list[Part]) -> list[Part]:
    return [InputText(part.text) if isinstance(part, Clip) else part for part in parts]


async def _fetch_file(url: str) -> bytes:
    try:
        return bytes(await download(url, "*/*", MAX_FILE_BYTES, FETCH_SECONDS))
    except NotFetched as why:
        message = f"Could not fetch a file: {why}. You can send its data instead."
        raise Problem(message, code="invalid_file_url", param="input") from None
