"""One sandbox's process. Nothing that it sends is trusted: every read has a size and a deadline."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TypeVar

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import DecodeError, Meta, Struct, json

from orchestrator.calls.hosted.code.recipes import Recipe
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.threads import in_thread
from orchestrator.core.problems import Problem
from orchestrator.memory.budget import reserve
from orchestrator.settings import Settings

MOST_FILES_OF_A_CALL = 100
MOST_VARIABLE_BYTES = 16 * 2**20  # compressed
_GRACE_SECONDS = 2.0  # for code that is past its time to stop by itself
_TRANSFER_SECONDS = 30.0
_LONGEST_LISTS = 2**21
_PART_BYTES = 2**20
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)
T = TypeVar("T")


class Gone(Exception):
    """The sandbox has ended, or must be ended. Its text tells the model why."""


class CodeResult(Struct):
    output: str
    size: Annotated[int, Meta(ge=0, le=2**53)]
    error: str | None
    loaded: bool
    unplaced: list[str]
    spoiled: bool = False


class Changes(Struct):
    written: Annotated[list[str], Meta(max_length=MOST_FILES_OF_A_CALL)]
    removed: list[str]
    unkept: int
    variables_undone: bool


class Sandbox:
    def __init__(self, settings: Settings, tenant: str, memory_mb: int) -> None:
        self.tenant = tenant
        self.memory_mb = memory_mb
        self.files: dict[str, str] = {}  # the id of the file at each path
        self.awaited_until = 0.0
        self._settings = settings
        self._process: Process | None = None
        self._ended = anyio.Event()
        self._can_pause = settings.code_interpreter.sandbox == "bubblewrap"

    @property
    def is_running(self) -> bool:
        alive = self._process is not None and self._process.returncode is None
        return alive and not self._ended.is_set()

    async def start(self, recipe: Recipe, tasks: Tasks) -> None:
        try:
            with recipe.opened() as (command, inherited), anyio.CancelScope(shield=True):
                self._process = process = await anyio.open_process(
                    command, env=recipe.environment, pass_fds=inherited, start_new_session=True
                )
        except OSError as error:
            raise _cannot_start(error.strerror or "") from None
        tasks.start_shared("sandbox", lambda: self._own(process))
        assert process.stdout
        assert process.stderr
        self._frames = BufferedByteReceiveStream(process.stdout)
        try:
            await self.send(json.encode(self._config()))
            await self.receive(0)
        except Gone:
            said = b"it said nothing"
            with anyio.move_on_after(1), suppress(anyio.EndOfStream, *_CLOSED):
                said = await process.stderr.receive()
            raise _cannot_start(said.decode(errors="replace").strip()[-300:]) from None

    def _config(self) -> dict[str, Any]:
        settings = self._settings
        own = settings.code_interpreter
        return {
            "sandbox": own.sandbox,
            "path": sys.path if own.sandbox == "monty" else [],
            "seconds": own.timeout_seconds,
            "memory": self.memory_mb * 2**20,
            "disk": own.disk_mb * 2**20,
            "output": settings.max_result_bytes // 2,  # the rest is for an error, files and plots
            "file": settings.max_body_bytes,
            "files": MOST_FILES_OF_A_CALL,
            "variables": min(MOST_VARIABLE_BYTES, settings.max_body_bytes),
        }

    async def _own(self, process: Process) -> None:
        try:
            await self._ended.wait()
        finally:
            self.end()
            with anyio.move_on_after(_TRANSFER_SECONDS, shield=True), suppress(*_CLOSED):
                await process.aclose()
                await _reap(process.pid)

    def end(self) -> None:
        if sys.platform != "win32" and not self._ended.is_set():  # there, closing its input does
            self._signal(signal.SIGKILL)
        self._ended.set()

    def pause(self) -> None:
        """So that no thread of the code runs between calls."""
        if sys.platform != "win32" and self._can_pause:
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if sys.platform != "win32" and self._can_pause:
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:  # or else the id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    async def send(self, data: bytes) -> None:
        await self._write(len(data).to_bytes(8) + data)

    async def send_parts(self, size: int, parts: AsyncIterator[bytes]) -> None:
        await self._write(size.to_bytes(8))
        async for part in parts:
            await self._write(part)

    async def _write(self, data: bytes) -> None:
        assert self._process
        assert self._process.stdin
        with _transfer():
            await self._process.stdin.send(data)

    async def result(self) -> CodeResult:
        seconds = self._settings.code_interpreter.timeout_seconds
        with anyio.move_on_after(seconds + _GRACE_SECONDS):
            most = 3 * self._settings.max_result_bytes + _LONGEST_LISTS  # as JSON's escapes
            return _decoded(await self.receive(most, seconds + _TRANSFER_SECONDS), CodeResult)
        raise Gone(f"The code was stopped, since it ran for more than {seconds:g} seconds.")

    async def changes(self) -> Changes:
        return _decoded(await self.receive(_LONGEST_LISTS), Changes)

    async def receive(self, most: int, seconds: float = _TRANSFER_SECONDS) -> bytes:
        """The bytes count against the current share of memory."""
        with _transfer(seconds):
            size = int.from_bytes(await self._frames.receive_exactly(8))
            if size > most:
                raise Gone("The sandbox sent more than it may.")
            reserve(2 * size)
            parts = [
                await self._frames.receive_exactly(min(size - start, _PART_BYTES))
                for start in range(0, size, _PART_BYTES)
            ]
        # Copying a large file would hold up the event loop.
        return await in_thread(b"".join, parts) if len(parts) > 1 else b"".join(parts)


async def _reap(group: int) -> None:
    """As a container's first process, we inherit the sandbox's children. Else this raises."""
    while sys.platform != "win32":
        if os.waitpid(-group, os.WNOHANG)[0] == 0:
            await anyio.sleep(0.01)


@contextmanager
def _transfer(seconds: float = _TRANSFER_SECONDS) -> Iterator[None]:
    try:
        with anyio.fail_after(seconds):
            yield
    except _CLOSED:
        raise Gone("The sandbox ended: the code exited, crashed or ran out of memory.") from None


def _decoded(data: bytes, kind: type[T]) -> T:
    try:
        return json.decode(data, type=kind)
    except (DecodeError, UnicodeError):
        raise Gone("The sandbox sent a reply that cannot be read.") from None


def _cannot_start(why: str) -> Problem:
    message = f"The sandbox could not be started ({why}). `orchestrator doctor` checks it."
    return Problem(message, status=503, code="sandbox_unavailable")
