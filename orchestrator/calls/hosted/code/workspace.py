"""One response's variables and files: finding what its history left, and running a call on that."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from msgspec import json, structs

from orchestrator.calls.hosted.code.kernel import PICTURES, is_file_name
from orchestrator.calls.hosted.code.sandbox import MOST_VARIABLE_BYTES, CodeResult, Gone, Sandbox
from orchestrator.calls.hosted.code.sandboxes import Held, Sandboxes
from orchestrator.calls.mcp.slots import Clue
from orchestrator.core import ids
from orchestrator.core.access import Caller
from orchestrator.core.containers import STORED_MINUTES, UNSTORED_MINUTES, WrittenFile
from orchestrator.core.events import Requested
from orchestrator.core.problems import Problem
from orchestrator.files.containers import (
    MOST_FILES,
    Container,
    ContainerFile,
    Containers,
    Snapshot,
)
from orchestrator.files.rows import FilePaging
from orchestrator.files.uploads import VARIABLES
from orchestrator.memory.budget import briefly
from orchestrator.settings import Settings

_MOST_CLUES = 256
_MOST_PICTURES = 8
_NO_VARIABLES = "The variables and imports of earlier calls were gone when this call began."
_NO_STATE = "The variables, imports and files of earlier calls were gone when this call began."
_OLDER_STATE = "This call began without what the latest earlier calls had defined or written."
_FEWER_FILES = "Some earlier files had been deleted or had expired when this call began."
_NO_UNSAVED = "The files that earlier calls wrote were gone when this call began."
_UNDONE = "What this call defined or wrote is gone."
_TOO_LARGE = "This call's variables were too large to keep, but its files are kept."


@dataclass(slots=True)
class Ran:
    result: CodeResult | None = None
    failure: str | None = None  # ours, if the sandbox did not see the call through
    began: bool = False
    images: list[bytes] = field(default_factory=list)
    written: list[WrittenFile] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(slots=True, frozen=True)
class Inheritance:
    held: Held | None = None
    container: Container | None = None
    notice: str | None = None


def call_key(item_id: str) -> str:
    """Each API has its own prefix for the same call."""
    return item_id.partition("_")[2][:40]


def saves_files(requested: Requested, container: Container | None) -> bool:
    """A response that is not stored writes only into a container that its caller has made."""
    return requested.stored or (container is not None and container.name is not None)


async def inherit(
    clues: Sequence[Clue], requested: Requested, sandboxes: Sandboxes, containers: Containers
) -> Inheritance:
    """The snapshot of the latest call in a history that has one. `clues` has the newest first.

    An id leads only to a snapshot of the same tenant and user.
    """
    users = {requested.user or requested.owner}
    if requested.owner is None:  # a service key carries on a session that is no user's
        users.add(None)
    stored = None
    skipped = False
    calls = [call_key(clue.item_id) if ids.origin(clue.item_id) else "" for clue in clues]
    calls = list(map(sandboxes.original_of, calls[:_MOST_CLUES]))
    for clue, call in zip(clues, calls, strict=False):
        held = sandboxes.find(call)
        if held is None and stored is None:
            stored = await containers.snapshots(calls)
        snapshot = held.snapshot if held else (stored or {}).get(call)
        if snapshot and snapshot.tenant == requested.tenant and snapshot.user in users:
            container = await containers.find(snapshot.container_id, Caller(requested.tenant))
            if container is None:
                return Inheritance(notice=_NO_STATE)
            held = held or Held(snapshot, container.life)
            return Inheritance(held, container, _OLDER_STATE if skipped else None)
        skipped |= clue.ran
    return Inheritance(notice=_NO_STATE if skipped else None)


class Workspace:
    def __init__(
        self,
        settings: Settings,
        sandboxes: Sandboxes,
        containers: Containers,
        requested: Requested,
        container: Container,
        inherited: Inheritance,
        makers: frozenset[str],
        inputs: Sequence[ContainerFile],
        memory_mb: int,
    ) -> None:
        self._settings = settings
        self._sandboxes = sandboxes
        self._containers = containers
        self._response_id = requested.id
        self._caller = Caller(requested.tenant, user=requested.owner or requested.user)
        self._user = requested.user or requested.owner
        self._is_stored = requested.stored and requested.visible
        self._saves_files = saves_files(requested, container)
        self._has_unsaved_files = False
        self._container = container
        self._makers = makers | {requested.id}
        self._inputs = inputs
        self._memory_mb = memory_mb
        self._held = inherited.held
        self._notice = inherited.notice
        if self._held and self._held.snapshot.container_id != container.id:
            self._held = None
            self._notice = _NO_STATE

    def release(self) -> None:
        if self._held and self._held.sandbox:
            self._held.sandbox.awaited_until = 0

    async def run(self, code: str, call: str) -> Ran:
        ran = Ran()
        sandbox = None
        try:
            before = await self._begin(call)
            wanted = await self._wanted_files(before.snapshot, ran)
            sandbox = self._sandboxes.take(before, self._memory_mb)
            is_warm = sandbox is not None
            sandbox = sandbox or await self._sandboxes.start(self._caller.tenant, self._memory_mb)
            await self._send(sandbox, code, wanted, None if is_warm else before)
            ran.began = True
            ran.notices += filter(None, [self._notice])
            self._notice = None
            self._has_unsaved_files = before.has_unsaved_files and is_warm
            if before.has_unsaved_files and not is_warm:
                ran.notices.append(_NO_UNSAVED)
            ran.result = await sandbox.result()
            if before is self._held and not (is_warm or ran.result.loaded):
                ran.notices.append(_NO_VARIABLES)
            if not ran.result.spoiled:
                await self._take_result(sandbox, ran, before.snapshot, wanted, call)
                sandbox = None  # it is the new snapshot's
                return ran
        except Gone as gone:
            ran.failure = str(gone)
        except Problem as problem:
            ran.failure = problem.message
        finally:
            if sandbox:
                self._sandboxes.end(sandbox)
        if ran.began:
            await self._undo(before, call, ran)
        return ran

    async def _begin(self, call: str) -> Held:
        """What the call starts from."""
        container = self._container
        minutes = container.idle_minutes
        if container.name is None and self._is_stored:
            minutes = STORED_MINUTES
        touched = await self._containers.touch(container, minutes)
        if touched is None:
            raise Problem("The container has been deleted.")
        self._container = touched
        held = self._held
        if held is None:
            return Held(Snapshot(call, touched.tenant, self._user, touched.id), touched.life)
        if held.life != touched.life:  # something that its variables came from has been erased
            self._sandboxes.drop(held.snapshot.call)
            held = Held(structs.replace(held.snapshot, variables_id=None), touched.life)
            self._held = held
        return held

    async def _wanted_files(self, before: Snapshot, ran: Ran) -> dict[str, ContainerFile]:
        """By path. One that has been deleted from the store leaves the sandbox too."""
        kept: list[ContainerFile] = []
        if before.files:
            page = FilePaging(MOST_FILES)
            kept, _ = await self._containers.files(before.container_id, page, before.files)
        if len(kept) < len(before.files):
            ran.notices.append(_FEWER_FILES)
        given = set(before.given)
        new = [each for each in self._inputs if each.file.id not in given]
        await self._containers.add(before.container_id, new)
        return {each.path: each for each in [*kept, *new]}

    async def _send(
        self, sandbox: Sandbox, code: str, wanted: dict[str, ContainerFile], to_load: Held | None
    ) -> None:
        uploads = self._containers.uploads
        put = [each for path, each in wanted.items() if sandbox.files.get(path) != each.file.id]
        remove = [path for path in sandbox.files if path not in wanted]
        order = {"code": code, "put": [each.path for each in put], "remove": remove}
        await sandbox.send(json.encode(order))
        for each in put:
            await sandbox.send_parts(each.file.size, uploads.parts(each.file))
        stored = None
        if to_load and to_load.snapshot.variables_id:
            stored = await self._containers.variables(to_load.snapshot)
        if stored:
            await sandbox.send_parts(stored.size, uploads.parts(stored))
        else:
            await sandbox.send(to_load.variables if to_load else b"")

    async def _take_result(
        self,
        sandbox: Sandbox,
        ran: Ran,
        before: Snapshot,
        wanted: dict[str, ContainerFile],
        call: str,
    ) -> None:
        assert ran.result
        files = {path: each.file.id for path, each in wanted.items()}
        unplaced = [path for path in ran.result.unplaced if files.pop(path, None)]
        if unplaced:
            ran.notices.append(f"The sandbox has no room for: {', '.join(unplaced)[:1000]}.")
        changes = await sandbox.changes()
        for path in [*changes.removed, *changes.written]:
            files.pop(path, None)
        await self._save_files(sandbox, changes.written, ran)
        if changes.unkept:
            ran.notices.append(f"{changes.unkept} files were too many or too large to be saved.")
        files |= dict(ran.written)
        sandbox.files = files
        given = dict.fromkeys([*before.given, *(each.file.id for each in self._inputs)])
        given |= dict.fromkeys(each.file_id for each in ran.written)
        snapshot = Snapshot(
            call,
            before.tenant,
            self._user,
            before.container_id,
            tuple(files.values())[-MOST_FILES:],
            tuple(given)[-2 * MOST_FILES :],
        )
        with briefly():
            variables = await sandbox.receive(MOST_VARIABLE_BYTES)
            if changes.variables_undone:
                ran.notices.append(f"{_TOO_LARGE} {_of_earlier(variables)}")
            life = self._container.life
            unsaved = self._has_unsaved_files
            await self._keep(Held(snapshot, life, self._makers, variables, sandbox, unsaved))

    def _show(self, image: bytes, ran: Ran) -> None:
        room = self._settings.max_result_bytes * 3 // 4 - sum(map(len, ran.images))  # as base64
        if len(image) <= room and len(ran.images) < _MOST_PICTURES:
            ran.images.append(image)
        else:
            ran.notices.append("Some images are too large or too many to be shown.")

    async def _save_files(self, sandbox: Sandbox, paths: list[str], ran: Ran) -> None:
        saved = []
        room = self._settings.code_interpreter.disk_mb * 2**20
        for path in paths:
            if not is_file_name(path):
                raise Gone("The sandbox named a file that it cannot have written.")
            with briefly():
                data = await sandbox.receive(min(self._settings.max_body_bytes, room))
                room -= len(data)
                if path.lower().endswith(PICTURES):
                    self._show(data, ran)
                if not self._saves_files:
                    self._has_unsaved_files = True
                    continue
                try:
                    file = await self._containers.uploads.save(
                        self._caller,
                        path.rpartition("/")[2],
                        data,
                        purpose="assistants_output",
                        response_id=self._response_id,
                        seconds=None if self._is_stored else UNSTORED_MINUTES * 60,
                    )
                except Problem as problem:
                    ran.notices.append(f"A file could not be saved. {problem.message}")
                    continue
            saved.append(ContainerFile(path, "assistant", True, file))
        await self._containers.add(self._container.id, saved)
        ran.written = [WrittenFile(each.path, each.file.id) for each in saved]

    async def _keep(self, held: Held) -> None:
        if self._is_stored:
            with suppress(Problem):  # this process has them still, and another says they are gone
                await self._store(held)
        earlier = self._held
        if earlier and earlier.snapshot.call[:32] == held.snapshot.call[:32]:
            self._sandboxes.drop(earlier.snapshot.call)  # no later response starts from it
        self._held = held
        self._sandboxes.hold(held)

    async def _store(self, held: Held) -> None:
        snapshot = held.snapshot
        if held.variables:
            with suppress(Problem):  # over the tenant's limit. An erasure still needs the snapshot
                file = await self._containers.uploads.save(
                    self._caller,
                    "variables",
                    held.variables,
                    purpose=VARIABLES,
                    response_id=self._response_id,
                )
                snapshot = structs.replace(snapshot, variables_id=file.id)
        await self._containers.keep(snapshot, held.life)
        held.snapshot = snapshot
        if snapshot.variables_id:
            held.variables = b""

    async def _undo(self, before: Held, call: str, ran: Ran) -> None:
        """The call's snapshot is the one that it started from."""
        snapshot = structs.replace(before.snapshot, call=call, user=self._user, variables_id=None)
        after = replace(before, snapshot=snapshot, makers=self._makers, sandbox=None)
        with briefly(), suppress(Problem):
            stored = before.snapshot.variables_id and await self._containers.variables(
                before.snapshot
            )
            if stored:
                after.variables = await self._containers.uploads.read(stored)
        ran.written = []
        if before is not self._held:  # there was nothing to go back to
            ran.notices.append(_UNDONE)
            return
        ran.notices.append(f"{_UNDONE} {_of_earlier(after.variables)}")
        await self._keep(after)


def _of_earlier(variables: bytes) -> str:
    return f"Earlier variables {'are as they were before it' if variables else 'are gone too'}."
