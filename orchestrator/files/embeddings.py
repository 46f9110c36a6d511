"""Getting vectors from the operator's embeddings server, and scanning a store's for the nearest.

The scan is exact, so a filter loses nothing and the database needs no extension.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import httpx2
import msgspec
import numpy
from numpy.typing import NDArray
from sqlalchemy import select

from orchestrator.core.problems import Problem
from orchestrator.files.chunks import PLACE_BITS
from orchestrator.files.rows import AnyRow
from orchestrator.log.database import Database
from orchestrator.log.file_tables import file_vectors, store_files
from orchestrator.memory.large_work import aside
from orchestrator.safety.addresses import is_on_loopback
from orchestrator.settings import FileSearchSettings

Vectors = NDArray[numpy.float32]

_SECONDS = 120
_SHORTEST_PIECE = 64  # characters. A refusal of less is not for its length
_MAY_BE_TOO_LONG = (400, 413, 422, 500)  # llama.cpp answers 500
_ROWS_AT_ONCE = 256
_MEASURED_AT_ONCE = 256  # vectors, which then fit the processor's cache
_MOST_NAMED = 500  # files in a query
_ENOUGH_FOR_A_FLOOR = 10


class _Embedding(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Model(msgspec.Struct):
    id: str


class _Embeddings(msgspec.Struct):
    data: list[_Embedding]


class _Models(msgspec.Struct):
    data: list[_Model]


class _Refused(Problem):
    """Perhaps because a text is longer than the model's context."""


def _failure(why: str, kind: type[Problem] = Problem) -> Problem:
    message = f"The embeddings server of [file_search] {why}."
    return kind(message, status=503, code="embeddings_unavailable", retry_after=1)


