"""/v1/containers: the files of the code interpreter."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.datastructures import UploadFile
from starlette.types import ASGIApp

from orchestrator import clock
from orchestrator.api.body import unsupported
from orchestrator.api.endpoint import Endpoint, Exchange, json_reply
from orchestrator.api.files.uploads import (
    content_reply,
    count_request,
    page_object,
    read_form,
)
from orchestrator.calls.hosted.code.options import check_network, memory_for
from orchestrator.core.containers import FOLDER, STORED_MINUTES
from orchestrator.core.problems import Problem, not_found
from orchestrator.files.containers import (
    MOST_FILES,
    Container,
    ContainerFile,
    as_inputs,
    new_container,
    path_for,
)
from orchestrator.files.rows import FilePaging
from orchestrator.intake.conversion import convert

Name = Annotated[str, Meta(max_length=256, pattern="^[^\0]*$")]


class ContainerExpiry(Struct):
    minutes: Annotated[int, Meta(ge=1, le=365 * 24 * 60)]
    anchor: Literal["last_active_at"] = "last_active_at"


class NewContainer(Struct):
    name: Name
    file_ids: Annotated[list[str], Meta(max_length=MOST_FILES)] | None = None
    expires_after: ContainerExpiry | None = None
    memory_limit: Literal["1g", "4g", "16g", "64g"] | None = None
    network_policy: dict[str, Any] | None = None
    skills: list[Any] | None = None
    user: str | None = None


class NewContainerFile(Struct):
    """As JSON. A multipart form has `file` in its place."""

    file_id: str


class ContainerQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    name: str | None = None


class ContainerObject(TypedDict):
    id: str
    object: Literal["container"]
    name: str
    status: Literal["running"]
    created_at: int
    last_active_at: int
    expires_after: ContainerExpiry
    memory_limit: str | None


class ContainerFileObject(TypedDict):
    id: str
    object: Literal["container.file"]
    container_id: str
    path: str
    bytes: int
    created_at: int
    source: Literal["user", "assistant"]


class ContainerPage(TypedDict):
    object: Literal["list"]
    data: list[ContainerObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ContainerFilePage(TypedDict):
    object: Literal["list"]
    data: list[ContainerFileObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ContainerDeleted(TypedDict):
    id: str
    object: Literal["container.deleted", "container.file.deleted"]
    deleted: bool


def _object(container: Container) -> ContainerObject:
    return ContainerObject(
        id=container.id,
        object="container",
        name="auto" if container.name is None else container.name,
        status="running",
        created_at=container.created_at // 1000,
        last_active_at=container.last_active_at // 1000,
        expires_after=ContainerExpiry(container.idle_minutes),
        memory_limit=container.memory_limit,
    )


def _file_object(container: Container, each: ContainerFile) -> ContainerFileObject:
    return ContainerFileObject(
        id=each.file.id,
        object="container.file",
        container_id=container.id,
        path=f"{FOLDER}/{each.path}",
        bytes=each.file.size,
        created_at=each.file.created_at // 1000,
        source=each.source,
    )


async def _named(exchange: Exchange) -> Container:
    return await exchange.services.files.containers.get(exchange.path("id"), exchange.caller)


async def _named_file(exchange: Exchange) -> tuple[Container, ContainerFile]:
    container = await _named(exchange)
    file_id = exchange.path("file_id")
    found, _ = await exchange.services.files.containers.files(container.id, FilePaging(), [file_id])
    if not found:
        raise not_found("file", file_id[:100])
    return container, found[0]


async def create_container(exchange: Exchange) -> ASGIApp:
    """Make a container, whose files any response that names it can use."""
    services = exchange.services
    asked = convert(await exchange.body(), NewContainer)
    exchange.caller = exchange.caller.claiming(asked.user)
    if asked.skills:
        raise unsupported("skills", "Put their instructions in the request.")
    check_network(asked.network_policy, "network_policy")
    memory_for(asked.memory_limit, services.settings.code_interpreter, "memory_limit")
    await count_request(exchange)
    file_ids = dict.fromkeys(asked.file_ids or ())
    found = await services.files.uploads.get_all(file_ids, exchange.caller, "file_ids")
    minutes = asked.expires_after.minutes if asked.expires_after else STORED_MINUTES
    container_id = clock.new_id("cntr", clock.now())
    container = new_container(
        container_id, exchange.caller, minutes, asked.name, asked.memory_limit
    )
    await services.files.containers.create(container)
    await services.files.containers.add(container.id, as_inputs([found[key] for key in file_ids]))
    return json_reply(_object(container))


async def list_containers(exchange: Exchange) -> ASGIApp:
    """List containers."""
    query = exchange.query(ContainerQuery)
    page = FilePaging(query.limit, query.order, query.after)
    containers = exchange.services.files.containers
    found, has_more = await containers.page(exchange.caller, page, query.name)
    return json_reply(page_object(list(map(_object, found)), has_more))


async def retrieve_container(exchange: Exchange) -> ASGIApp:
    """Read a container."""
    return json_reply(_object(await _named(exchange)))


async def delete_container(exchange: Exchange) -> ASGIApp:
    """Erase a container, with its variables and the files that were put or written in it."""
    container = await _named(exchange)
    await exchange.services.files.removal.delete_container(container.id)
    return json_reply(ContainerDeleted(id=container.id, object="container.deleted", deleted=True))


async def add_container_file(exchange: Exchange) -> ASGIApp:
    """Put a stored file in a container, or upload one there as multipart/form-data."""
    library = exchange.services.files
    container = await _named(exchange)
    await count_request(exchange)
    if exchange.http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        fields = await read_form(exchange)
    else:
        fields = await exchange.body()
    sent = fields.get("file")
    if sent is not None and "file_id" in fields:
        raise Problem("Send either file or file_id.", param="file_id")
    if isinstance(sent, UploadFile):
        owner = replace(exchange.caller, user=container.owner)
        with sent.file:
            data = sent.file.read()
        file = await library.uploads.save(
            owner, sent.filename or "", data, media_type=sent.content_type
        )
    else:
        file_id = convert(fields, NewContainerFile).file_id
        file = await library.uploads.get(file_id, exchange.caller, "file_id")
    added = ContainerFile(path_for(file), "user", isinstance(sent, UploadFile), file)
    await library.containers.add(container.id, [added])
    await library.containers.touch(container, container.idle_minutes)
    return json_reply(_file_object(container, added))


async def list_container_files(exchange: Exchange) -> ASGIApp:
    """List a container's files. One that code has written again is there in each version."""
    container = await _named(exchange)
    query = exchange.query(ContainerQuery)
    page = FilePaging(query.limit, query.order, query.after)
    found, has_more = await exchange.services.files.containers.files(container.id, page)
    return json_reply(page_object([_file_object(container, each) for each in found], has_more))


