"""A generation that arrives over HTTP."""

from __future__ import annotations

import asyncio

import aiohttp

from orchestrator.engine import Ending
from orchestrator_adapters import failures
from orchestrator_adapters.client import BROKEN
from orchestrator_adapters.transcript import Output, Transcript

# The end of the HTTP body may follow the last event. Waiting for it saves the connection.
_LINGER_SECONDS = 1


class _Silence(TimeoutError):
    pass


class HttpStream:
    def __init__(
        self, response: aiohttp.ClientResponse, transcript: Transcript, timeout: float
    ) -> None:
        self.ending: Ending | None = None
        self._response, self._transcript, self._timeout = response, transcript, timeout
        self._loop = asyncio.get_running_loop()
        self._waiting_since: float | None = None
        self._watch = self._loop.call_later(timeout, self._check_silence)

    async def read(self) -> Output:
        transcript, content = self._transcript, self._response.content
        output: Output = []
        while not output and transcript.ending is None:
            self._waiting_since = self._loop.time()
            try:
                data = await content.readany()
            except _Silence:
                transcript.end(failures.silent(self._timeout))
                break
            except (*BROKEN, RuntimeError):  # aiohttp's word for a connection already closed
                message = "The connection to the engine broke during the generation."
                transcript.end(failures.unavailable(message))
                break
            finally:
                self._waiting_since = None
            if data:
                output = transcript.feed(data)
            else:
                transcript.end()
        if transcript.ending is not None and self.ending is None:
            self.ending = transcript.ending
            self._release(linger=self.ending.error is None)
        return output

    # Once the body has ended the response has no connection: it may be another stream's by then.
    def pause(self) -> None:
        connection = self._response.connection
        if connection is not None and self.ending is None and (transport := connection.transport):
            transport.pause_reading()

    def resume(self) -> None:
        connection = self._response.connection
        if connection is not None and (transport := connection.transport):
            transport.resume_reading()

    def close(self) -> None:
        if self.ending is None:
            self._release(linger=False)

    def _release(self, linger: bool) -> None:
        self._watch.cancel()
        response = self._response
        if response.connection is None:
            return
        if linger:
            timer = self._loop.call_later(_LINGER_SECONDS, response.close)
            response.content.on_eof(timer.cancel)
        else:
            response.close()

    def _check_silence(self) -> None:
        since = self._waiting_since
        left = self._timeout if since is None else since + self._timeout - self._loop.time()
        if left > 0:
            self._watch = self._loop.call_later(left, self._check_silence)
        else:
            self._response.content.set_exception(_Silence())
