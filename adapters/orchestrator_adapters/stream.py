"""A generation that arrives over HTTP."""

from __future__ import annotations

from orchestrator.engine import Ending
from orchestrator_adapters import failures
from orchestrator_adapters.connection import Connection, Silence
from orchestrator_adapters.transcript import Output, Transcript

_BROKE = "The connection to the engine broke during the generation."


class HttpStream:
    def __init__(self, connection: Connection, transcript: Transcript, timeout: float) -> None:
        self.ending: Ending | None = None
        self._connection: Connection | None = connection  # once released, it may be another's
        self._transcript = transcript
        self._timeout = timeout

    async def read(self) -> Output:
        transcript = self._transcript
        connection = self._connection
        output: Output = []
        while not output and transcript.ending is None:
            try:
                if connection is None:
                    raise ConnectionAbortedError
                data = await connection.read()
            except Silence:
                transcript.end(failures.silent(self._timeout))
            except OSError:
                transcript.end(failures.unavailable(_BROKE))
            else:
                if data:
                    output = transcript.feed(data)
                elif connection.has_length:
                    transcript.end()
                else:  # the engine closed, so only a finish reason tells that it did not die
                    transcript.end(failures.unavailable(_BROKE))
        if transcript.ending is not None:
            self.ending = transcript.ending
            self._release(linger=self.ending.error is None)
        return output

    def pause(self) -> None:
        if self._connection:
            self._connection.pause()

    def resume(self) -> None:
        if self._connection:
            self._connection.resume()

    def close(self) -> None:
        self._release(linger=False)

    def _release(self, *, linger: bool) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.release(linger=linger)
