"""/v1/files. Anthropic's API has the same paths, and a header tells its clients apart."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypedDict
from urllib.parse import quote

import anyio
from msgspec import Meta, Struct, field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import ASGIApp

from orchestrator import clock
from orchestrator.api.body import read_body
from orchestrator.api.endpoint import Endpoint, Exchange, json_reply
from orchestrator.api.messages.errors import messages_error
from orchestrator.api.streaming import StreamedReply
from orchestrator.core.problems import Problem
from orchestrator.files.rows import FilePaging
from orchestrator.files.uploads import PART_BYTES, StoredFile
from orchestrator.intake.conversion import convert, missing
from orchestrator.memory.budget import reserve

Lifetime = Annotated[int, Meta(ge=1, le=365 * 86_400)]
Purpose = Literal["assistants", "batch", "evals", "fine-tune", "user_data", "vision"]
_LISTED_BYTES = 2048  # of memory, for each file of a list
_CURSOR = "page_"


class Upload(Struct):
    file: Annotated[bytes, Meta(extra_json_schema={"format": "binary"})] = b""
    purpose: Purpose = "user_data"
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Lifetime | None = field(default=None, name="expires_after[seconds]")
    expires_in_seconds: Lifetime | None = None
    user: str | None = None


class FileQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    purpose: str | None = None
    user: str | None = None
    page: str | None = None  # this and the rest are Anthropic's
    after_id: str | None = None
    before_id: str | None = None
    scope_id: str | None = None


class UserQuery(Struct):
    user: str


class FileObject(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]


class AnthropicFile(TypedDict):
    id: str
    type: Literal["file"]
    size_bytes: int
    created_at: str
    expires_at: str | None
    filename: str
    mime_type: str
    downloadable: bool


class FilePage(TypedDict):
    object: Literal["list"]
    data: list[FileObject]
    first_id: str | None
    last_id: str | None
    has_more: bool
    next_page: NotRequired[str | None]


class FileDeleted(TypedDict):
    id: str
    object: Literal["file"]
    type: Literal["file_deleted"]
    deleted: bool


class UserErased(TypedDict):
    files: int
    vector_stores: int


def _is_anthropics(exchange: Exchange) -> bool:
    return "anthropic-version" in exchange.http.headers


def _object(file: StoredFile, anthropics: bool) -> FileObject | AnthropicFile:
    if anthropics:
        return AnthropicFile(
            id=file.id,
            type="file",
            size_bytes=file.size,
            created_at=clock.iso(file.created_at),
            expires_at=clock.iso(file.expires_at) if file.expires_at else None,
            filename=file.filename,
            mime_type=file.media_type,
            downloadable=True,
        )
    return FileObject(
        id=file.id,
        object="file",
        bytes=file.size,
        created_at=file.created_at // 1000,
        expires_at=file.expires_at and file.expires_at // 1000,
        filename=file.filename,
        purpose=file.purpose,
        status="processed",
    )


async def count_request(exchange: Exchange) -> None:
    """Against the quota of requests."""
    (await exchange.services.quotas.admit(exchange.caller)).close()


async def _named(exchange: Exchange) -> StoredFile:
    return await exchange.services.files.uploads.get(exchange.path("id"), exchange.caller)


async def read_form(exchange: Exchange) -> dict[str, Any]:
    headers = exchange.http.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Problem("Send the file as multipart/form-data, in the field 'file'.", param="file")
    exchange.runtime.check_room(exchange.caller.tenant)
    body = await read_body(exchange.http, exchange.services.settings, exchange.share)
    reserve(3 * len(body))

    async def pieces() -> AsyncGenerator[bytes]:
        for start in range(0, len(body), PART_BYTES):
            yield bytes(body[start : start + PART_BYTES])
            await anyio.lowlevel.checkpoint()

    parser = MultiPartParser(headers, pieces(), max_files=1, max_fields=16)
    parser.spool_max_size = len(body) + 1  # nothing of it goes to disk
    try:
        return dict(await parser.parse())
    except (MultiPartException, ValueError) as error:
        raise Problem(f"The form cannot be read: {error}", param="file") from None


async def _read_upload(exchange: Exchange) -> tuple[Upload, UploadFile]:
    fields = await read_form(exchange)
    file = fields.pop("file", None)
    if file is None:
        raise missing("file")
    if isinstance(file, str):
        raise Problem("The field 'file' must be a file, with a filename.", param="file")
    return convert(fields, Upload, strict=False), file


async def upload_file(exchange: Exchange) -> ASGIApp:
    """Store a file."""
    form, sent = await _read_upload(exchange)
    exchange.caller = exchange.caller.claiming(form.user)
    await count_request(exchange)
    with sent.file:
        data = sent.file.read()
    file = await exchange.services.files.uploads.save(
        exchange.caller,
        sent.filename or "",
        data,
        purpose=form.purpose,
        media_type=sent.content_type,
        seconds=form.seconds or form.expires_in_seconds,
    )
    return json_reply(_object(file, _is_anthropics(exchange)))


async def list_files(exchange: Exchange) -> ASGIApp:
    """List files."""
    query = exchange.query(FileQuery)
    if query.scope_id:
        raise Problem("Files have no scope here.", code="unsupported_parameter", param="scope_id")
    anthropics = _is_anthropics(exchange)
    given = exchange.http.query_params.multi_items()
    ids = [each for key, value in given if key in ("ids", "ids[]") for each in value.split(",")]
    limit = query.limit or len(ids) or (20 if anthropics else 10_000)
    after = query.after or query.after_id or (query.page and query.page.removeprefix(_CURSOR))
    page = FilePaging(limit, query.order, after or None, query.before_id)
    found, has_more = await exchange.services.files.uploads.page(
        exchange.caller, page, purpose=query.purpose, user=query.user, ids=ids
    )
    reserve(len(found) * _LISTED_BYTES)
    listed = page_object([_object(file, anthropics) for file in found], has_more)
    if anthropics:
        listed["next_page"] = _CURSOR + found[-1].id if has_more else None
    return json_reply(listed)


def page_object(data: list[Any], has_more: bool) -> dict[str, Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }


async def retrieve_file(exchange: Exchange) -> ASGIApp:
    """Read what is known of a file."""
    return json_reply(_object(await _named(exchange), _is_anthropics(exchange)))


async def download_file(exchange: Exchange) -> ASGIApp:
    """Read a file's bytes."""
    return await content_reply(exchange, await _named(exchange))


