"""A generation that arrives over HTTP."""

from __future__ import annotations

from orchestrator.engine import Ending
from orchestrator.http_connection import HttpConnection, Silence
from orchestrator_adapters import failures
from orchestrator_adapters.completion_reader import CompletionReader, Output
from orchestrator_adapters.ollama_reader import OllamaReader

_BROKE = "The connection to the engine broke during the generation."


class HttpStream:
    def __init__(
        self, connection: HttpConnection, reader: CompletionReader | OllamaReader, timeout: float
    ) -> None:
        self.ending: Ending | None = None
        self._connection: HttpConnection | None = connection  # once released, it may be another's
        self._reader = reader
        self._timeout = timeout

    async def read(self) -> Output:
        reader = self._reader
        connection = self._connection
        output: Output = []
        while not output and reader.ending is None:
            try:
                if connection is None:
                    raise ConnectionAbortedError
                data = await connection.read()
            except Silence:
                reader.end(failures.silent(self._timeout))
            except OSError:
                reader.end(failures.unavailable(_BROKE))
            else:
                if data:
                    output = reader.feed(data)
                elif connection.has_length:
                    reader.end()
                else:  # the engine closed, so only a finish reason tells that it did not die
                    reader.end(failures.unavailable(_BROKE))
        if reader.ending is not None:
            self._end(reader.ending)
        return output

    def pause(self) -> None:
        if self._connection:
            self._connection.pause()

    def poll(self) -> Output | None:
        data = self._connection.poll() if self._connection else None
        if not data:
            return None if data is None else []
        reader = self._reader
        output = reader.feed(data)
        if reader.ending is not None:
            self._end(reader.ending)
        return output

    def close(self) -> None:
        self._release(linger=False)

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        self._release(linger=ending.error is None)

    def _release(self, *, linger: bool) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.release(linger=linger)
