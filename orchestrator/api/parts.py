"""The content of a message or a result, in any vendor's spelling, as our parts.

A client resends its history, so an error in it would end the conversation for ever. A part that
we cannot use therefore becomes a note to the model. Only in what the user has just written, which
they can still put right, is it refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from msgspec import UNSET, json

from orchestrator.api.body import Json, unsupported
from orchestrator.core import items as it
from orchestrator.core.citations import annotation_of, citations_in
from orchestrator.core.notes import left_out

TextKind = type[it.InputText] | type[it.OutputText]

_SCHEME = re.compile(r"data:|(https?|file|s3|gs|ftp|rtsp)://")
_OPTIONS = {
    *("fps", "max_frames", "max_tokens_per_frame", "max_image_tokens"),
    *("max_dynamic_patch", "min_dynamic_patch", "max_long_side_pixel"),
}
_LONGEST_UNKNOWN = 4096  # a longer part of a result is likely to be encoded media


class _Unusable(Exception):
    def __init__(self, why: str, field: str = "type") -> None:
        self.why = why
        self.field = field


def read_parts(
    content: Any, text: TextKind = it.InputText, new_at: str | None = None
) -> list[it.Part]:
    """`new_at` is the content's place in the request, if the user has just written it."""
    if type(content) is str:
        return [text(content)]
    parts: list[it.Part] = []
    for index, given in enumerate(as_list(content)):
        parts += read_part(given, text, new_at and f"{new_at}[{index}]")
    return parts


def read_part(
    given: Any, text: TextKind = it.InputText, new_at: str | None = None
) -> list[it.Part]:
    try:
        return _read(given, text)
    except _Unusable as unusable:
        if new_at:
            why = f"{named('A part', given)} cannot be used: {unusable.why}."
            raise unsupported(f"{new_at}.{unusable.field}", why) from None
        return [text(left_out(named("A part", given), unusable.why))]


def read_result(content: Any) -> str | list[it.Part]:
    """A tool's result. Clients also send a tool's own data here, which is shown as JSON."""
    if content is None or type(content) is str:
        return content or ""
    listed = as_list(content)
    kinds = list(map(type_of, listed))
    if listed and not any(kind in _KNOWN for kind in kinds):
        data = as_json(content)
        if len(data) <= _LONGEST_UNKNOWN or not all(kinds) or type(content) is not list:
            return data
    parts: list[it.Part] = []
    for given, kind in zip(listed, kinds, strict=True):
        if kind not in _KNOWN and type(given) is dict and len(as_json(given)) <= _LONGEST_UNKNOWN:
            given = as_json(given)
        parts += read_part(given)
    return parts


def as_list(value: Any) -> list[Any]:
    if type(value) is list:
        return value
    return [] if value is None else [value]


def as_json(value: Any) -> str:
    # Spaced as models write it, for the templates that print the text as it is.
    return json.format(json.encode(value), indent=0).decode()


def as_text(value: Any) -> str:
    """For an id, a name or arguments, which some clients send as a number or an object."""
    if value is None or type(value) is str:
        return value or ""
    return as_json(value)


def type_of(given: Any) -> str:
    kind = given.get("type") if type(given) is dict else None
    return kind if type(kind) is str else ""


def named(what: str, given: Any) -> str:
    kind = type_of(given)
    return f"{what} of type {kind[:64]!r}" if kind else what


def _read(given: Any, text: TextKind) -> list[it.Part]:
    if type(given) is not dict:
        return [] if given is None else [text(as_text(given))]
    kind = given.get("type")
    if type(kind) is not str:  # vLLM takes a part's one key for its type
        kind = next((key for key in given if key in _KNOWN), "")
    if kind in _TEXTS:
        said = given.get("text")
        if text is it.OutputText and type(said) is str and given.get("annotations"):
            cited = citations_in(it.OutputText(said, as_list(given["annotations"])))
            return [it.OutputText(said, list(map(annotation_of, cited)))]
        return [text(said if type(said) is str else as_text(said))]
    if kind in _READERS:
        parts = _READERS[kind](given)
        if text is it.InputText:
            return parts
        return [text(part.text) if type(part) is it.InputText else part for part in parts]
    if kind in _UNREAD:
        raise _Unusable(_UNREAD[kind])
    if type(given.get("text")) is str:
        return [text(given["text"])]
    raise _Unusable("this server does not know that type")


def _string(given: Json, *keys: str) -> str | None:
    for key in keys:
        if type(given.get(key)) is str and given[key]:
            return str(given[key])
    return None


def _flat(given: Json, *keys: str) -> Json:
    """Each vendor nests the same few fields under a key of its own."""
    for key in keys:
        if type(given.get(key)) is dict:
            return {**given, key: None, **given[key]}
    return given


def _no_data(fields: Json) -> _Unusable:
    if fields.get("file_id"):
        return _Unusable("only a document or an image can be named by its id", "file_id")
    return _Unusable("it has no data")


def _stored(fields: Json, name: str | None) -> it.InputFile:
    file_id = _string(fields, "file_id")
    if file_id is None:
        raise _Unusable("it has no data")
    return it.InputFile("", name, file_id, _string(fields, "detail"))


