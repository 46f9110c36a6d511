"""What the routes of vector stores take and give."""

from __future__ import annotations

from typing import Annotated, Generic, Literal, TypedDict, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, json

from orchestrator.core.problems import Problem
from orchestrator.files.chunks import Chunking
from orchestrator.files.filters import Attributes, Filter
from orchestrator.files.options import Ranking, ResultCount
from orchestrator.files.own_files import MOST_AT_ONCE
from orchestrator.files.rows import AnyRow, FilePaging
from orchestrator.files.stores import Addition, FileCounts, has_expired
from orchestrator.intake.bounds import Metadata

T = TypeVar("T")
FileStatus = Literal["in_progress", "completed", "failed", "cancelled"]
Text = Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00]*$")]
_BATCH = Meta(max_length=MOST_AT_ONCE)


class Sizes(Struct):
    max_chunk_size_tokens: Annotated[int, Meta(ge=100, le=4096)]
    chunk_overlap_tokens: Annotated[int, Meta(ge=0)]


class AutoChunking(Struct, tag_field="type", tag="auto"):
    pass


class StaticChunking(Struct, tag_field="type", tag="static"):
    static: Sizes


Strategy = AutoChunking | StaticChunking | None


class StoreExpiry(Struct):
    days: Annotated[int, Meta(ge=1, le=365)]
    anchor: Literal["last_active_at"] = "last_active_at"


class NewStoreFile(Struct):
    file_id: str
    attributes: Attributes | None = None
    chunking_strategy: Strategy = None

    def addition(self) -> Addition:
        chunking = Chunking()
        if isinstance(self.chunking_strategy, StaticChunking):
            sizes = self.chunking_strategy.static
            chunking = Chunking(sizes.max_chunk_size_tokens, sizes.chunk_overlap_tokens)
        if chunking.overlap > chunking.tokens // 2:
            why = "chunk_overlap_tokens may be at most half of max_chunk_size_tokens."
            raise Problem(why, param="chunking_strategy.static.chunk_overlap_tokens")
        return Addition(self.file_id, self.attributes or {}, chunking)


class NewStore(Struct):
    name: Text | None = None
    description: Text | None = None
    file_ids: Annotated[list[str], _BATCH] | None = None
    chunking_strategy: Strategy = None
    metadata: Metadata | None = None
    expires_after: StoreExpiry | None = None
    user: str | None = None


class StoreUpdate(Struct):
    name: Text | UnsetType | None = UNSET
    metadata: Metadata | UnsetType | None = UNSET
    expires_after: StoreExpiry | UnsetType | None = UNSET


class StoreFileUpdate(Struct):
    attributes: Attributes | None


class NewBatch(Struct):
    file_ids: Annotated[list[str], _BATCH] | None = None
    files: Annotated[list[NewStoreFile], _BATCH] | None = None
    attributes: Attributes | None = None
    chunking_strategy: Strategy = None


class StoreSearch(Struct):
    query: str | list[str]
    filters: Filter | None = None
    max_num_results: ResultCount | None = None
    ranking_options: Ranking | None = None
    rewrite_query: bool | None = None  # a question is always reduced to its terms


class StorePaging(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None

    def page(self) -> FilePaging:
        return FilePaging(self.limit, self.order, self.after or None, self.before or None)


class StoreFilePaging(StorePaging):
    filter: FileStatus | None = None


class ObjectList(TypedDict, Generic[T]):
    object: Literal["list"]
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


class StoreObject(TypedDict):
    id: str
    object: Literal["vector_store"]
    name: str
    description: str | None
    metadata: dict[str, str]
    status: Literal["in_progress", "completed", "expired"]
    file_counts: dict[str, int]
    usage_bytes: int
    created_at: int
    last_active_at: int
    expires_after: StoreExpiry | None
    expires_at: int | None


class LastError(TypedDict):
    code: Literal["server_error", "unsupported_file", "invalid_file"]
    message: str


class StoreFileObject(TypedDict):
    id: str
    object: Literal["vector_store.file"]
    vector_store_id: str
    status: FileStatus
    progress: int  # percent
    last_error: LastError | None
    attributes: Attributes
    chunking_strategy: StaticChunking
    usage_bytes: int
    created_at: int


class BatchObject(TypedDict):
    id: str
    object: Literal["vector_store.files_batch"]
    vector_store_id: str
    status: FileStatus
    file_counts: dict[str, int]
    created_at: int


class FileText(TypedDict):
    type: Literal["text"]
    text: str


class FileContent(TypedDict):
    object: Literal["vector_store.file_content.page"]
    data: list[FileText]
    has_more: bool
    next_page: None


class SearchHit(TypedDict):
    file_id: str
    filename: str
    score: float
    attributes: Attributes
    content: list[FileText]


class SearchHits(TypedDict):
    object: Literal["vector_store.search_results.page"]
    search_query: list[str]
    data: list[SearchHit]
    has_more: bool
    next_page: None


class StoreDeleted(TypedDict):
    id: str
    object: Literal["vector_store.deleted", "vector_store.file.deleted"]
    deleted: bool


def _counts(tally: FileCounts) -> dict[str, int]:
    statuses = ("in_progress", "completed", "failed", "cancelled")
    return {status: tally.files[status] for status in statuses} | {"total": tally.files.total()}


def store_object(store: AnyRow, tally: FileCounts) -> StoreObject:
    shown = StoreObject(
        id=store.id,
        object="vector_store",
        name=store.name,
        description=store.description,
        metadata=json.decode(store.metadata),
        status="in_progress" if tally.files["in_progress"] else "completed",
        file_counts=_counts(tally),
        usage_bytes=tally.text_bytes,
        created_at=store.created_at // 1000,
        last_active_at=store.last_active_at // 1000,
        expires_after=store.idle_days and StoreExpiry(store.idle_days),
        expires_at=store.expires_at and store.expires_at // 1000,
    )
    if has_expired(store):
        shown["status"] = "expired"
    return shown


def file_object(file: AnyRow) -> StoreFileObject:
    return StoreFileObject(
        id=file.file_id,
        object="vector_store.file",
        vector_store_id=file.store_id,
        status=file.status,
        progress=file.progress,
        last_error=file.error and LastError(code=file.error_code, message=file.error),
        attributes=json.decode(file.attributes),
        chunking_strategy=StaticChunking(Sizes(file.chunk_tokens, file.overlap_tokens)),
        usage_bytes=file.text_bytes,
        created_at=file.created_at // 1000,
    )


def batch_object(batch: AnyRow, tally: FileCounts) -> BatchObject:
    status: FileStatus = "completed"
    if batch.cancelled:
        status = "cancelled"
    elif tally.files["in_progress"]:
        status = "in_progress"
    elif tally.files["failed"] and not tally.files["completed"]:
        status = "failed"
    return BatchObject(
        id=batch.id,
        object="vector_store.files_batch",
        vector_store_id=batch.store_id,
        status=status,
        file_counts=_counts(tally),
        created_at=batch.created_at // 1000,
    )