class Embedder:
    def __init__(self, settings: FileSearchSettings) -> None:
        assert settings.embeddings
        url = settings.embeddings.rstrip("/").removesuffix("/embeddings")
        key = settings.embeddings_api_key
        self._model = settings.embeddings_model
        self._longest = 2**20  # characters in one text. It falls as the server refuses them
        self._client = httpx2.AsyncClient(
            base_url=url if httpx2.URL(url).path.strip("/") else f"{url}/v1",
            headers={"authorization": f"Bearer {key.get_secret_value()}"} if key else None,
            timeout=httpx2.Timeout(_SECONDS, connect=10),
            trust_env=not is_on_loopback(url),
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def model(self) -> str:
        """Asked each time, since another model's vectors would not match the stored ones."""
        if self._model:
            return self._model
        try:
            models = msgspec.json.decode(await self._request("models"), type=_Models).data
        except msgspec.DecodeError:
            models = []
        if len(models) != 1:
            raise _failure(f"lists {len(models)} models. Set embeddings_model")
        return models[0].id

    async def embed(self, model: str, texts: Sequence[str]) -> Vectors:
        """A text that is too long for the model gets the mean of its pieces' vectors."""
        longest = self._longest
        while True:
            divided = [_pieces(text, longest) for text in texts]
            flat = [piece for pieces in divided for piece in pieces]
            try:
                vectors = await self._embed_whole(model, flat)
                break
            except _Refused:
                longest = max(map(len, flat)) * 2 // 3
                if longest < _SHORTEST_PIECE:
                    raise
        self._longest = longest
        starts = numpy.cumsum([0, *map(len, divided[:-1])])
        return _unit(numpy.add.reduceat(_unit(vectors), starts))

    async def _embed_whole(self, model: str, texts: list[str]) -> Vectors:
        found: list[_Embedding] = []
        try:
            for start in range(0, len(texts), 32):  # some servers take no more
                body = {"model": model, "input": texts[start : start + 32]}
                reply = msgspec.json.decode(
                    await self._request("embeddings", body), type=_Embeddings
                )
                found += sorted(reply.data, key=lambda each: each.index)
            vectors = numpy.array([each.embedding for each in found], numpy.float32)
            if len(found) == len(texts) and vectors.size:
                return vectors
        except (msgspec.DecodeError, ValueError):
            pass
        raise _failure("did not answer with a vector for each text")

    async def _request(self, path: str, body: object = None) -> bytes:
        try:
            reply = await self._client.request("POST" if body else "GET", path, json=body)
        except httpx2.HTTPError as error:
            raise _failure(f"could not be reached ({type(error).__name__})") from None
        if reply.status_code != 200:
            kind = _Refused if reply.status_code in _MAY_BE_TOO_LONG else Problem
            raise _failure(f"answered {reply.status_code} at /{path}", kind)
        return reply.content


def _pieces(text: str, longest: int) -> list[str]:
    size = -(-len(text) // -(-len(text) // longest))  # so that they are of about one length
    return [text[start : start + size] for start in range(0, len(text), size)]


def _unit(vectors: Vectors) -> Vectors:
    lengths = numpy.linalg.norm(vectors, axis=1, keepdims=True)
    unit: Vectors = vectors / numpy.maximum(lengths, 1e-12)
    return unit


def packed(vectors: Vectors) -> bytes:
    """Only directions matter, so each is scaled to fill its bytes."""
    largest = numpy.maximum(abs(vectors).max(axis=1, keepdims=True), 1e-12)
    return bytes(numpy.rint(vectors / largest * 127).astype(numpy.int8).tobytes())


class Nearness:
    """How near each chunk is to one question, from 0 to 1."""

    def __init__(self, numbers: NDArray[numpy.int64], cosines: Vectors) -> None:
        # Some models give even unrelated texts 0.7, so the store's far end counts as 0.
        enough = len(cosines) >= _ENOUGH_FOR_A_FLOOR
        floor = float(numpy.quantile(cosines, 0.1)) if enough else 0
        self._numbers = numbers
        self._values = numpy.clip((cosines - floor) / max(1 - floor, 1e-6), 0, 1)

    def nearest(self, count: int) -> list[int]:
        return list(map(int, self._numbers[numpy.argsort(-self._values)[:count]]))

    def of(self, number: int) -> float | None:
        """None for a chunk that has no vector yet."""
        at = int(numpy.searchsorted(self._numbers, number))
        is_there = at < len(self._numbers) and self._numbers[at] == number
        return float(self._values[at]) if is_there else None


async def scan(
    database: Database, store_id: str, model: str, files: Collection[int] | None, questions: Vectors
) -> list[Nearness]:
    """`files` are those that a filter has chosen."""
    numbers = [numpy.zeros(0, numpy.int64)]
    cosines = [numpy.zeros((0, len(questions)), numpy.float32)]
    width = questions.shape[1]

    def measure(rows: Sequence[AnyRow]) -> None:
        places: list[int] = []
        pieces = []
        for first, dimensions, data in rows:
            if dimensions != width:
                raise _failure("has changed its model but not its name. Add the files again")
            if files is None or first >> PLACE_BITS in files:
                places += range(first, first + len(data) // width)
                pieces.append(data)
        numbers.append(numpy.array(places, numpy.int64))
        vectors = numpy.frombuffer(b"".join(pieces), numpy.int8).reshape(-1, width)
        for start in range(0, len(vectors), _MEASURED_AT_ONCE):
            some = vectors[start : start + _MEASURED_AT_ONCE].astype(numpy.float32)
            cosines.append(_unit(some) @ questions.T)

    file = store_files.c
    first = file.number * (1 << PLACE_BITS)
    key = file_vectors.c.number
    query = select(file_vectors).join(store_files, key.between(first, first + file.chunks - 1))
    query = query.where(file.store_id == store_id, file.embedded_by == model)
    if files is not None and len(files) <= _MOST_NAMED:
        query = query.where(file.number.in_(list(files)))
    query = query.order_by(file.number, key).limit(_ROWS_AT_ONCE)
    after = 0
    while True:
        rest = query.where(file.number >= after >> PLACE_BITS, key > after)
        rows = await database.run_planned(rest)
        await aside(partial(measure, rows))
        if len(rows) < _ROWS_AT_ONCE:
            break
        after = rows[-1].number
    all_numbers = numpy.concatenate(numbers)
    return [Nearness(all_numbers, column) for column in numpy.concatenate(cosines).T]