def _data_url(fields: Json, data: str, usual_type: str) -> str:
    if _SCHEME.match(data):
        return data
    media_type = _string(fields, "media_type", "mime_type", "mimeType", "mediaType") or usual_type
    return f"data:{media_type};base64,{data}"


def _image(given: Json) -> list[it.Part]:
    fields = _flat(given, "image_url", "source")
    url = _string(fields, "image_url", "url")
    if url is None:
        data = _string(fields, "data", "base64", "image")
        if data is None:
            return [_stored(fields, None)]
        url = _data_url(fields, data, "image/png")
    return [it.InputImage(url, _string(fields, "detail") or "auto", _options(fields) or UNSET)]


def _options(fields: Json) -> dict[str, float]:
    """What SGLang takes beside a URL. We list them under `options`."""
    if "options" not in fields and _OPTIONS.isdisjoint(fields):
        return {}
    fields = _flat(fields, "options")
    return {k: v for k, v in fields.items() if k in _OPTIONS and type(v) in (int, float)}


def _audio(given: Json) -> list[it.Part]:
    fields = _flat(given, "input_audio", "audio_url", "audio", "source")
    data = _string(fields, "audio_url", "url", "data", "base64", "audio")
    if data is None:
        raise _no_data(fields)
    format = _string(fields, "format") or "wav"
    return [
        it.InputAudio(_data_url(fields, data, f"audio/{'mpeg' if format == 'mp3' else format}"))
    ]


def _video(given: Json) -> list[it.Part]:
    fields = _flat(given, "input_video", "video_url", "video", "source")
    data = _string(fields, "video_url", "url", "data", "base64", "video")
    if data is None:
        raise _no_data(fields)
    url = _data_url(fields, data, f"video/{_string(fields, 'format') or 'mp4'}")
    return [it.InputVideo(url, _options(fields))]


def _embeds(given: Json) -> list[it.Part]:
    fields = _flat(given, "part")  # as we list it
    kind = next((key for key in _EMBEDS if key == fields.get("type") or key in fields), None)
    part = {key: fields[key] for key in (kind, "data", "uuid") if key and key in fields}
    if not (kind and part):
        raise _no_data(fields)
    return [it.InputEmbeds({"type": kind, **part})]


def _file(given: Json) -> list[it.Part]:
    fields = _flat(given, "file", "source", "resource")
    name = _string(fields, "filename", "title", "uri")
    context = _string(fields, "context")
    parts: list[it.Part] = [it.InputText(context)] if context else []
    text = fields.get("data" if fields.get("type") == "text" else "text")
    if type(text) is str:
        return [it.InputText("\n".join(filter(None, (name, context, text))))]
    if fields.get("content") is not None:
        return [*read_parts(name), *parts, *_inner(fields["content"])]
    data = _string(fields, "file_data", "data", "base64", "blob")
    url = _data_url(fields, data, "") if data else _string(fields, "file_url", "url")
    if url is None:
        return [*parts, _stored(fields, name)]
    if url.startswith("data:image/") and not url.startswith("data:image/svg"):
        return [*parts, it.InputImage(url)]
    if url.startswith(("data:audio/", "data:video/")):
        return [*parts, it.InputAudio(url) if url.startswith("data:a") else it.InputVideo(url)]
    return [*parts, it.InputFile(url, name)]


def _search_result(given: Json) -> list[it.Part]:
    heading = "\n".join(filter(None, (_string(given, "title"), _string(given, "source"))))
    return [it.InputText(heading), *_inner(given.get("content"))]


def _inner(content: Any) -> list[it.Part]:
    """What a document holds. It cannot hold another, so no nesting is deep."""
    parts: list[it.Part] = []
    for given in as_list(content):
        nests = type(given) is dict and ("content" in _flat(given, "file", "source", "resource"))
        parts += read_part(as_json(given) if nests else given)
    return parts


def _refusal(given: Json) -> list[it.Part]:
    return [it.Refusal(as_text(given.get("refusal")))]


def _tool_reference(given: Json) -> list[it.Part]:
    return [it.InputText(f"The tool {_string(given, 'tool_name', 'name')} can be called.")]


def _container_upload(given: Json) -> list[it.Part]:
    """The description of the tool that runs code says where the file is."""
    return [it.InputText(f"[Attached, for code to read: {_string(given, 'file_id')}]")]


_TEXTS = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})
_EMBEDS = ("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds")
_READERS: dict[str, Callable[[Json], list[it.Part]]] = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), _image),
    **dict.fromkeys(("file", "input_file", "document", "resource"), _file),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), _audio),
    **dict.fromkeys(("video", "video_url", "input_video"), _video),
    **dict.fromkeys((*_EMBEDS, "input_embeds"), _embeds),
    "search_result": _search_result,
    "refusal": _refusal,
    "tool_reference": _tool_reference,
    "container_upload": _container_upload,
}
_UNREAD = {"encrypted_content": "only another vendor can read it"}
_KNOWN = {*_TEXTS, *_READERS, *_UNREAD}