async def retrieve_container_file(exchange: Exchange) -> ASGIApp:
    """Read what is known of a container's file."""
    return json_reply(_file_object(*await _named_file(exchange)))


async def download_container_file(exchange: Exchange) -> ASGIApp:
    """Read the bytes of a container's file."""
    _, found = await _named_file(exchange)
    return await content_reply(exchange, found.file)


async def delete_container_file(exchange: Exchange) -> ASGIApp:
    """Take a file out of a container. One that was uploaded or written there is erased."""
    library = exchange.services.files
    container, found = await _named_file(exchange)
    file_id = found.file.id
    if found.is_own:
        await library.removal.delete_file(file_id)
    else:
        await library.containers.take_out(container.id, file_id)
    return json_reply(ContainerDeleted(id=file_id, object="container.file.deleted", deleted=True))


_ALL = "/v1/containers"
_ONE = f"{_ALL}/{{id}}"
_FILES = f"{_ONE}/files"
_FILE = f"{_FILES}/{{file_id}}"
ENDPOINTS = [
    Endpoint(
        "POST", _ALL, create_container, body=NewContainer, reply=ContainerObject, metered=True
    ),
    Endpoint("GET", _ALL, list_containers, query=ContainerQuery, reply=ContainerPage),
    Endpoint("GET", _ONE, retrieve_container, reply=ContainerObject),
    Endpoint("DELETE", _ONE, delete_container, reply=ContainerDeleted, urgent=True),
    Endpoint(
        "POST",
        _FILES,
        add_container_file,
        body=NewContainerFile,
        reply=ContainerFileObject,
        metered=True,
    ),
    Endpoint("GET", _FILES, list_container_files, query=ContainerQuery, reply=ContainerFilePage),
    Endpoint("GET", _FILE, retrieve_container_file, reply=ContainerFileObject),
    Endpoint("DELETE", _FILE, delete_container_file, reply=ContainerDeleted, urgent=True),
    Endpoint("GET", f"{_FILE}/content", download_container_file),
]