async def content_reply(exchange: Exchange, file: StoredFile) -> ASGIApp:
    reserve(3 * min(file.size, PART_BYTES))
    parts = exchange.services.files.uploads.parts(file)
    # Never its own type: a browser would run an uploaded page as one of ours.
    headers = {
        "content-length": str(file.size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    return StreamedReply(parts, "application/octet-stream", await anext(parts, b""), headers)


async def delete_file(exchange: Exchange) -> ASGIApp:
    """Erase a file, and take it out of every vector store."""
    file = await _named(exchange)
    await exchange.services.files.removal.delete_file(file.id)
    return json_reply(FileDeleted(id=file.id, object="file", type="file_deleted", deleted=True))


async def erase_users_files(exchange: Exchange) -> ASGIApp:
    """Erase all of one user's files and vector stores."""
    user = exchange.query(UserQuery).user
    files, stores = await exchange.services.files.removal.erase_user(exchange.caller, user)
    return json_reply(UserErased(files=files, vector_stores=stores))


_endpoint = partial(Endpoint, anthropic_errors=messages_error)
ENDPOINTS = [
    _endpoint("POST", "/v1/files", upload_file, form=Upload, reply=FileObject, metered=True),
    _endpoint("GET", "/v1/files", list_files, query=FileQuery, reply=FilePage),
    _endpoint("DELETE", "/v1/files", erase_users_files, query=UserQuery, reply=UserErased),
    _endpoint("GET", "/v1/files/{id}", retrieve_file, reply=FileObject),
    _endpoint("DELETE", "/v1/files/{id}", delete_file, reply=FileDeleted, urgent=True),
    _endpoint("GET", "/v1/files/{id}/content", download_file),
]
