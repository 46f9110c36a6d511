"""/v1/vector_stores."""

from __future__ import annotations

from typing import Any

from msgspec import UNSET, json
from starlette.responses import Response
from starlette.types import ASGIApp

from orchestrator.api.endpoint import Endpoint, Exchange, encode, json_reply
from orchestrator.api.files import shapes
from orchestrator.api.files.uploads import count_request, page_object
from orchestrator.core.problems import Problem
from orchestrator.files.options import options_of
from orchestrator.files.rows import AnyRow
from orchestrator.intake.conversion import convert
from orchestrator.memory.budget import reserve

_STORE = "/v1/vector_stores/{id}"
_FILE = f"{_STORE}/files/{{file}}"
_BATCH = f"{_STORE}/file_batches/{{batch}}"
_FILE_MS = 200  # about how long a file takes to read
_BYTES_A_MS = 500


def _polled(value: object, expected_ms: int) -> Response:
    """OpenAI's client keeps to the first pause that it is told, so it must suit the whole wait."""
    pause = min(max(expected_ms // 4, 50), 2000)
    return Response(encode(value), 200, {"openai-poll-after-ms": str(pause)}, "application/json")


async def _store(exchange: Exchange) -> AnyRow:
    return await exchange.services.files.stores.get(exchange.path("id"), exchange.caller)


async def _file(exchange: Exchange) -> AnyRow:
    return await exchange.services.files.stores.file(await _store(exchange), exchange.path("file"))


async def _batch(exchange: Exchange) -> AnyRow:
    store = await _store(exchange)
    return await exchange.services.files.stores.batch(store, exchange.path("batch"))


async def _store_reply(exchange: Exchange, store: AnyRow) -> ASGIApp:
    [tally] = await exchange.services.files.stores.tallies([store.id])
    return _polled(shapes.store_object(store, tally), tally.files["in_progress"] * _FILE_MS)


async def _batch_reply(exchange: Exchange, batch: AnyRow) -> ASGIApp:
    [tally] = await exchange.services.files.stores.tallies([batch.store_id], batch.id)
    return _polled(shapes.batch_object(batch, tally), tally.files["in_progress"] * _FILE_MS)


def _file_reply(file: AnyRow) -> ASGIApp:
    return _polled(shapes.file_object(file), file.size // _BYTES_A_MS)


async def create_store(exchange: Exchange) -> ASGIApp:
    """Create a vector store."""
    body = convert(await exchange.body_if_any(), shapes.NewStore)
    exchange.caller = exchange.caller.claiming(body.user)
    await count_request(exchange)
    files = [
        shapes.NewStoreFile(each, None, body.chunking_strategy) for each in body.file_ids or ()
    ]
    store = await exchange.services.files.stores.create(
        exchange.caller,
        [file.addition() for file in files],
        name=body.name or "",
        description=body.description,
        metadata=body.metadata or {},
        idle_days=body.expires_after.days if body.expires_after else None,
    )
    return await _store_reply(exchange, store)


async def list_stores(exchange: Exchange) -> ASGIApp:
    """List vector stores."""
    stores = exchange.services.files.stores
    found, has_more = await stores.page(exchange.caller, exchange.query(shapes.StorePaging).page())
    tallies = await stores.tallies([store.id for store in found])
    return json_reply(page_object(list(map(shapes.store_object, found, tallies)), has_more))


async def retrieve_store(exchange: Exchange) -> ASGIApp:
    """Read a vector store."""
    return await _store_reply(exchange, await _store(exchange))


async def update_store(exchange: Exchange) -> ASGIApp:
    """Change a vector store's name, metadata or expiry."""
    body = convert(await exchange.body(), shapes.StoreUpdate)
    changes: dict[str, Any] = {}
    if body.name is not UNSET:
        changes["name"] = body.name or ""
    if body.metadata is not UNSET:
        changes["metadata"] = json.encode(body.metadata or {}).decode()
    if body.expires_after is not UNSET:
        changes["idle_days"] = body.expires_after and body.expires_after.days
    changed = await exchange.services.files.stores.change(await _store(exchange), changes)
    return await _store_reply(exchange, changed)


async def delete_store(exchange: Exchange) -> ASGIApp:
    """Erase a vector store. Its files stay."""
    store = await _store(exchange)
    await exchange.services.files.removal.delete_store(store.id)
    return json_reply(shapes.StoreDeleted(id=store.id, object="vector_store.deleted", deleted=True))


async def search_store(exchange: Exchange) -> ASGIApp:
    """Find the chunks that best match a query."""
    body = convert(await exchange.body(), shapes.StoreSearch)
    options = options_of(body.max_num_results, body.filters, body.ranking_options)
    queries = [body.query] if isinstance(body.query, str) else body.query
    await count_request(exchange)
    search = exchange.services.files.search
    found = await search.run([exchange.path("id")], exchange.caller, queries, options)
    hits = [
        shapes.SearchHit(
            file_id=hit.file_id,
            filename=hit.filename,
            score=hit.score,
            attributes=hit.attributes,
            content=[{"type": "text", "text": hit.text}],
        )
        for hit in found.hits
    ]
    return json_reply(
        shapes.SearchHits(
            object="vector_store.search_results.page",
            search_query=queries,
            data=hits,
            has_more=False,
            next_page=None,
        )
    )


async def add_file(exchange: Exchange) -> ASGIApp:
    """Add a file to a vector store. It is read in the background."""
    addition = convert(await exchange.body(), shapes.NewStoreFile).addition()
    store = await _store(exchange)
    await count_request(exchange)
    stores = exchange.services.files.stores
    await stores.add(store, exchange.caller, [addition])
    return _file_reply(await stores.file(store, addition.file_id))


async def list_files(exchange: Exchange) -> ASGIApp:
    """List the files of a vector store, or of one of its batches."""
    query = exchange.query(shapes.StoreFilePaging)
    batch_id = (await _batch(exchange)).id if "batch" in exchange.http.path_params else None
    stores = exchange.services.files.stores
    found, more = await stores.files(await _store(exchange), query.page(), query.filter, batch_id)
    return json_reply(page_object(list(map(shapes.file_object, found)), more))


async def retrieve_file(exchange: Exchange) -> ASGIApp:
    """Learn how far a file has been read."""
    return _file_reply(await _file(exchange))


async def update_file(exchange: Exchange) -> ASGIApp:
    """Replace a file's attributes."""
    attributes = convert(await exchange.body(), shapes.StoreFileUpdate).attributes or {}
    stores = exchange.services.files.stores
    store = await _store(exchange)
    return _file_reply(await stores.set_attributes(store, exchange.path("file"), attributes))


async def remove_file(exchange: Exchange) -> ASGIApp:
    """Take a file out of a vector store. The file stays."""
    file = await _file(exchange)
    await exchange.services.files.removal.take_out(file.number)
    gone = shapes.StoreDeleted(id=file.file_id, object="vector_store.file.deleted", deleted=True)
    return json_reply(gone)


async def file_content(exchange: Exchange) -> ASGIApp:
    """Read the text that was taken from a file."""
    file = await _file(exchange)
    if file.status != "completed":
        why = f"The file has no text, since its status is {file.status}. {file.error or ''}"
        raise Problem(why.strip(), status=409, code="file_not_read", should_retry=False)
    reserve(6 * file.text_bytes)
    text = "".join([piece async for piece in exchange.services.files.stores.text_of(file)])
    return json_reply(
        shapes.FileContent(
            object="vector_store.file_content.page",
            data=[{"type": "text", "text": text}],
            has_more=False,
            next_page=None,
        )
    )


async def create_batch(exchange: Exchange) -> ASGIApp:
    """Add several files to a vector store."""
    body = convert(await exchange.body(), shapes.NewBatch)
    if bool(body.file_ids) == bool(body.files):
        raise Problem("Give either file_ids or files, with one file at least.", param="file_ids")
    files = body.files or list(map(shapes.NewStoreFile, body.file_ids or ()))
    for file in files:
        file.attributes = body.attributes if file.attributes is None else file.attributes
        file.chunking_strategy = file.chunking_strategy or body.chunking_strategy
    store = await _store(exchange)
    await count_request(exchange)
    stores = exchange.services.files.stores
    additions = [file.addition() for file in files]
    batch_id = await stores.add(store, exchange.caller, additions, batch=True)
    return await _batch_reply(exchange, await stores.batch(store, batch_id or ""))


async def retrieve_batch(exchange: Exchange) -> ASGIApp:
    """Learn how far a batch has been read."""
    return await _batch_reply(exchange, await _batch(exchange))


async def cancel_batch(exchange: Exchange) -> ASGIApp:
    """Stop reading a batch's files."""
    await exchange.services.files.stores.cancel(await _batch(exchange))
    return await retrieve_batch(exchange)


_FILE_LIST = shapes.ObjectList[shapes.StoreFileObject]
ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/vector_stores",
        create_store,
        shapes.NewStore,
        reply=shapes.StoreObject,
        metered=True,
    ),
    Endpoint(
        "GET",
        "/v1/vector_stores",
        list_stores,
        query=shapes.StorePaging,
        reply=shapes.ObjectList[shapes.StoreObject],
    ),
    Endpoint("GET", _STORE, retrieve_store, reply=shapes.StoreObject),
    Endpoint("POST", _STORE, update_store, shapes.StoreUpdate, reply=shapes.StoreObject),
    Endpoint("DELETE", _STORE, delete_store, reply=shapes.StoreDeleted, urgent=True),
    Endpoint(
        "POST",
        f"{_STORE}/search",
        search_store,
        shapes.StoreSearch,
        reply=shapes.SearchHits,
        metered=True,
    ),
    Endpoint(
        "POST",
        f"{_STORE}/files",
        add_file,
        shapes.NewStoreFile,
        reply=shapes.StoreFileObject,
        metered=True,
    ),
    Endpoint("GET", f"{_STORE}/files", list_files, query=shapes.StoreFilePaging, reply=_FILE_LIST),
    Endpoint("GET", _FILE, retrieve_file, reply=shapes.StoreFileObject),
    Endpoint("POST", _FILE, update_file, shapes.StoreFileUpdate, reply=shapes.StoreFileObject),
    Endpoint("DELETE", _FILE, remove_file, reply=shapes.StoreDeleted, urgent=True),
    Endpoint("GET", f"{_FILE}/content", file_content, reply=shapes.FileContent),
    Endpoint(
        "POST",
        f"{_STORE}/file_batches",
        create_batch,
        shapes.NewBatch,
        reply=shapes.BatchObject,
        metered=True,
    ),
    Endpoint("GET", _BATCH, retrieve_batch, reply=shapes.BatchObject),
    Endpoint("POST", f"{_BATCH}/cancel", cancel_batch, reply=shapes.BatchObject),
    Endpoint("GET", f"{_BATCH}/files", list_files, query=shapes.StoreFilePaging, reply=_FILE_LIST),
]
