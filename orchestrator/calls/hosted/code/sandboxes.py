"""The bounded set of a process's sandboxes, and the snapshots that it holds in memory."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import anyio

from orchestrator.calls.hosted.code.recipes import Recipe, recipe_for
from orchestrator.calls.hosted.code.sandbox import Sandbox
from orchestrator.calls.places import Places
from orchestrator.concurrency.tasks import Tasks
from orchestrator.files.containers import Snapshot
from orchestrator.settings import Settings

_MOST_HELD_BYTES = 128 * 2**20
_MOST_COPIES = 4096


@dataclass(slots=True, eq=False)
class Held:
    """A snapshot, with what only this process has of it."""

    snapshot: Snapshot
    life: int  # of its container then. An erasure begins another
    makers: frozenset[str] = frozenset()  # the responses whose code led to it
    variables: bytes = b""  # if they are not stored
    sandbox: Sandbox | None = None  # an idle one that has run nothing since
    has_unsaved_files: bool = False  # which are only in that sandbox

    @property
    def size(self) -> int:
        ids = len(self.makers) + len(self.snapshot.files) + len(self.snapshot.given)
        return len(self.variables) + 100 * ids + 1000


class Sandboxes:
    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        own = settings.code_interpreter
        self._settings = settings
        self._tasks = tasks
        self._recipe: Recipe | None = None
        self._places: Places[Sandbox] = Places(
            "sandboxes",
            "code_interpreter.max_sandboxes",
            own.max_sandboxes,
            own.max_sandboxes_per_tenant,
        )
        self._freed = anyio.Event()
        self._held: dict[str, Held] = {}  # by call. The oldest comes first
        self._originals: dict[str, str] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._held_bytes: Counter[str] = Counter()  # by tenant

    async def recipe(self) -> Recipe:
        self._recipe = self._recipe or await recipe_for(self._settings.code_interpreter)
        return self._recipe

    async def start(self, tenant: str, memory_mb: int) -> Sandbox:
        """It waits for a place, and raises a 429 if none becomes free."""
        places = self._places
        recipe = await self.recipe()
        with anyio.move_on_after(self._settings.tool_timeout_seconds):
            while places.is_full(tenant) and not places.next_to_go(tenant):
                await self._freed.wait()
        if places.is_full(tenant):
            leaving = places.next_to_go(tenant)
            if leaving is None:
                raise places.refusal(tenant)
            self.end(leaving)
        sandbox = Sandbox(self._settings, tenant, memory_mb)
        places.take(sandbox)
        try:
            await sandbox.start(recipe, self._tasks)
        except BaseException:
            self.end(sandbox)
            raise
        return sandbox

    def take(self, held: Held, memory_mb: int) -> Sandbox | None:
        """Only the first to ask gets it, so another branch never sees what that one does."""
        sandbox = held.sandbox
        held.sandbox = None
        if sandbox and sandbox.is_running and sandbox.memory_mb == memory_mb:
            self._places.idle.pop(sandbox).cancel()
            sandbox.resume()
            return sandbox
        if sandbox:
            self.end(sandbox)
        return None

    def end(self, sandbox: Sandbox) -> None:
        sandbox.end()
        self._places.free(sandbox)
        self._wake()

    def hold(self, held: Held) -> None:
        snapshot = held.snapshot
        seconds = self._settings.code_interpreter.idle_seconds
        loop = asyncio.get_running_loop()
        self.drop(snapshot.call)
        if held.sandbox:
            held.sandbox.pause()
            held.sandbox.awaited_until = math.inf  # until its response has ended
            self._places.idle[held.sandbox] = loop.call_later(seconds, self.end, held.sandbox)
            self._wake()
        self._held[snapshot.call] = held
        self._timers[snapshot.call] = loop.call_later(seconds, self.drop, snapshot.call)
        self._held_bytes[snapshot.tenant] += held.size
        while self._held_bytes.total() > _MOST_HELD_BYTES:
            heaviest = self._held_bytes.most_common(1)[0][0]
            self.drop(next(c for c, h in self._held.items() if h.snapshot.tenant == heaviest))

    def note_copy(self, copy: str, call: str) -> None:
        """A retry, or a result that waited for approval, shows a call under a second id."""
        self._originals[copy] = call
        if len(self._originals) > _MOST_COPIES:
            del self._originals[next(iter(self._originals))]

    def original_of(self, call: str) -> str:
        return self._originals.get(call, call)

    def find(self, call: str) -> Held | None:
        return self._held.get(call)

    def drop(self, call: str) -> None:
        held = self._held.pop(call, None)
        if held:
            self._timers.pop(call).cancel()
            self._held_bytes -= Counter({held.snapshot.tenant: held.size})
            if held.sandbox:
                self.end(held.sandbox)

    def end_state_of(self, response_ids: Collection[str]) -> None:
        erased = set(response_ids)
        for call, held in list(self._held.items()):
            if not erased.isdisjoint(held.makers):
                self.drop(call)

    def _wake(self) -> None:
        self._freed.set()
        self._freed = anyio.Event()
