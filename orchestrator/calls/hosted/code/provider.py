"""The code interpreter on a sandbox of our own, as a provider."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.calls.hosted.code.options import NAME, SCHEMA, check_network, memory_for
from orchestrator.calls.hosted.code.sandboxes import Sandboxes
from orchestrator.calls.hosted.code.workspace import (
    Inheritance,
    Ran,
    Workspace,
    call_key,
    inherit,
    saves_files,
)
from orchestrator.calls.hosted.provider import HostedProvider, SessionSoFar
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.mcp.slots import Clue
from orchestrator.calls.provider import CallContext, Returned, cut
from orchestrator.concurrency.tasks import Tasks
from orchestrator.core import ids
from orchestrator.core.access import Caller
from orchestrator.core.containers import FOLDER, UNSTORED_MINUTES, without_file_lines
from orchestrator.core.events import CallResult
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.results import not_sent, tool_error
from orchestrator.core.state import State
from orchestrator.core.tools import AutoContainer, CodeInterpreterTool, ListedTool
from orchestrator.files.containers import (
    MOST_FILES,
    Container,
    ContainerFile,
    Containers,
    as_inputs,
    new_container,
)
from orchestrator.files.rows import FilePaging
from orchestrator.log.reader import Reader
from orchestrator.safety.images import image_type, is_whole_image
from orchestrator.settings import Settings

_SHORT = 1000  # characters
_MOST_NAMED = 50  # files in the tool's description


class CodeHost:
    def __init__(
        self,
        settings: Settings,
        containers: Containers,
        reader: Reader,
        pool: McpPool,
        tasks: Tasks,
    ) -> None:
        self.settings = settings
        self.containers = containers
        self.reader = reader
        self.pool = pool
        self.sandboxes = Sandboxes(settings, tasks)

    def provider(
        self, tool: CodeInterpreterTool, caller: Caller, session: SessionSoFar, param: str
    ) -> CodeProvider:
        options = tool.container
        options = AutoContainer(id=options) if isinstance(options, str) else options
        return CodeProvider(self, options, caller, session, f"{param}.container")

    def end_state_of(self, response_ids: Collection[str]) -> None:
        self.sandboxes.end_state_of(response_ids)


class CodeProvider(HostedProvider):
    display = NAME

    def __init__(
        self,
        host: CodeHost,
        options: AutoContainer,
        caller: Caller,
        session: SessionSoFar,
        param: str,
    ) -> None:
        super().__init__(session)
        self._host = host
        self._options = options
        self._caller = caller
        self._param = param
        check_network(options.network_policy, f"{param}.network_policy")
        self._memory_for(options.memory_limit)
        if len(options.file_ids or ()) > MOST_FILES:
            raise Problem(f"Code can be given {MOST_FILES} files.", param=f"{param}.file_ids")
        self._clues: list[Clue] = []
        self._found: tuple[Inheritance, Container | None, list[ContainerFile]] | None = None
        self._workspace: Workspace | None = None
        self._turn = anyio.Lock()  # it is fair, so the calls of a batch run in their order

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        super().join_session(state, past)
        self._clues = self._host.pool.calls_before(state, past, NAME)

    def release(self) -> None:
        if self._workspace:
            self._workspace.release()
        if self.session.state:
            self._note_copies(self.session.state)

    def _note_copies(self, state: State) -> None:
        for call in state.calls.values():
            maker = call.returned and call.returned.recorded_in
            if maker and call.ruling.server == NAME:
                first = call.resumed.origin if call.resumed else ids.item_id("", maker, call.slot)
                shown = ids.item_id("", state.id, call.slot)
                self._host.sandboxes.note_copy(call_key(shown), call_key(first))

    async def list_tools(self) -> list[ListedTool]:
        recipe = await self._host.sandboxes.recipe()
        _, container, inputs = await self._find()
        seconds = self._host.settings.code_interpreter.timeout_seconds
        description = (
            "Run Python, and get what it prints and the value of its last line. Variables and "
            f"files last from call to call. {recipe.description} There is no network, and a call "
            f"may take {seconds:g} seconds. {FOLDER} is the working folder."
        )
        state = self.session.state
        can = "can" if state is None or saves_files(state.requested, container) else "cannot"
        description += f" The user {can} download what it writes there."
        uploads = [each for each in inputs if each.source == "user"][-_MOST_NAMED:]
        if uploads:
            names = ", ".join(f"{FOLDER}/{each.path} ({each.file.id})" for each in uploads)
            description += f" The user's files: {names}"
        container_id = container.id if container else clock.new_id("cntr", clock.now())
        return [ListedTool(NAME, SCHEMA, description, container_id=container_id)]

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        async with self._turn:
            try:
                self._workspace = self._workspace or await self._open()
            except Problem as problem:
                return _as_returned(Ran(failure=problem.message))
            ran = await self._workspace.run(arguments["code"], call_key(context.item_id))
            return _as_returned(ran)

    def _memory_for(self, limit: str | None) -> int:
        settings = self._host.settings.code_interpreter
        return memory_for(limit, settings, f"{self._param}.memory_limit")

    async def _inherit(self) -> Inheritance:
        host = self._host
        state = self.session.state
        if not (state and self._clues):
            return Inheritance()
        search = partial(inherit, self._clues, state.requested, host.sandboxes, host.containers)
        inherited = await search()
        latest = ids.origin(next((clue.item_id for clue in self._clues if clue.ran), None))
        if not (inherited.notice and latest):
            return inherited
        # That call may be a copy which another process made. Its log names the original.
        shown_in = await host.reader.load_named([f"resp_{latest.owner}"], self._caller)
        for stored in shown_in.values():
            self._note_copies(stored.state)
        return await search()

    async def _find(self) -> tuple[Inheritance, Container | None, list[ContainerFile]]:
        """What the history has left, the container if there is one yet, and the files to give."""
        if self._found:
            return self._found
        containers = self._host.containers
        options = self._options
        inherited = await self._inherit()
        container = inherited.container
        inputs: list[ContainerFile] = []
        if options.id is not None:
            named = await containers.get(options.id, self._caller, self._param)
            self._memory_for(named.memory_limit)
            inputs = (await containers.files(named.id, FilePaging(MOST_FILES)))[0][::-1]
            if named.name is None and container and container.id == named.id:
                # The history says which of its code's files are this branch's.
                inputs = [each for each in inputs if each.source == "user"]
            container = named
        earlier = (options.earlier_file_ids or [])[-MOST_FILES:]
        now = options.file_ids or []
        if earlier or now:
            found = await containers.uploads.get_all(now, self._caller, self._param) if now else {}
            if earlier:
                found |= await containers.uploads.find_all(earlier, self._caller)
            given = dict.fromkeys([*earlier, *now])
            inputs += as_inputs([found[key] for key in given if key in found])
        newest = {each.path: each for each in inputs}
        self._found = (inherited, container, list(newest.values()))
        return self._found

    async def _open(self) -> Workspace:
        host = self._host
        state = self.session.state
        assert state
        requested = state.requested
        inherited, container, inputs = await self._find()
        if container is None:
            container_id = state.listed[NAME][0].container_id or ""
            owner = replace(self._caller, user=requested.owner or requested.user)
            container = new_container(container_id, owner, UNSTORED_MINUTES)
            await host.containers.create(container)
        origins = filter(None, (ids.origin(clue.item_id) for clue in self._clues))
        return Workspace(
            host.settings,
            host.sandboxes,
            host.containers,
            requested,
            container,
            inherited,
            frozenset(f"resp_{origin.owner}" for origin in origins),
            inputs,
            self._memory_for(self._options.memory_limit or container.memory_limit),
        )


def _as_returned(ran: Ran) -> Returned:
    if not ran.began:
        return Returned("not_run", not_sent(f"Not run. {ran.failure}"))
    result = ran.result
    printed = result.output if result else ""
    encoded = printed.encode()
    size = result.size if result and result.size > len(encoded) else None
    if size:
        printed = cut(encoded, size, len(encoded))
    printed = without_file_lines(printed)
    error = without_file_lines(ran.failure or (result and result.error) or "")
    after = [line for line in [error, *(file.line for file in ran.written)] if line]
    text = printed
    if after and len(printed) > _SHORT:  # a result that the context has no room for loses its end
        text = "\n".join([*after, "[Before that, it printed:]", printed])
    elif after:
        text = "\n".join(filter(None, [printed.removesuffix("\n"), *after]))
    images = list(filter(None, map(_data_url, ran.images)))
    notice = " ".join(dict.fromkeys(ran.notices)) or None
    if error:
        return Returned("error", CallResult(None, tool_error(text), images, notice), size)
    return Returned("ok", CallResult(text, None, images, notice), size)


def _data_url(image: bytes) -> str | None:
    """An engine would refuse a prompt with a damaged one, and every later prompt."""
    data = b64encode(image).decode()
    media_type = image_type(data)
    url = f"data:{media_type};base64,{data}"
    return url if media_type and is_whole_image(url) else None
